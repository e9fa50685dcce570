"""--train through wrappers that remember nothing."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3 import DQN, PPO

import policyport
from tests.support import manifest_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rescaled():
    return wrappers.RescaleAction(wrappers.RescaleObservation(gym.make("Pendulum-v1"), -1, 1), -1, 1)


def discretised():
    return wrappers.DiscretizeAction(wrappers.RescaleObservation(gym.make("Pendulum-v1"), -1, 1), 5)


@pytest.mark.parametrize(("kind", "make"), [(PPO, rescaled), (PPO, discretised), (DQN, discretised)])
def test_the_act_program_gives_the_bare_environments_action_and_learns_there(kind, make, tmp_path):
    env, out = make(), tmp_path / "out"
    model = kind("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [16]})
    policyport.export(model, out, train=kind.__name__.lower(), to=["tflite"])
    assert "autodiff" in manifest_of(out)["training"]["checked_against"]
    trainer = policyport.load_trainer(out, "tflite")
    weights, _ = trainer.initial()
    for observation in np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype("f4") * [1, 1, 8]:
        expected = env.action(model.predict(env.env.observation(observation), deterministic=True)[0])
        np.testing.assert_allclose(trainer.act(weights, observation)["action"], expected, atol=1e-5)
    tuned = [
        policyport.finetune(out, tmp_path / name, env=x, steps=300)
        for name, x in (("a", "Pendulum-v1"), ("b", make))
    ]
    assert tuned[0].report.mean_returns == tuned[1].report.mean_returns


def test_imitation_through_a_wrapper_of_observations_alone_is_checked_against_autodiff(tmp_path):
    env = wrappers.RescaleObservation(gym.make("Pendulum-v1"), -1, 1)
    policyport.export(torch.nn.Linear(3, 1), tmp_path, env=env, train="imitation", episodes=1)
    assert "autodiff" in manifest_of(tmp_path)["training"]["checked_against"]


@pytest.mark.parametrize(
    ("make", "outputs"), [(lambda: wrappers.ClipAction(rescaled()), 1), (discretised, 5)]
)
def test_imitation_fits_actions_of_the_bare_environment(make, outputs, tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh(), torch.nn.Linear(16, outputs))
    if outputs == 1:
        network[2].bias.data += 3  # past the clip, which must not stop the gradient
    head = "argmax" if outputs > 1 else None
    policyport.export(network, tmp_path / "out", env=make(), head=head, train="imitation", episodes=1)
    observations = np.random.default_rng(0).uniform(-1, 1, (400, 3)).astype("f4")
    shown = np.where(observations[:, :1] > 0, 0.8, -0.8).astype("f4")
    np.savez(tmp_path / "shown.npz", obs=observations, action=shown, episode_start=np.ones(400, bool))
    policyport.finetune(
        tmp_path / "out", tmp_path / "tuned", trace=tmp_path / "shown.npz", steps=1500, learning_rate=0.02
    )
    actions = policyport.load(tmp_path / "tuned").predict(observations)[0]
    assert np.abs(actions - shown).mean() < 0.15


def test_a_wrapper_with_memory_is_refused(tmp_path):
    env = wrappers.FlattenObservation(wrappers.FrameStackObservation(rescaled(), 2))
    with pytest.raises(policyport.InputError, match="--wrappers leave"):
        policyport.export(PPO("MlpPolicy", env), tmp_path, train="ppo")
