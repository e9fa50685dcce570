"""What stays the user's job, and that no return is reported from an environment that lacks it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, StickyActionEnv

import policyport
from tests.steps.stacks import Network, drawing
from tests.steps.test_memory import LowPass
from tests.support import codes_of, manifest_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Repeat(gym.Wrapper):
    def step(self, action):
        total = 0.0
        for _ in range(3):
            observation, reward, terminated, truncated, info = self.env.step(self.changed(action))
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info

    def changed(self, action):
        return action


class RepeatHalf(Repeat):
    def changed(self, action):
        return action / 2


def pendulum():
    return gym.make("Pendulum-v1")


def sticky(env):
    env.unwrapped.get_action_meanings = lambda: ["NOOP"]
    return StickyActionEnv(env, 0.0)


def true_return(network, env):
    observation, total, is_over = env.reset(seed=0)[0], 0.0, False
    while not is_over:
        action = network(torch.tensor(observation)[None])[0].detach().numpy()
        observation, reward, _, is_over, _ = env.step(action)
        total += reward
    return total


REPEATING = {
    "beneath": (lambda: wrappers.RescaleAction(Repeat(pendulum()), -1, 1), "Repeat"),
    "above": (lambda: Repeat(wrappers.RescaleAction(pendulum(), -1, 1)), "Repeat"),
    "built in too": (lambda: RepeatHalf(pendulum()), "RepeatHalf"),
    "pooling": (lambda: MaxAndSkipEnv(pendulum(), 3), "MaxAndSkipEnv"),
}


@pytest.mark.parametrize("case", REPEATING)
def test_a_repeat_is_recorded_and_played_with_or_without_its_wrapper(case, tmp_path):
    (make, name), network = REPEATING[case], Network(np.full(3, 8), 1)
    report = policyport.export(network, tmp_path, env=make(), episodes=1)
    assert "repeating each action for 3 frames" in report.left_to_user[0]
    manifest = manifest_of(tmp_path)
    assert manifest["wrappers_left"] == [{"name": name, "repeats": 3, "pools": case == "pooling"}]
    assert manifest["format_version"] == 3
    expected = pytest.approx(true_return(network, make()), rel=0.02 if case == "pooling" else 1e-4)
    assert report.mean_returns["onnx"] == expected
    for env in ("Pendulum-v1", make()):
        assert policyport.run(tmp_path, env, episodes=1).mean_return == expected
        assert policyport.verify(tmp_path, env=env, episodes=1).mean_returns["onnx"] == expected


def test_an_unknown_wrapper_may_be_repeating_already(tmp_path):
    policyport.export(Network(np.ones(3), 1), tmp_path, env=Repeat(pendulum()), episodes=1)
    with pytest.raises(policyport.InputError, match="Repeat, a frame skip of 3"):
        policyport.run(tmp_path, MaxAndSkipEnv(pendulum(), 3))


def test_memory_beneath_a_repeat_is_refused(tmp_path):
    with pytest.raises(policyport.InputError, match=r"Repeat drives .* above LowPass.*--wrappers leave"):
        policyport.export(Network(np.ones(4), 3), tmp_path, env=Repeat(LowPass(drawing())))


@pytest.mark.parametrize(("wrap", "choice"), [(sticky, None), (wrappers.ClipAction, "leave")])
def test_an_environment_that_lacks_what_is_left_is_refused(wrap, choice, tmp_path):
    env = wrap(pendulum())
    policyport.export(Network(np.ones(3), 1), tmp_path, env=env, episodes=1, wrappers=choice)
    assert policyport.run(tmp_path, env, episodes=1).returns
    for call in (policyport.run, policyport.verify):
        with pytest.raises(policyport.InputError, match=f"leaves {type(env).__name__} to you.*lacks"):
            call(tmp_path, env="Pendulum-v1")


def test_the_result_says_what_the_export_takes(tmp_path):
    model = PPO("MlpPolicy", wrappers.RescaleObservation(pendulum(), -1, 1))
    report = policyport.export(model, tmp_path, env="Pendulum-v1", episodes=1)
    assert (
        "own observation, from before any wrapper: Box([-1, -1, -8], [1, 1, 8], (3,), float32)"
        in report.notes[0]
    )
    report = policyport.export(model, tmp_path, env="Pendulum-v1", wrappers="leave")
    assert "as RescaleObservation returns it: Box(-1, 1, (3,), float32)" in report.notes[0]
    assert not report.returns and "environment-lacks-wrappers" in codes_of(report)
