"""Acceptance with a trace, for each kind of policy, and what the files are like."""

import functools
import json
import re
import shutil
import warnings

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import policyport
from tests.policies import all_policies
from tests.policies.modules import mlp
from tests.support import AVAILABLE, manifest_of, snapshot, steps_of

pytestmark = pytest.mark.slow

TARGETS = [target for target in AVAILABLE if target in ("tflite", "c")]
KINDS = [
    "module-lstm",
    "sb3-dqn-cnn",
    "sb3-sampling-gaussian",
    "decision-transformer-past-its-context",
]
OBSERVATIONS = np.random.default_rng(0).standard_normal((400, 17)).astype("f4")
NETWORK = mlp(17, 256, 256, 6, activation=torch.nn.ReLU)


def record(path, observations):
    actions = NETWORK(torch.from_numpy(observations)).detach().numpy()
    np.savez(path, obs=observations, action=actions, episode_start=np.arange(len(actions)) == 0)
    return path


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record(tmp_path_factory.mktemp("trace") / "trace.npz", OBSERVATIONS[:200])


@pytest.fixture(scope="module")
def exported(tmp_path_factory, trace):
    """Gives the 256-256 policy in a precision. The lower ones are made from the float32 bundle."""
    root = tmp_path_factory.mktemp("precision")

    @functools.cache
    def export(precision):
        if precision == "float32":
            policyport.export(NETWORK, root / precision, obs_shape=(17,), to=TARGETS)
        else:
            policyport.export(
                export("float32"), root / precision, precision=precision, trace=trace, max_error=0.05
            )
        return root / precision

    return export


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("precision", "size", "error"), [("float16", 0.55, 0.002), ("int8", 0.40, 0.05)])
def test_is_smaller_and_acts_alike_on_new_inputs(exported, target, precision, size, error):
    def stored_bytes(bundle):
        if target == "tflite":
            return (bundle / "policy.tflite").stat().st_size
        return int(re.search(r"WEIGHT_BYTES (\d+)", (bundle / "c/policy.h").read_text())[1])

    assert stored_bytes(exported(precision)) <= size * stored_bytes(exported("float32"))
    policy, expected = policyport.load(exported(precision), target), NETWORK(torch.tensor(OBSERVATIONS[200:]))
    errors = np.abs([policy.act(obs) for obs in OBSERVATIONS[200:]] - expected.detach().numpy())
    assert 1e-6 < errors.max() < error * expected.abs().max()


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_the_master_and_the_signature_stay_and_xnnpack_runs_it_all(exported, precision):
    full, reduced = exported("float32"), exported(precision)
    assert (reduced / "policy.onnx").read_bytes() == (full / "policy.onnx").read_bytes()
    assert manifest_of(reduced)["signature"] == manifest_of(full)["signature"]
    assert [manifest_of(bundle)["format_version"] for bundle in (full, reduced)] == [1, 2]
    interpreter = Interpreter(str(reduced / "policy.tflite"))
    interpreter.allocate_tensors()
    (delegate,) = (op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE")
    assert interpreter.get_input_details()[0]["index"] in delegate["inputs"]
    assert list(delegate["outputs"]) == [interpreter.get_output_details()[0]["index"]]


def test_verify_applies_the_stored_limit(exported, tmp_path):
    bundle = shutil.copytree(exported("int8"), tmp_path / "bundle")
    assert policyport.verify(bundle).passed
    assert policyport.verify(bundle, trace=record(tmp_path / "new.npz", OBSERVATIONS[200:])).passed
    manifest = manifest_of(bundle)
    manifest["targets"]["tflite"]["precision"]["max_error"] = 1e-3
    (bundle / "policy.json").write_text(json.dumps(manifest))
    with pytest.raises(policyport.VerificationError, match=r"tflite.*the limit is 0\.001"):
        policyport.verify(bundle)


def test_where_nothing_passes_the_advice_works(exported, trace, tmp_path):
    options = {"to": ["tflite"], "precision": "int8", "trace": trace}
    with pytest.raises(policyport.VerificationError, match="even with its worst layers raised") as refusal:
        policyport.export(exported("float32"), tmp_path, max_error=1e-6, **options)
    assert not snapshot(tmp_path)
    advised = float(re.search(r"--max-error (\S+) would accept", str(refusal.value))[1])
    with pytest.warns(UserWarning, match="stay above int8"):
        assert policyport.export(exported("float32"), tmp_path, max_error=advised, **options).passed


def test_writing_a_target_again_goes_back_to_float32_and_says_so(exported, tmp_path):
    with pytest.warns(UserWarning, match="was in int8, and is now in float32"):
        policyport.export(exported("int8"), tmp_path, to=TARGETS)
    assert manifest_of(tmp_path)["format_version"] == 1 and not (tmp_path / "precision").exists()


def test_tuning_starts_from_float32_and_says_that_it_stays_there(trace, tmp_path):
    options = {
        "obs_shape": (17,),
        "to": ["tflite"],
        "train": "imitation",
        "precision": "float16",
        "trace": trace,
        "max_error": 0.01,
    }
    policyport.export(NETWORK, tmp_path / "out", **options)
    assert policyport.verify(tmp_path / "out").passed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tuned = policyport.finetune(tmp_path / "out", tmp_path / "tuned", trace=trace, steps=5)
    assert any("is now in float32" in warning for warning in tuned.report.warnings)
    assert manifest_of(tmp_path / "tuned")["format_version"] == 1
    assert policyport.verify(tmp_path / "tuned").passed


def test_too_short_a_trace_is_refused(exported, tmp_path):
    short = record(tmp_path / "short.npz", OBSERVATIONS[:10])
    with pytest.raises(policyport.InputError, match="has 10 steps"):
        policyport.export(
            exported("float32"), tmp_path / "out", precision="int8", trace=short, max_error=0.05
        )


@pytest.mark.filterwarnings("ignore:.*stay above int8")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_policy_stays_near_its_original(kind, tmp_path):
    subject, out = all_policies()[kind](tmp_path), tmp_path / "out"
    policyport.export(subject.source, out, **subject.options)
    recorded = dict(np.load(shutil.copy(out / "trace.npz", tmp_path / "trace.npz")))
    policyport.export(out, out, to=TARGETS, precision="int8", trace=tmp_path / "trace.npz", max_error=0.1)
    manifest, expected = manifest_of(out), recorded["action"]
    for target in TARGETS:
        assert "int8" in manifest["targets"][target]["precision"]["layers"].values()
        if "sampling" in kind:  # `act` draws its own noise
            continue
        policy, actions = policyport.load(out, target), []
        for index, step in enumerate(steps_of(manifest, recorded)):
            if recorded["episode_start"][index]:
                policy.reset(**{key: recorded[key][index] for key in recorded.keys() & {"target_return"}})
            actions.append(policy.act(**step))
        if expected.dtype.kind == "f":
            assert np.abs(actions - expected).max() <= 0.1 * max(np.abs(expected).max(), 1)
        else:
            assert np.mean(actions != expected) <= 0.1
    assert policyport.verify(out).passed
