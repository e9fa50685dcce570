"""Which output is the action, and what --head makes of it."""

import numpy as np
import onnx
import pytest
from gymnasium import spaces

import policyport
from tests.policies.formulas import Formula, Walk
from tests.support import assert_same_action, manifest_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OBS = np.float32([0.5, 3, -2, -0.25, 0])
SAME, PAIR = Formula(lambda x: x * 1), Formula(lambda x: (x.sum(1), x * 1))


def _env(actions):
    return Walk(spaces.Box(-4, 4, (5,)), actions)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"head": "clip", "env": _env(spaces.Box(0, 2, (5,)))}, [0.5, 2, 0, 0, 0]),
        ({"head": "rescale", "settings": {"action_bounds": "0,4"}}, [3.0, 4, 0, 1.5, 2]),
        ({"head": "argmax", "env": _env(spaces.MultiDiscrete([2, 3], start=[5, 0]))}, [6, 2]),
        ({"head": "argmax", "settings": {"action_branches": [3, 2]}}, [1, 1]),
    ],
)
def test_heads(options, expected, tmp_path):
    policyport.export(SAME, tmp_path, obs_shape=(5,), to=["tflite"], **options)
    assert_same_action(policyport.load(tmp_path, "tflite").act(OBS), np.array(expected))


def test_the_advice_for_several_outputs_works(tmp_path):
    with pytest.raises(policyport.InputError, match="Choose from: 0, 1"):
        policyport.export(PAIR, tmp_path, obs_shape=(5,), head="argmax")
    policyport.export(PAIR, tmp_path, obs_shape=(5,), head="argmax", settings={"action": 1})
    assert policyport.load(tmp_path).step(OBS) == {"action": 1, "output_0": OBS.sum()}


def test_actions_outside_the_bounds_are_left_to_the_user(tmp_path):
    report = policyport.export(SAME, tmp_path, env=_env(spaces.Box(-1, 1, (5,))))
    assert any("--head clip" in note for note in report.notes)
    assert report.coverage.endswith("Left to you: keeping action within its bounds.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"acton": 1}}, "Unknown setting acton.*action, action_bounds, action_branches"),
        ({"settings": {"action_bounds": "0,1"}}, "goes with --head clip"),
        ({"head": "clip"}, "--set action_bounds="),
        ({"head": "clip", "settings": {"action_bounds": "2,1"}}, "low bound comes first"),
    ],
)
def test_wrong_settings(options, message, tmp_path):
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(SAME, tmp_path, obs_shape=(5,), **options)


def _file(ends, constants, body):
    return onnx.parser.parse_model(
        f'<ir_version: 6, opset_import: ["" : 11]> g {ends} <{constants}> {{{body}}}'
    )


def test_an_unnamed_action_among_rivals_is_not_guessed(tmp_path):
    model = _file("(float[B, 5] x) => (float[B, 5] a, float[B, 5] b)", "", "a = Exp(x) b = Neg(x)")
    with pytest.raises(policyport.InputError, match="Choose from: a, b"):
        policyport.export(model, tmp_path)
    policyport.export(model, tmp_path, settings={"action": "b"})
    assert_same_action(policyport.load(tmp_path).act(OBS), -OBS)


_BRANCHES = """
    masked = Mul(vector_observation, action_masks) blocked = Sub(action_masks, one) low = Mul(blocked, big)
    logits = Add(masked, low) first, second = Split<axis = 1, split = [2, 3]>(logits)
    p = LogSoftmax<axis = 1>(first) q = LogSoftmax<axis = 1>(second)
    noise = RandomNormalLike(vector_observation) version_number = Identity(version)
"""
_INPUTS = "(float[B, 5] vector_observation, float[B, 5] action_masks)"
_CONSTANTS = "float one = {1}, float big = {1e8}, float[1] no = {0}, float[1, 2] sizes = {2, 3}"
ML_AGENTS = {
    "version 2, discrete": (
        2,
        "float[B, 5] action, float[1] is_continuous_control",
        "action = Concat<axis = 1>(p, q) is_continuous_control = Identity(no)",
    ),
    "version 2, whose newer output lacks a branch": (
        2,
        "float[B, 5] action, float[B, 3] discrete_actions, float[1, 2] discrete_action_output_shape",
        """action = Concat<axis = 1>(p, q) discrete_actions = Identity(q)
        discrete_action_output_shape = Identity(sizes)""",
    ),
    "version 2, hybrid": (
        2,
        "float[B, 5] continuous_actions, float[B, 5] discrete_actions",
        "discrete_actions = Concat<axis = 1>(p, q) continuous_actions = Add(vector_observation, noise)",
    ),
    "version 3, hybrid": (
        3,
        "float[B, 5] continuous_actions, int64[B, 2] discrete_actions, "
        "float[1, 2] discrete_action_output_shape",
        """a = Multinomial<dtype = 7>(p) b = Multinomial<dtype = 7>(q)
        discrete_actions = Concat<axis = 1>(a, b)
        continuous_actions = Add(vector_observation, noise) discrete_action_output_shape = Identity(sizes)""",
    ),
}


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("kind", ML_AGENTS)
@pytest.mark.slow
def test_ml_agents(kind, sample, tmp_path):
    version, outputs, body = ML_AGENTS[kind]
    ends, constants = (
        f"{_INPUTS} => (float[1] version_number, {outputs})",
        f"{_CONSTANTS}, float[1] version = {{{version}}}",
    )
    policyport.export(_file(ends, constants, _BRANCHES + body), tmp_path, sample=sample, to=["tflite"])
    action = policyport.load(tmp_path, "tflite").predict(
        OBS, deterministic=True, action_mask=[1, 1, 1, 1, 0]
    )[0]
    choices = np.array([1, 1])
    assert_same_action(action, {"continuous": OBS, "discrete": choices} if "hybrid" in kind else choices)
    assert manifest_of(tmp_path)["signature"]["inputs"][1]["mask_groups"] == [2, 3]


def test_the_noise_input_of_ml_agents_on_tensorflow_is_no_observation(tmp_path):
    ends = "(float[B, 5] obs_0, float[B, 5] epsilon) => (float[B, 5] action, int32 is_continuous_control)"
    body = "action = Add(obs_0, epsilon) is_continuous_control = Identity(yes)"
    policyport.export(_file(ends, "int32 yes = {1}", body), tmp_path)
    assert_same_action(policyport.load(tmp_path).act(OBS), OBS)
