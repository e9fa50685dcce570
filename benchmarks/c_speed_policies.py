"""The policies that c_speed.py measures. Their weights are untrained, apart from the corpus's two robots."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch


@dataclass
class Subject:
    source: object
    options: dict = field(default_factory=dict)  # for `policyport.export`
    predict: object = None  # Stable-Baselines3's own way to act
    int8: dict = field(default_factory=dict)  # what int8 is judged by, if not by made-up steps


class Spaces(gym.Env):
    """Stable-Baselines3 learns the spaces from an environment, which is never stepped here."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


def _ppo(policy, env, **policy_kwargs):
    from stable_baselines3 import PPO

    model = PPO(policy, env, n_steps=64, seed=0, device="cpu", policy_kwargs=policy_kwargs)
    return Subject(model, predict=lambda obs: model.predict(obs, deterministic=True))


def mlp(inputs, hidden, outputs, activation):
    env = Spaces(gym.spaces.Box(-np.inf, np.inf, (inputs,)), gym.spaces.Box(-1, 1, (outputs,)))
    return _ppo("MlpPolicy", env, net_arch=hidden, activation_fn=activation)


def atari():
    return _ppo("CnnPolicy", Spaces(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)))


def unitree_g1():
    checkpoint = Path(os.environ.get("POLICYPORT_CORPUS", "")) / "torchscript-unitree-g1" / "policy.pt"
    return Subject(checkpoint, {"obs_shape": (47,)}) if checkpoint.is_file() else None


def playground_go1():
    """A trained walker, which cannot bear inputs of 8 bits."""
    folder = Path(os.environ.get("POLICYPORT_CORPUS", "")) / "onnx-playground-go1"
    rule = {"trace": folder / "trace.npz", "max_error": 0.03}
    return Subject(folder / "policy.onnx", int8=rule) if folder.is_dir() else None


def decision_transformer():
    from transformers import DecisionTransformerConfig, DecisionTransformerModel

    torch.manual_seed(0)
    config = DecisionTransformerConfig(state_dim=11, act_dim=3, hidden_size=128, n_layer=3, max_ep_len=1000)
    return Subject(
        DecisionTransformerModel(config).eval(), {"context": 20, "return_scale": 1000, "normalizer": False}
    )


def _goals(float32, float16=None, int8=None):
    return {"float32": float32, "float16": float16, "int8": int8}


# Each policy, how to make it, and how many times faster than the peer `policy_act` should be.
POLICIES = {
    "17-64-64-6 tanh": (lambda: mlp(17, [64, 64], 6, torch.nn.Tanh), _goals(2)),
    "17-256-256-6 ReLU": (lambda: mlp(17, [256, 256], 6, torch.nn.ReLU), _goals(2, 2, 3)),
    "48-512-256-128-12 ELU": (lambda: mlp(48, [512, 256, 128], 12, torch.nn.ELU), _goals(1.5, 2, 3)),
    "Unitree G1 LSTM": (unitree_g1, _goals(2)),
    "Playground Go1": (playground_go1, _goals(None, int8=3)),
    "Atari CNN": (atari, _goals(1, int8=1.5)),
    "Decision Transformer": (decision_transformer, _goals(1, int8=1.5)),
}
BATCHED = list(POLICIES)[:3]
