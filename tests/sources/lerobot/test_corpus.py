"""The corpus's LeRobot policies, against the actions that LeRobot's own processors and select_action took."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import policyport
from tests.support import assert_same_action, manifest_of, names_of, replay_in_onnxruntime

CASES = sorted(x.name for x in Path(os.environ.get("POLICYPORT_CORPUS", "none")).glob("lerobot/*")) or [
    "none"
]


@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.xdist_group(x)) for x in CASES])
def test_every_target_takes_the_true_actions(name, corpus, tmp_path):
    folder, bundle = corpus / "lerobot" / name, tmp_path / "out"
    case = json.loads((folder / "case.json").read_text())
    if "unpack" in case:
        shutil.unpack_archive(folder / case["unpack"], tmp_path)
    source = (tmp_path if "unpack" in case else folder) / case["checkpoint"]
    # Zero noise balances a denoiser where LeRobot's float32 misses its own float64, so real noise counts.
    file = max(folder.glob("trace*.npz"), key=lambda path: "sampled" in path.name)
    report = policyport.export(source, bundle, to=["tflite", "c", "wasm"], trace=file)
    assert {x.target for x in report.checks if x.name == "recording"} == {"onnx", "tflite", "c", "wasm"}

    trace = dict(np.load(file))
    if "vqbet" in name:
        trace["noise_codes"] = np.full((len(trace["action"]), 10, 8), 1 / np.e)
    if name == "lerobot-legacy-diffusion":  # recorded with zeros
        (noise,) = (x for x in manifest_of(bundle)["signature"]["inputs"] if x["name"] == "noise_initial")
        trace["noise_initial"] = np.zeros((len(trace["action"]), *noise["shape"]))
    assert {x for x in trace if x.startswith(("obs", "noise"))} == {
        x for x in names_of(bundle, "inputs") if not x.startswith("state")
    }
    actions = replay_in_onnxruntime(bundle / "policy.onnx", trace)["action"]
    for actual, expected in zip(actions, trace["action"], strict=True):
        assert_same_action(actual, expected)
