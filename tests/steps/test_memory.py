"""Wrappers with memory, branches or their own `step`, as people write them, against the real ones."""

import math
import random
import time
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

import policyport
from tests.steps.stacks import (
    TORQUES,
    VECTOR,
    Network,
    as_batch,
    assert_plays_alike,
    assert_replays,
    check_stack,
    drawing,
    export_wrapped,
)
from tests.support import codes_of, names_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CHOICES = spaces.Discrete(3)


def widened(env, more):
    return spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + more,), np.float32)


class LowPass(gym.ActionWrapper):
    def reset(self, **options):
        self.filtered = np.full(3, 0.5, np.float32)
        return self.env.reset(**options)

    def action(self, action):
        self.filtered = 0.8 * self.filtered + 0.2 * action
        return self.filtered


class LowPassFromNone(gym.Wrapper):
    def reset(self, **options):
        self._previous = None
        return super().reset(**options)

    def step(self, action):
        if self._previous is None:
            self._previous = action
        self._previous = (self._previous + action) / 2
        return self.env.step(self._previous)


class LastAction(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = widened(env, 3)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return np.concatenate([observation, np.zeros(3, np.float32)]), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return np.concatenate([observation, action]).astype(np.float32), *rest


class LastChoice(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = widened(env, 3)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return np.append(observation, [0, 0, 0]).astype(np.float32), info

    def step(self, action):
        assert self.action_space.contains(action)
        observation, *rest = self.env.step(action)
        return np.append(observation, np.eye(3)[action]).astype(np.float32), *rest


class Delay(gym.Wrapper):
    def reset(self, **options):
        self.queue = deque([np.zeros(3, np.float32)] * 2)
        return self.env.reset(**options)

    def step(self, action):
        self.queue.append(action)
        return self.env.step(self.queue.popleft())


class RingDelay(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.ring, self.at = np.zeros((3, 3), np.float32), 0

    def reset(self, **options):
        self.ring[:], self.at = 0, 0
        return super().reset(**options)

    def action(self, action):
        self.ring[self.at] = action
        self.at = (self.at + 1) % 3
        return self.ring[self.at].copy()


class Differences(gym.ObservationWrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.last = observation
        return self.observation(observation), info

    def observation(self, observation):
        change, self.last = observation - self.last, observation
        return observation + change


class Averaged(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.average = np.zeros(env.observation_space.shape, np.float32)

    def observation(self, observation):
        self.average += 0.3 * (observation - self.average)
        return self.average.copy()


class Filter:
    def __init__(self):
        self.history = deque(maxlen=3)

    def __call__(self, action):
        self.history.appendleft(action)
        return np.mean(self.history, axis=0) if len(self.history) > 1 else action


class WithAFilter(gym.Wrapper):
    def reset(self, **options):
        self.filter = Filter()
        return self.env.reset(**options)

    def step(self, action):
        return self.env.step(self.filter(action))


class SoftStart(gym.Wrapper):
    """It also keeps records and shapes the reward, none of which may become state."""

    total_steps, best = 0, -math.inf

    def reset(self, **options):
        self.t = 0
        return self.env.reset(**options)

    def step(self, action):
        self.t, self.total_steps = self.t + 1, self.total_steps + 1
        observation, reward, terminated, truncated, info = self.env.step(action * min(1.0, self.t / 4))
        self.best = max(self.best, float(reward))
        info["effort"] = float(np.square(action).sum())
        bonus = self.unwrapped.goal if info.get("is_success") else self.np_random.normal()
        return observation, reward + bonus - info["effort"], terminated, truncated, info


class Deadband(gym.ActionWrapper):
    def action(self, action):
        if abs(action[0]) < 0.3:
            return np.zeros(3, np.float32)
        return action if action[1] > 0 else -action


STATE = {
    LowPass: ["filtered"],
    LastAction: ["previous_action", "started"],
    Delay: ["queue_0", "queue_1"],
    LowPassFromNone: ["previous", "phase"],
    RingDelay: ["ring", "phase"],
    Differences: ["last", "started"],
    WithAFilter: ["filter_history_0", "filter_history_1", "phase"],
    SoftStart: ["t"],
    Deadband: [],
}


def quick_first(wrappers, count):
    return [
        x if index < count else pytest.param(x, marks=pytest.mark.slow) for index, x in enumerate(wrappers)
    ]


@pytest.mark.parametrize("wrapper", quick_first(STATE, 3))
def test_memory_becomes_state_and_nothing_else_does(wrapper, tmp_path):
    check_stack(wrapper(drawing()), tmp_path)
    assert names_of(tmp_path, "inputs") == ["obs", *(f"state_{name}" for name in STATE[wrapper])]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: LastChoice(drawing(actions=CHOICES)), lambda: wrappers.DelayObservation(drawing(), 2)]
)
def test_choices_and_gymnasiums_own_delay(make, tmp_path):
    check_stack(make(), tmp_path)


class Following(gym.ObservationWrapper):
    """It indexes by a count that never wraps: a table of poses, and a ring of readings."""

    def __init__(self, env):
        super().__init__(env)
        self.poses = np.linspace(0, 1, 400, dtype=np.float32).reshape(100, 4)

    def reset(self, **options):
        self.ring, self.t = np.zeros((3, 4), np.float32), 0
        return super().reset(**options)

    def observation(self, observation):
        self.ring[self.t % 3] = observation - self.poses[min(self.t, 99)]
        self.t += 1
        return self.ring.mean(0)


class Gait(gym.ObservationWrapper):
    def reset(self, **options):
        self.t = 0
        return super().reset(**options)

    def observation(self, observation):
        phase = self.t % 40 / 40
        self.t += 1
        return observation * float(phase < 0.5) + np.float32(math.sin(2 * math.pi * phase))


class Shaping(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(2 * action)
        return observation, reward + math.exp(-abs(observation[0])), *rest


class QuietNoise(gym.ObservationWrapper):
    def observation(self, observation):
        return (2 * observation + self.np_random.normal(0, 0.0, 4)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [Following, Gait, Shaping, QuietNoise])
def test_lookups_phases_shaped_rewards_and_noise_that_is_turned_off(wrapper, tmp_path):
    check_stack(wrapper(drawing()), tmp_path)


class Rolling(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.history = np.zeros((2, 4), np.float32)

    def reset(self, **options):
        self.history[...] = 0
        return super().reset(**options)

    def observation(self, observation):
        self.history = np.roll(self.history, 1, 0)
        self.history[0] = observation
        return self.history.sum(0)


def test_memory_that_a_reset_clears_in_place_is_not_asked_about(tmp_path):
    _, report = export_wrapped(Rolling(drawing()), tmp_path, to=[])  # which has been played
    assert "wrapper-memory-restarts" not in codes_of(report)


class Growing(gym.ObservationWrapper):
    def reset(self, **options):
        self.seen = []
        return super().reset(**options)

    def observation(self, observation):
        return growing(self, observation, None, None).astype(np.float32)


def test_the_cause_is_named_where_only_a_reset_makes_the_memory(tmp_path):
    with pytest.raises(policyport.InputError, match="seen does not settle"):
        policyport.export(Network(np.ones(4), 3), tmp_path, env=Growing(drawing()))


class Stance(gym.ObservationWrapper):
    def reset(self, **options):
        self.time = 0.0
        return super().reset(**options)

    def observation(self, observation):
        self.time += 0.02
        return observation * float(self.time % 0.8 < 0.4)


@pytest.mark.slow
def test_a_clock_that_float32_cannot_follow_is_told_to_count(tmp_path):
    with pytest.raises(policyport.VerificationError, match=r"(?s)float32.*count its steps.*--wrappers leave"):
        export_wrapped(Stance(drawing()), tmp_path, to=[])


STACKABLE = [
    *(x for x in STATE if x is not Deadband),
    lambda env: wrappers.DelayObservation(env, 1),
    lambda env: wrappers.FlattenObservation(wrappers.FrameStackObservation(env, 2)),
    lambda env: wrappers.TransformAction(env, np.tanh, None),
    wrappers.ClipAction,
]


@pytest.mark.parametrize("seed", quick_first(range(12), 1))
def test_any_stack_of_them(seed, tmp_path):
    env = drawing()
    for wrapper in random.Random(seed).choices(STACKABLE, k=4):
        env = wrapper(env)
    network, _ = export_wrapped(env, tmp_path, to=[])
    assert_plays_alike(env, lambda obs: network(as_batch(obs))[0].detach().numpy(), tmp_path, ["onnx"])


@pytest.mark.slow
def test_memory_that_no_reset_clears_is_asked_about_unless_it_is_blank(tmp_path):
    network, env = Network(np.ones(4), 3), Averaged(drawing())
    assert "wrapper-memory-restarts" in codes_of(policyport.export(network, tmp_path, env=env, episodes=1))
    assert not env.average.any()
    env.reset(seed=0)
    with pytest.raises(policyport.MissingFacts, match="Averaged keeps memory in average") as asked:
        policyport.export(network, tmp_path, env=env)
    assert asked.value.facts == {"wrapper_memory": "saved"}
    observation = np.float32([1, -1, 0.5, 2])
    for answer, start in (("saved", env.average), ("zeros", 0)):
        policyport.export(network, tmp_path, env=env, episodes=1, settings={"wrapper_memory": answer})
        expected = network(as_batch(start + 0.3 * (observation - start)))[0].detach()
        np.testing.assert_allclose(policyport.load(tmp_path).act(observation), expected, atol=1e-5)


class Sluggish(VecEnvWrapper):
    def reset(self):
        self.previous = np.zeros((self.num_envs, 3), np.float32)
        return self.venv.reset()

    def step_async(self, actions):
        self.previous = (self.previous + actions) / 2
        self.venv.step_async(self.previous)

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations * 2, *rest


@pytest.mark.slow
def test_a_vector_wrapper_with_memory(tmp_path):
    env, network = Sluggish(DummyVecEnv([drawing] * 2)), Network(np.ones(4), 3)
    policyport.export(network, tmp_path, env=env, episodes=1)
    bare = env.venv.envs[0].unwrapped
    bare.given.clear(), bare.taken.clear()
    observations = env.reset()
    for _ in range(6):
        observations = env.step(network(as_batch(observations)[0]).detach().numpy())[0]
    assert_replays(bare, tmp_path, ["onnx"])


class RarelyBlind(gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        if observation[0] > 1e6:
            observation[1:] = 0
        return observation, *rest


def test_a_change_that_play_never_meets_is_built_in(tmp_path):
    network, _ = export_wrapped(RarelyBlind(drawing()), tmp_path, to=[])
    policy = policyport.load(tmp_path)
    policy.act(np.zeros(4))
    expected = network(as_batch(np.float32([2e6, 0, 0, 0])))[0].detach()
    np.testing.assert_allclose(policy.act(np.float32([2e6, 1e6, 1e6, 1e6])), expected, rtol=1e-4)


def stepping(change):
    """Make a wrapper that gives the observation that `change` makes of all that its step has."""

    class Stepping(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.rng, self.seen = np.random.default_rng(0), []

        def step(self, action):
            observation, reward, terminated, truncated, info = self.env.step(action)
            return change(self, observation, reward, info), reward, terminated, truncated, info

    return Stepping


def growing(self, observation, reward, info):
    self.seen.append(observation)
    return np.mean(self.seen, axis=0)


TOTAL = np.zeros(1)


def global_sum(self, observation, reward, info):
    TOTAL[:] += 1
    return observation * (TOTAL[0] < 1e6)


REFUSED = {
    "reads the reward": lambda self, obs, reward, info: obs * (1 if reward < 1e6 else 0),
    r"reads info\['fault'\]": lambda self, obs, reward, info: obs * 0 if info.get("fault") else obs,
    "reads the environment's `goal`": lambda self, obs, reward, info: obs * self.unwrapped.goal,
    "draws at random.*rng": lambda self, obs, reward, info: obs * 0 if self.rng.random() < 1e-6 else obs,
    "draws at random.*np_random": lambda self, obs, reward, info: obs + self.np_random.normal(size=4),
    "reads the clock": lambda self, obs, reward, info: obs if time.time() > 1e3 else -obs,
    "seen does not settle": growing,
    "keeps memory in .*TOTAL": global_sum,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_an_export_cannot_know_is_refused_however_rarely_it_counts(cause, tmp_path):
    with pytest.raises(
        policyport.InputError, match=f"(?s)Stepping cannot be built in.*{cause}.*--wrappers leave"
    ):
        export_wrapped(stepping(REFUSED[cause])(drawing()), tmp_path, to=[])


class Logged(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - math.hypot(*observation), *rest


class RarelyOdd(gym.Wrapper):
    def step(self, action):
        return self.env.step(action if math.hypot(*action) < 1e6 else 0 * action)


def test_a_step_that_cannot_be_traced_is_harmless_by_its_code_or_asked_about(tmp_path):
    assert "stepping-left-out" in codes_of(export_wrapped(Logged(drawing()), tmp_path, to=[])[1])
    with pytest.raises(
        policyport.MissingFacts, match=r"(?s)RarelyOdd cannot be traced.*math.hypot.*300 steps"
    ) as asked:
        export_wrapped(RarelyOdd(drawing(VECTOR, TORQUES)), tmp_path)
    assert asked.value.facts == {"plain_stepping": "true"}
