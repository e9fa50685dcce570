"""Each wrapper, and stacks of them, against the real ones."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from sb3_contrib.common.wrappers import TimeFeatureWrapper

import policyport
from tests.steps.stacks import (
    TORQUES,
    VECTOR,
    as_batch,
    assert_plays_alike,
    check_stack,
    drawing,
    export_wrapped,
    network_for,
)
from tests.support import AVAILABLE, manifest_of, names_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MIXED = spaces.Dict(
    position=spaces.Box(-1, 3, (2, 2), np.float64),
    gear=spaces.Discrete(3, start=-1),
    dials=spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]),
    rest=spaces.Tuple((spaces.MultiBinary(3), spaces.Box(0, 9, (2,), np.int64))),
)
GOALS = spaces.Dict(observation=VECTOR, desired_goal=spaces.Box(0, 1, (2,)))
IMAGE = spaces.Box(0, 255, (21, 16, 3), np.uint8)


def trained(env):
    """Normalise with statistics that have seen some episodes."""
    env = wrappers.NormalizeObservation(env)
    for seed in range(20):
        env.reset(seed=seed)
    env.update_running_mean = False
    return env


def transformed(env, function):
    shape = np.shape(function(env.observation_space.sample()))
    return wrappers.TransformObservation(env, function, spaces.Box(-np.inf, np.inf, shape))


class Polar(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.origin = spaces.Box(-np.inf, np.inf, (3,)), np.array([0.5, -0.25])

    def observation(self, observation):
        x, y = observation[:2] - self.origin
        features = np.zeros(3, np.float32)
        features[:2] = np.hypot(x, y), np.arctan2(y, x)
        features[2] = observation[3] / self.env.observation_space.high[3]
        return features


class Gears(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(3)

    def action(self, action):
        if action == 0:
            return TORQUES.low
        return [TORQUES.high, np.float32([0, 1, 1.25])][action - 1]


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - abs(observation[0]), *rest


def _like_cleanrl():
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(drawing(GOALS))))
    env = transformed(trained(env), lambda obs: np.clip(obs, -1, 1))
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: reward / 2)


def _deep():
    env = wrappers.TimeAwareObservation(wrappers.RescaleAction(Polar(drawing()), -1, 1), normalize_time=True)
    env = wrappers.FlattenObservation(wrappers.FrameStackObservation(trained(env), 2))
    return wrappers.ClipAction(trained(wrappers.FrameStackObservation(env, 3, padding_type="zero")))


QUICK = {"CleanRL's": _like_cleanrl, "deep": _deep}
SLOW = {
    "filter": lambda: wrappers.FilterObservation(drawing(MIXED), ["position", "gear"]),
    "filter a tuple": lambda: wrappers.FilterObservation(drawing(MIXED["rest"]), [1]),
    "flatten": lambda: wrappers.FlattenObservation(drawing(MIXED)),
    "flatten a choice": lambda: wrappers.FlattenObservation(drawing(spaces.Discrete(5, start=3))),
    "rescale": lambda: wrappers.RescaleObservation(drawing(), 0, np.float32([1, 2, 3, 4])),
    "reshape": lambda: wrappers.ReshapeObservation(drawing(), (2, 2)),
    "to float32": lambda: wrappers.DtypeObservation(drawing(MIXED["position"]), np.float32),
    "to integers": lambda: wrappers.DtypeObservation(drawing(), np.int32),
    "stack": lambda: wrappers.FrameStackObservation(drawing(), 3),
    "stack of one": lambda: wrappers.FrameStackObservation(drawing(), 1),
    "stack with zeros": lambda: wrappers.FrameStackObservation(drawing(MIXED), 2, padding_type="zero"),
    "stack with a value": lambda: wrappers.FrameStackObservation(drawing(), 3, padding_type=VECTOR.high / 2),
    "time": lambda: wrappers.TimeAwareObservation(drawing(MIXED)),
    "time apart": lambda: wrappers.TimeAwareObservation(drawing(), flatten=False),
    "time feature": lambda: TimeFeatureWrapper(drawing(), max_steps=7),
    "time feature, fixed": lambda: TimeFeatureWrapper(Polar(drawing()), test_mode=True),
    "time feature of goals": lambda: TimeFeatureWrapper(wrappers.ClipAction(drawing(GOALS)), max_steps=9),
    "gray": lambda: wrappers.GrayscaleObservation(drawing(IMAGE), keep_dim=True),
    "resize": lambda: wrappers.ResizeObservation(drawing(IMAGE), (8, 7)),
    "frames": lambda: wrappers.FrameStackObservation(
        wrappers.GrayscaleObservation(wrappers.ResizeObservation(drawing(IMAGE), (30, 9))), 4
    ),
    "clip actions": lambda: wrappers.ClipAction(drawing()),
    "rescale actions": lambda: wrappers.RescaleAction(drawing(), -1, 1),
    "own function": lambda: transformed(drawing(), lambda obs: np.tanh(obs / 2)[::-1].copy()),
    "own action": lambda: wrappers.TransformAction(
        drawing(), lambda x: np.clip(x * 2, -1, 1)[[2, 0, 1]], None
    ),
    "own table": lambda: Gears(drawing()),
    "discretised": lambda: wrappers.DiscretizeAction(drawing(), 3),
    "other choices": lambda: wrappers.TransformAction(
        drawing(actions=spaces.Discrete(9)), lambda choice: 8 - 2 * choice, spaces.Discrete(4)
    ),
    "own step": lambda: Polar(Shaped(wrappers.FlattenObservation(drawing(GOALS)))),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_the_export_takes_and_gives_what_the_innermost_environment_does(name, tmp_path):
    report = check_stack((QUICK | SLOW)[name](), tmp_path)
    assert not [job for job in report.left_to_user if "wrappers" in job]


def test_a_bundle_plays_in_the_environment_with_or_without_its_wrappers(tmp_path):
    export_wrapped(_deep(), tmp_path / "out", to=[])
    assert manifest_of(tmp_path / "out")["wrappers"][:2] == ["Polar", "RescaleAction"]
    taken = []
    for env in (_deep(), drawing()):
        policyport.run(tmp_path / "out", env, episodes=1)
        taken.append(env.unwrapped.taken)
    np.testing.assert_array_equal(*taken)
    assert policyport.verify(tmp_path / "out", env=_deep()).passed
    assert policyport.export(tmp_path / "out", tmp_path / "again", env=_deep()).passed


@pytest.mark.slow
def test_a_recording_of_the_innermost_environment_checks_the_export(tmp_path):
    env = _deep()
    network = network_for(env)
    policyport.record(lambda obs: network(as_batch(obs))[0].detach().numpy(), env, tmp_path / "real.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "real.npz")["obs"][-1], env.unwrapped.given[-2])
    report = policyport.export(network, tmp_path / "out", env=env, trace=tmp_path / "real.npz")
    assert "a recording" in report.witness


def test_wrappers_that_are_left_are_named(tmp_path):
    env = wrappers.FrameStackObservation(drawing(), 2)
    _, report = export_wrapped(env, tmp_path, to=[], wrappers="leave")
    assert report.left_to_user[0] == "the wrappers FrameStackObservation"
    assert not report.warnings
    assert names_of(tmp_path, "inputs") == ["obs"]
    assert "wrappers" not in manifest_of(tmp_path)


def test_the_normalizer_option_fills_a_normaliser_at_any_depth(tmp_path):
    def stack(normalize):
        return wrappers.FrameStackObservation(normalize(drawing()), 2)

    real = stack(trained)
    np.savez(tmp_path / "rms.npz", mean=real.env.obs_rms.mean, var=real.env.obs_rms.var, epsilon=1e-8)
    fresh = stack(wrappers.NormalizeObservation)
    fresh.env.update_running_mean = False
    with pytest.raises(policyport.InputError, match="has seen no observation"):
        export_wrapped(fresh, tmp_path / "blank", to=[])
    network, _ = export_wrapped(fresh, tmp_path / "out", to=[], normalizer=tmp_path / "rms.npz")
    assert_plays_alike(
        real, lambda obs: network(as_batch(obs))[0].detach().numpy(), tmp_path / "out", ["onnx"]
    )


class Peeking(gym.ObservationWrapper):
    def observation(self, observation):
        return observation - self.unwrapped.goal


REFUSED = {
    "reads the environment's `goal`.*test_stacks.py": Peeking,
    "draws at random": lambda env: transformed(env, lambda obs: obs + np.random.normal(size=4)),
    r"numpy's argsort cannot be traced.*np.argsort\(obs\)": lambda env: transformed(
        env, lambda obs: np.argsort(obs)
    ),
    "cannot compute in float16": lambda env: wrappers.DtypeObservation(env, np.float16),
    "from above Polar": lambda env: wrappers.MaxAndSkipObservation(Polar(env)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_built_in_is_refused(cause, tmp_path):
    with pytest.raises(policyport.InputError, match=cause):
        export_wrapped(REFUSED[cause](drawing()), tmp_path / "out", to=[])
    assert not (tmp_path / "out").exists()


def test_a_function_that_reads_the_environment_behind_our_back_fails_the_proof(tmp_path):
    env = drawing()
    env.reset(seed=0)
    with pytest.raises(policyport.VerificationError):
        export_wrapped(transformed(env, lambda obs: obs - env.unwrapped.given[-1] / 2), tmp_path, to=[])


def test_an_unknown_choice_is_refused(tmp_path):
    with pytest.raises(policyport.InputError, match="Choose from: all, leave"):
        export_wrapped(Polar(drawing()), tmp_path, wrappers="some")


@pytest.mark.slow
def test_text_that_a_wrapper_drops_is_no_input(tmp_path):
    env = drawing(spaces.Dict(image=VECTOR, mission=spaces.Text(9)))
    check_stack(wrappers.TransformObservation(env, lambda obs: obs["image"], VECTOR), tmp_path)
    assert names_of(tmp_path, "inputs") == ["obs_image"]


@pytest.mark.slow
def test_a_file_of_any_source_takes_wrappers(tmp_path):
    env = _deep()
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(24, 3))
    torch.onnx.export(network.eval(), (torch.ones(1, 3, 8),), tmp_path / "bare.onnx")
    policyport.export(tmp_path / "bare.onnx", tmp_path / "out", env=env, to=AVAILABLE)
    assert_plays_alike(
        env, lambda obs: network(as_batch(obs))[0].detach().numpy(), tmp_path / "out", AVAILABLE
    )
