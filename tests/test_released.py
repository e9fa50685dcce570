"""What a release promises: its names, and its stored bundles."""

import inspect
import json
import subprocess
import sys

import numpy as np
import pytest

import policyport
from tests.support import STORED_BUNDLE, manifest_of, steps_of


def test_public_names():
    assert sorted(policyport.__all__) == [
        *("InputError", "MissingFacts", "Policy", "PolicyportError", "Report", "Trainer"),
        *("VerificationError", "__version__"),
        *(
            "bench",
            "compare",
            "diagnose",
            "export",
            "finetune",
            "inspect",
            "load",
            "load_trainer",
            "package",
            "record",
            "run",
            "verify",
        ),
    ]
    assert all(getattr(policyport, name) for name in policyport.__all__)
    assert {name for name in dir(policyport.Policy) if name[0] != "_"} == {
        "act",
        "manifest",
        "predict",
        "provider_share",
        "reset",
        "step",
    }


def test_each_option_of_export_is_a_keyword_with_the_same_default():
    from policyport.cli.export import export as command

    keywords, options = (inspect.signature(function).parameters for function in (policyport.export, command))
    assert set(options) - set(keywords) == {"no_normalizer", "as_json", "verbose"}
    assert set(keywords) - set(options) == {"example", "example_state"}
    for name in set(options) & set(keywords) - {"to", "outputs"}:
        assert options[name].default == keywords[name].default


@pytest.mark.parametrize("target", ["onnx", "tflite"])
def test_a_bundle_of_format_1_still_acts_as_its_original_did(target):
    policy, trace = policyport.load(STORED_BUNDLE, target), dict(np.load(STORED_BUNDLE / "trace.npz"))
    for step, keywords in enumerate(steps_of(manifest_of(STORED_BUNDLE), trace)):
        if trace["episode_start"][step]:
            policy.reset()
        assert policy.act(**keywords) == trace["action"][step]


def test_a_bundle_of_format_1_still_verifies_and_takes_new_targets(tmp_path):
    assert policyport.verify(STORED_BUNDLE).passed
    report = policyport.export(STORED_BUNDLE, tmp_path, to=["savedmodel"])
    assert {check.target for check in report.checks} == {"onnx", "tflite", "savedmodel"}
    assert (tmp_path / "policy.onnx").read_bytes() == (STORED_BUNDLE / "policy.onnx").read_bytes()
    assert list(manifest_of(tmp_path)["targets"]) == ["onnx", "tflite", "savedmodel"]


def test_a_bundle_of_format_2_still_meets_its_rules():
    bundle = STORED_BUNDLE.with_name("format-2")
    report = policyport.verify(bundle, target=["onnx", "tflite"])
    assert report.passed and report.precision["tflite"]["name"] == "int8"
    policy, steps = policyport.load(bundle, "tflite"), np.load(bundle / "precision/tflite.npz")
    np.testing.assert_allclose(policy.predict(steps["obs"])[0], steps["action"], atol=0.01)


def test_a_bundle_of_format_3_still_repeats_its_actions():
    bundle = STORED_BUNDLE.with_name("format-3")
    original = json.loads((bundle / "report.json").read_text())["mean_returns"]["original"]
    assert policyport.run(bundle, "Pendulum-v1", episodes=1).mean_return == pytest.approx(original, rel=1e-3)


def _imported_by(code):
    script = f"import sys; {code}; print(*{{name.partition('.')[0] for name in sys.modules}})"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_loading_imports_no_framework_and_no_exporter():
    imported = _imported_by(f"import policyport; policyport.load({str(STORED_BUNDLE)!r})")
    assert "onnxruntime" in imported
    assert not imported & {
        "torch",
        "tensorflow",
        "gymnasium",
        "onnx",
        "onnx_ir",
        "onnxscript",
        "rich",
        "typer",
    }


def test_adding_tflite_to_a_bundle_imports_no_framework(tmp_path):
    imported = _imported_by(
        f"import policyport; policyport.export({str(STORED_BUNDLE)!r}, {str(tmp_path)!r}, to=['tflite'])"
    )
    assert "ai_edge_litert" in imported
    assert not imported & {"torch", "tensorflow", "stable_baselines3"}


def test_help_imports_nothing_heavy():
    assert not _imported_by("import policyport.cli") & {"numpy", "onnxruntime", "rich"}
