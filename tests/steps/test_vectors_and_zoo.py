"""Wrappers under vector wrappers, in a model's own environment, and in the RL Zoo's config."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import wrappers
from gymnasium.wrappers import vector
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker, TimeFeatureWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecExtractDictObs, VecFrameStack, VecNormalize

import policyport
from tests.steps.stacks import VECTOR, Network, assert_replays, drawing
from tests.support import names_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def model_in(env):
    model = PPO("MlpPolicy", env, seed=0, n_steps=8, batch_size=8, policy_kwargs={"net_arch": [8]}).learn(16)
    with torch.no_grad():
        model.policy.action_net.weight.normal_(0, 0.5)
    return model


def play(model, env, steps=6):
    env.training = False
    observation = env.reset()
    for _ in range(steps):
        observation, *_ = env.step(model.predict(observation, deterministic=True)[0])


@pytest.mark.parametrize("is_given", [False, True])
def test_a_live_model_brings_its_own_wrappers(is_given, tmp_path):
    single = wrappers.RescaleAction(drawing(gym.spaces.Dict(used=VECTOR, other=VECTOR)), -1, 1)
    normalized = VecNormalize(DummyVecEnv([lambda: wrappers.TimeAwareObservation(single, flatten=False)]))
    env = VecFrameStack(VecExtractDictObs(normalized, "used"), 2)
    model, bare = model_in(env), single.unwrapped
    steps = len(bare.given)
    policyport.export(model, tmp_path, env=env if is_given else None)
    assert is_given or len(bare.given) == steps
    normalized.training = False
    bare.given.clear(), bare.taken.clear()
    play(model, env)
    assert_replays(bare, tmp_path, ["onnx"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "actions", [lambda env: wrappers.DiscretizeAction(env, 2), lambda env: wrappers.RescaleAction(env, -1, 1)]
)
def test_draws_pass_through_action_wrappers(actions, tmp_path):
    env = actions(wrappers.FrameStackObservation(drawing(), 2))
    report = policyport.export(model_in(env), tmp_path, env=env, sample=True, outputs=["value"])
    assert "distribution" in [check.name for check in report.checks]
    policy, observation = policyport.load(tmp_path, seed=0), VECTOR.sample()
    draws = np.array([policy.predict(observation)[0] for _ in range(50)])
    assert all(map(env.unwrapped.action_space.contains, draws))
    assert len(np.unique(draws, axis=0)) > 2


@pytest.mark.slow
def test_a_mask_still_comes_from_the_environment(tmp_path):
    single = wrappers.FlattenObservation(drawing(gym.spaces.Dict(a=VECTOR), gym.spaces.Discrete(4)))
    env = ActionMasker(single, lambda _: np.array([False, False, True, False]))
    policyport.export(MaskablePPO("MlpPolicy", env), tmp_path, env=env)
    assert names_of(tmp_path, "inputs") == ["obs_a", "action_mask"]
    assert {int(action) for action in env.unwrapped.taken} == {2}


def test_a_zoo_config_leaves_the_environment_that_it_wraps_as_it_was(tmp_path):
    env = gym.make("Pendulum-v1")
    policyport.export(zoo_run(tmp_path, {"env_wrapper": ZOO})[0], tmp_path / "out", env=env, episodes=1)
    assert env.observation_space.shape == (3,)


def test_gymnasiums_vector_wrappers(tmp_path):
    members = gym.vector.SyncVectorEnv([lambda: wrappers.FrameStackObservation(drawing(), 2)] * 2)
    env = vector.NormalizeObservation(vector.FlattenObservation(vector.RescaleAction(members, -1, 1)))
    for seed in range(3):
        env.reset(seed=seed)
    env.update_running_mean = False
    env = vector.ClipAction(vector.TransformObservation(env, lambda rows: np.tanh(rows[:, ::-1])))
    network = Network(np.ones(8), 3)
    policyport.export(network, tmp_path, env=env)
    bare = members.envs[0].unwrapped
    bare.given.clear(), bare.taken.clear()
    observation, _ = env.reset(seed=3)
    for _ in range(6):
        observation, *_ = env.step(network(torch.tensor(observation)).detach().numpy())
    assert_replays(bare, tmp_path, ["onnx"])


def test_wrappers_in_other_processes_are_refused(tmp_path):
    env = gym.make_vec("Pendulum-v1", 1, vectorization_mode="async", wrappers=[wrappers.ClipAction])
    with pytest.raises(policyport.InputError, match="ClipAction"):
        policyport.export(Network(np.ones(3), 1), tmp_path, env=env)
    env.close()


class Noting(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.given, self.taken = [], []

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.given, self.taken = [observation], []
        return observation, info

    def step(self, action):
        result = self.env.step(action)
        self.given.append(result[0]), self.taken.append(action)
        return result


def zoo_run(folder, config, name="Pendulum-v1"):
    bare = Noting(gym.make("Pendulum-v1"))
    single = wrappers.RescaleAction(TimeFeatureWrapper(bare), -0.5, 0.5)
    normalized = VecNormalize(DummyVecEnv([lambda: single]))
    env = VecFrameStack(normalized, 3)
    model = model_in(env)
    model.save(folder / f"{name}.zip")
    (folder / name).mkdir()
    normalized.save(folder / name / "vecnormalize.pkl")
    (folder / name / "config.yml").write_text(yaml.safe_dump({**config, "normalize": True, "frame_stack": 3}))
    normalized.training = False
    play(model, env)
    return folder / f"{name}.zip", bare


ZOO = [
    "utils.wrappers.TimeFeatureWrapper",
    "stable_baselines3.common.monitor.Monitor",
    {"gym.wrappers.RescaleAction": {"min_action": -0.5, "max_action": 0.5}},
]


@pytest.mark.parametrize("env", [None, "Pendulum-v1"])
def test_the_wrappers_of_a_zoo_config_are_built_in(env, tmp_path):
    checkpoint, bare = zoo_run(tmp_path, {"env_wrapper": ZOO})
    report = policyport.export(checkpoint, tmp_path / "out", env=env, episodes=1)
    assert (report.warnings, report.left_to_user) == ([], [])
    assert names_of(tmp_path / "out", "inputs") == ["obs", "state_time", "state_frames"]
    assert_replays(bare, tmp_path / "out", ["onnx"])


def test_a_zoo_config_runs_no_code_of_its_own(tmp_path):
    checkpoint, _ = zoo_run(tmp_path, {"env_wrapper": [*ZOO, "mine.wrappers.Delay"]})
    with pytest.raises(policyport.InputError, match=r"names the wrapper mine.wrappers.Delay.*--trust"):
        policyport.export(checkpoint, tmp_path / "out")
    env = wrappers.RescaleAction(TimeFeatureWrapper(gym.make("Pendulum-v1")), -0.5, 0.5)
    with pytest.raises(policyport.InputError, match="trained under Delay, which the environment lacks"):
        policyport.export(checkpoint, tmp_path / "out", env=env)


def test_a_zoo_run_that_names_no_environment_asks_for_one(tmp_path):
    checkpoint, _ = zoo_run(tmp_path, {"env_wrapper": ZOO}, name="model")
    with pytest.raises(policyport.InputError, match="Pass it with --env"):
        policyport.export(checkpoint, tmp_path / "out")
