"""An environment whose wrappers have the classes of training must also do what those did."""

from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import wrappers
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

import policyport
from tests.steps.stacks import Network, assert_replays, drawing

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class Smooth(gym.ActionWrapper):
    """No reset clears its memory."""

    def __init__(self, env, share=0.5, noise=0.0):
        super().__init__(env)
        self.share, self.noise, self.last = share, noise, np.zeros(3, np.float32)

    def action(self, action):
        self.last = self.share * self.last + (1 - self.share) * action
        return self.last + self.np_random.normal(0, self.noise) if self.noise else self.last


class Late(gym.ActionWrapper):
    """Only its queue holds its setting."""

    def __init__(self, env, steps):
        super().__init__(env)
        self.queue = deque(maxlen=steps)

    def reset(self, **options):
        self.queue.extend(np.zeros((self.queue.maxlen, 3), np.float32))
        return super().reset(**options)

    def action(self, action):
        oldest = self.queue[0]
        self.queue.append(action)
        return oldest


class Skip(gym.Wrapper):
    def __init__(self, env, count):
        super().__init__(env)
        self.count = count

    def step(self, action):
        for _ in range(self.count):
            result = self.env.step(action)
        return result


class Nested(gym.ActionWrapper):
    """Its settings lie beside its memory: in a dict, and as the length of a list."""

    def __init__(self, env, gain=1.0, steps=1):
        super().__init__(env)
        self.parts = {"gain": gain, "queue": [np.zeros(3, np.float32)] * steps}

    def action(self, action):
        self.parts["queue"].append(action * self.parts["gain"])
        return self.parts["queue"].pop(0)


class Scaling(VecEnvWrapper):
    def __init__(self, venv, scale):
        super().__init__(venv)
        self.scale = scale

    def reset(self):
        return self.venv.reset() * self.scale

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations * self.scale, *rest


def from_a_table(env, last):
    torques = {choice: np.full(3, last if choice == 39 else choice, np.float32) for choice in range(40)}
    return wrappers.TransformAction(env, lambda choice: torques[int(choice)], gym.spaces.Discrete(40))


def clipped(env, limit):
    return wrappers.TransformObservation(env, lambda x: np.clip(x, -limit, limit), None)


def trained_in(env):
    return PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs={"net_arch": [4]}).learn(
        8
    )


# A wrapper, its setting in training, and another.
SETTINGS = [
    (Smooth, 0.5, 0.9),
    (Late, 2, 3),
    (Nested, 1.0, -1.0),
    (lambda env, steps: Nested(env, steps=steps), 1, 4),
    (from_a_table, 1.0, -1.0),
    (Skip, 4, 2),
    (MaxAndSkipEnv, 4, 2),
    (wrappers.DelayObservation, 3, 1),
    (clipped, 5, 10),  # which no observation reaches
]


@pytest.mark.parametrize(("wrap", "trained", "other"), SETTINGS)
def test_other_settings_are_refused_and_the_same_are_not(wrap, trained, other, tmp_path):
    model = trained_in(wrap(drawing(), trained))
    with pytest.raises(policyport.InputError, match="has other settings than the one"):
        policyport.export(model, tmp_path, env=wrap(drawing(), other))
    assert policyport.export(model, tmp_path, env=wrap(drawing(), trained), episodes=1).passed


def test_noise_may_be_turned_off(tmp_path):
    model = trained_in(Smooth(drawing(), noise=0.1))
    assert policyport.export(model, tmp_path, env=Smooth(drawing()), episodes=1).passed
    with pytest.raises(policyport.InputError, match=r"other settings .* as in share"):
        policyport.export(model, tmp_path, env=Smooth(drawing(), share=0.9))


def test_the_number_of_environments_may_differ(tmp_path):
    model = trained_in(Scaling(DummyVecEnv([drawing] * 4), 0.5))
    assert policyport.export(model, tmp_path, env=Scaling(DummyVecEnv([drawing]), 0.5), episodes=1).passed
    with pytest.raises(policyport.InputError, match=r"other settings .* as in scale"):
        policyport.export(model, tmp_path, env=Scaling(DummyVecEnv([drawing]), 2.0))


def test_memory_may_not_move_to_the_other_side_of_a_frame_skip(tmp_path):
    with pytest.raises(policyport.InputError, match="has Skip inside Late, but"):
        policyport.export(trained_in(Skip(Late(drawing(), 2), 3)), tmp_path, env=Late(Skip(drawing(), 3), 2))


def test_another_order_is_refused_where_it_matters(tmp_path):
    model = trained_in(clipped(Smooth(Late(drawing(), 2)), 1))
    with pytest.raises(policyport.InputError, match="has Smooth inside Late, but"):
        policyport.export(model, tmp_path, env=clipped(Late(Smooth(drawing()), 2), 1))
    assert policyport.export(model, tmp_path, env=Smooth(Late(clipped(drawing(), 1), 2)), episodes=1).passed


def test_the_arguments_in_a_zoo_config_count_too(tmp_path):
    def make(count):
        return Skip(gym.make("Pendulum-v1"), count)

    trained_in(make(3)).save(checkpoint := tmp_path / "Pendulum-v1.zip")
    (tmp_path / "Pendulum-v1").mkdir()
    config = {"env_wrapper": [{"mine.Skip": {"count": 3}}], "normalize": False}
    (tmp_path / "Pendulum-v1/config.yml").write_text(yaml.safe_dump(config))
    with pytest.raises(policyport.InputError, match=r"Skip has other settings .* as in count"):
        policyport.export(checkpoint, tmp_path / "out", env=make(2))
    assert policyport.export(checkpoint, tmp_path / "out", env=make(3), episodes=1).passed


@pytest.mark.parametrize("wrap", [Skip, MaxAndSkipEnv])
def test_no_return_is_reported_under_another_frame_skip(wrap, tmp_path):
    policyport.export(Network(np.ones(4), 3), tmp_path, env=wrap(drawing(), 3), episodes=1)
    for call in (policyport.run, policyport.verify):
        with pytest.raises(policyport.InputError, match=r"a frame skip of 3 .* makes one of 2"):
            call(tmp_path, env=wrap(drawing(), 2))


class Squashing(VecNormalize):
    def normalize_obs(self, observation):
        return np.tanh(super().normalize_obs(observation))


def test_a_subclass_of_a_normaliser_normalises_once(tmp_path):
    env = Squashing(DummyVecEnv([drawing]))
    model, bare = trained_in(env), env.venv.envs[0].unwrapped
    np.savez(tmp_path / "stats.npz", mean=env.obs_rms.mean, var=env.obs_rms.var)
    for normalizer in (tmp_path / "stats.npz", False):
        with pytest.raises(policyport.InputError, match="Squashing normalises with the statistics that it"):
            policyport.export(model, tmp_path / "out", normalizer=normalizer)
    with pytest.raises(policyport.InputError, match="Squashing has seen no observation"):
        policyport.export(model, tmp_path / "out", env=Squashing(DummyVecEnv([drawing])))
    policyport.export(model, tmp_path / "out")
    env.training = False
    bare.given.clear(), bare.taken.clear()
    observations = env.reset()
    for _ in range(6):
        observations = env.step(model.predict(observations, deterministic=True)[0])[0]
    assert_replays(bare, tmp_path / "out", ["onnx"])
