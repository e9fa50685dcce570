"""Trained weights, which are harder to round than random ones."""

import json

import numpy as np
import pytest

import policyport
from tests.support import AVAILABLE, manifest_of

pytestmark = pytest.mark.slow

TARGETS = [target for target in AVAILABLE if target in ("tflite", "c")]


def test_a_walker_that_cannot_bear_8_bit_inputs_keeps_int8_weights(corpus, tmp_path):
    case = corpus / "onnx-playground-go1"
    options = {"to": TARGETS, "precision": "int8", "trace": case / "trace.npz"}
    report, trace = (
        policyport.export(case / "policy.onnx", tmp_path, max_error=0.03, **options),
        np.load(options["trace"]),
    )
    for target in TARGETS:
        figures, policy = report.precision[target], policyport.load(tmp_path, target)
        assert figures["name"] == "int8" and "int8 weights" in figures["layers"].values()
        assert figures["bytes"] <= 0.4 * figures["float32_bytes"]
        assert np.abs(policy.predict(trace["obs"])[0] - trace["action"]).max() < 0.015
    with pytest.warns(UserWarning, match="counts as float16"):
        policyport.export(tmp_path, tmp_path, max_error=0.003, **options)
    assert manifest_of(tmp_path)["targets"]["tflite"]["precision"]["name"] == "float16"


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("controllers/controller-rl-sar-go2", ["actor.0", "actor.2", "actor.4", "actor.6"]),
        ("frameworks/cleanrl-ppo-hopper", ["actor_mean.0", "actor_mean.2", "actor_mean.4"]),
    ],
)
def test_layers_have_the_checkpoints_names(corpus, tmp_path, case, names):
    folder = corpus / case
    described = json.loads((folder / "case.json").read_text())
    options, answers = described.get("options", {}), described.get("answers", {})
    options |= {key: folder / options[key] for key in options.keys() & {"controller", "normalizer"}}
    options["settings"] = options.get("settings", {}) | answers.pop("settings", {}) | answers
    lower = {"to": ["tflite"], "precision": "float16", "trace": folder / "trace.npz", "max_error": 0.1}
    report = policyport.export(folder / described["checkpoint"], tmp_path, **options, **lower)
    assert list(report.precision["tflite"]["layers"]) == names
