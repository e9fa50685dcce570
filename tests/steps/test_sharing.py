"""Wrappers that share arrays or objects, or the names of a library's classes: right, or refused."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3 import PPO

import policyport
from tests.steps.stacks import VECTOR, Drawing, check_stack, drawing, export_wrapped
from tests.steps.test_left import Repeat
from tests.steps.test_memory import LastAction, LowPass
from tests.support import codes_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Halved(gym.ActionWrapper):
    def action(self, action):
        action *= 0.5
        return action


class Doubled(gym.ObservationWrapper):
    def observation(self, observation):
        observation[2:] *= 2
        return observation


class OneBuffer(gym.ObservationWrapper):
    def reset(self, **options):
        self.mean = np.zeros(4, np.float32)
        return super().reset(**options)

    def observation(self, observation):
        self.mean += 0.3 * (observation - self.mean)
        return self.mean


class Views(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.buffer = np.zeros(4, np.float32)
        self.tail = self.buffer[2:]

    def observation(self, observation):
        self.tail[:] = observation[:2]
        return self.buffer + observation


def borrowing(borrow, use):
    class Borrowing(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.held = borrow(env.unwrapped)

        def observation(self, observation):
            return observation - use(self.held)

    env = drawing()
    env.unwrapped.position = np.ones(6, np.float32)
    env.unwrapped.body = type("Body", (), {"height": 1.0})()
    return Borrowing(env)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: LowPass(Halved(drawing())), "Halved changes an action in place that LowPass still uses"),
        (lambda: LastAction(wrappers.OrderEnforcing(Halved(drawing()))), "in place that LastAction"),
        (lambda: Repeat(Halved(drawing())), "in place that Repeat"),
        (lambda: Doubled(OneBuffer(drawing())), "Doubled changes an observation in place that OneBuffer"),
        (lambda: wrappers.FrameStackObservation(OneBuffer(drawing()), 2), "OneBuffer changes .* FrameStack"),
        (lambda: Views(drawing()), "tail and buffer are views of one array"),
        (lambda: borrowing(lambda env: env, lambda env: env.goal), "reads the environment's `goal`"),
        (lambda: borrowing(lambda env: env.position[:4], lambda x: x), "reads the environment's `held`"),
        (lambda: borrowing(lambda env: env.body, lambda x: x.height), "reads the environment's `height`"),
    ],
)
def test_what_a_copy_would_part_is_refused(make, cause, tmp_path):
    with pytest.raises(policyport.InputError, match=cause):
        export_wrapped(make(), tmp_path, to=[])


class FromTheStart(wrappers.TransformObservation):
    def __init__(self, env):
        self.origin = np.zeros(4, np.float32)
        super().__init__(env, lambda observation: observation - self.origin, None)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.origin = observation / 2
        return self.observation(observation), info


class ByTheInnermostSpace(gym.ObservationWrapper):
    def observation(self, observation):
        assert isinstance(observation, np.ndarray)
        return observation / self.unwrapped.observation_space.high


def clipping(name, base):
    def step(self, action):
        return self.env.step(np.clip(action, -0.2, 0.2))

    return type(name, (base,), {"step": step})(drawing(VECTOR, VECTOR))


RIGHT = {
    "in place, on what nothing else uses": lambda: Halved(Doubled(LowPass(drawing()))),
    "a copy of a constant": lambda: borrowing(lambda env: env.position[:4].copy(), lambda x: x),
    "an environment that is held and not read": lambda: borrowing(lambda env: env, lambda env: 1),
    "numpy's type as the function": lambda: wrappers.TransformObservation(drawing(), np.float32, None),
    "numpy's types in its code": lambda: wrappers.TransformObservation(
        drawing(),
        lambda x: np.float32([x[1], *x[1:]]).astype(np.float32) + np.ones(4, dtype=np.float32),
        None,
    ),
    "a lambda of its own": lambda: FromTheStart(drawing()),
    "the innermost space": lambda: ByTheInnermostSpace(wrappers.RescaleObservation(drawing(), -8, 8)),
    "a reward wrapper with a step": lambda: clipping("Penalty", gym.RewardWrapper),
    "a namesake of a base class": lambda: clipping("Wrapper", gym.Wrapper),
    "a namesake of a harmless wrapper": lambda: clipping("Monitor", gym.Wrapper),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RIGHT)
def test_the_rest_acts_as_the_real_wrappers_do(case, tmp_path):
    check_stack(RIGHT[case](), tmp_path)


class FromNone(gym.ActionWrapper):
    last = None

    def action(self, action):
        self.last = action if self.last is None else (self.last + action) / 2
        return self.last


@pytest.mark.slow
def test_memory_that_outlives_a_reset_is_named(tmp_path):
    wrapper = FromNone(drawing())
    assert "wrapper-memory-restarts" in codes_of(export_wrapped(wrapper, tmp_path, to=[])[1])


class Hidden(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.scale(observation)
        return observation, reward - math.hypot(*observation), *rest

    def scale(self, observation):
        observation *= 0.1


class CountedRepeat(gym.Wrapper):
    def step(self, action):
        for _ in range(2):
            observation, reward, *rest = self.env.step(action)
        return observation, reward - math.hypot(*observation), *rest


@pytest.mark.parametrize(
    ("wrapper", "cause"), [(Hidden, "plain_stepping"), (CountedRepeat, "Only play can show")]
)
def test_code_alone_does_not_vouch_for_a_live_models_wrapper(wrapper, cause, tmp_path):
    with pytest.raises(policyport.InputError, match=cause):
        policyport.export(PPO("MlpPolicy", wrapper(drawing())), tmp_path)


class InPlace(Drawing):
    """It returns one buffer at each step, and clips the action that it is given."""

    def __init__(self):
        super().__init__()
        self.buffer = np.zeros(4, np.float32)

    def step(self, action):
        result = super().step(action.copy())
        np.clip(action, self.action_space.low, self.action_space.high, out=action)
        return result

    def _observe(self):
        self.buffer[:] = super()._observe()
        return self.buffer


@pytest.mark.parametrize(
    ("wrap", "side"),
    [
        (lambda env: wrappers.FrameStackObservation(wrappers.ClipAction(env), 2), "observation"),
        (LowPass, "action"),
    ],
)
def test_an_environment_that_overwrites_what_a_wrapper_keeps_is_refused(wrap, side, tmp_path):
    with pytest.raises(policyport.InputError, match=f"The environment changes an {side} in place"):
        export_wrapped(wrap(wrappers.TimeLimit(InPlace(), 7)), tmp_path, to=[])


def test_that_environment_is_fine_where_nothing_is_kept(tmp_path):
    copied = wrappers.TransformObservation(wrappers.TimeLimit(InPlace(), 7), np.copy, None)
    assert export_wrapped(wrappers.FrameStackObservation(copied, 2), tmp_path, to=[])[1].passed


def test_a_constant_that_a_wrapper_hands_on_is_left_as_it_is(tmp_path):
    torques = np.float32([[-2, 0, 1], [2, 5, 1.5]])
    env = wrappers.TransformAction(drawing(), lambda choice: torques[choice], gym.spaces.Discrete(2))
    check_stack(env, tmp_path)
    assert torques.tolist() == [[-2, 0, 1], [2, 5, 1.5]]
