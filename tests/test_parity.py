"""Every policy of the table, in every target, against its own framework."""

import numpy as np
import onnx
import pytest

import policyport
from tests.policies import all_policies
from tests.policies.tianshou_kinds import MAJOR
from tests.support import AVAILABLE, CHOSEN, assert_as_released, assert_same_action, manifest_of, steps_of

POLICIES = all_policies()
STEPS = 12
# `make test` takes these to ONNX. `make test-all` takes them to the other targets, and the rest to all.
QUICK = (
    *("module-nested", "module-gru-with-initial-state", "module-sampling", "sb3-ppo-box", "sb3-maskable"),
    *("sb3-live-stacked-after-normalising", "tianshou-dqn-masked", "tianshou-dqn-learned-start"),
    *("torchscript-history-and-clock", "onnx-lstm-fixed-at-8-rows", "onnx-sampling-categorical"),
    *("tf-policy-folder", "savedmodel-with-state", "decision-transformer-past-its-context"),
)


def row(name):
    return pytest.param(
        name, marks=[pytest.mark.xdist_group(name), *([] if name in QUICK else [pytest.mark.slow])]
    )


@pytest.fixture(scope="module", params=map(row, POLICIES))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def exported(request, name, tmp_path_factory):
    """One export of a policy, to all the targets that the chosen tests ask for."""
    asked = (item.callspec.params for item in request.session.items if item.module is request.module)
    to = {params.get("target", "onnx") for params in asked if params["name"] == name} & set(AVAILABLE)
    folder = tmp_path_factory.mktemp("parity")
    subject = POLICIES[name](folder)
    return (
        subject,
        folder / "bundle",
        policyport.export(subject.source, folder / "bundle", to=to, **subject.options),
    )


@pytest.mark.parametrize(
    "target", [x if x == "onnx" else pytest.param(x, marks=pytest.mark.slow) for x in CHOSEN]
)
def test_acts_like_the_framework(exported, target):
    if target not in AVAILABLE:
        pytest.skip("needs a C compiler")
    subject, bundle, report = exported
    assert {"replay, batch 1", "replay, batch 37"} <= {
        c.name for c in report.checks if c.target == target and c.passed
    }
    assert not [warning for warning in report.warnings if "weak" in warning]
    if subject.options.get("sample"):
        assert any(check.name == "distribution" and check.passed for check in report.checks)
        return
    policy, trace = policyport.load(bundle, target), dict(np.load(bundle / "trace.npz"))
    steps = steps_of(manifest_of(bundle), trace)
    for episode in (steps[:STEPS], steps[STEPS : 2 * STEPS]):
        policy.reset(**subject.reset)
        for step, expected in zip(episode, subject.episode(episode), strict=True):
            assert_same_action(policy.act(**step), expected)


def test_onnx_file_keeps_the_contract(exported):
    _, bundle, _ = exported
    model, signature = onnx.load(bundle / "policy.onnx"), manifest_of(bundle)["signature"]
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (8, [("", 18)])
    for values, specs in (
        (model.graph.input, signature["inputs"]),
        (model.graph.output, signature["outputs"]),
    ):
        found = [(x.name, [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]) for x in values]
        assert found == [(spec["name"], ["batch", *spec["shape"]]) for spec in specs]


def test_the_signature_is_as_released(exported, name):
    if name.startswith("tianshou") and MAJOR < 2:
        pytest.skip("the golden data names the classes of Tianshou 2")
    assert_as_released(exported[1], "policies", name)
