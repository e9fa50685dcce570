"""Stable-Baselines3 and sb3-contrib models, exported from their zips unless a row says otherwise."""

import inspect

import numpy as np
import torch
from gymnasium import spaces

from tests.policies import Subject, policy
from tests.policies.environments import CHOICE, IMAGE, TORQUES, VECTOR, Toy

MIXED = spaces.Dict(
    {
        "camera": IMAGE,
        "joints": VECTOR,
        "gear": spaces.Discrete(3),
        "cells": spaces.MultiDiscrete([2, 5]),
        "foot contact": spaces.MultiBinary(3),
    }
)
MULTI, BINARY = spaces.MultiDiscrete([3, 2, 4]), spaces.MultiBinary(3)


def make(algorithm, kind="MlpPolicy", env=None, **settings):
    """A small model whose weights are large enough that its actions vary, saturate and reach the bounds."""
    import sb3_contrib
    import stable_baselines3

    cls = getattr(stable_baselines3, algorithm, None) or getattr(sb3_contrib, algorithm)
    off_policy = {"buffer_size": 8} if "buffer_size" in inspect.signature(cls).parameters else {}
    if kind != "LinearPolicy":
        settings["policy_kwargs"] = {"net_arch": [16, 16], **settings.get("policy_kwargs", {})}
    model = cls(kind, env or Toy(), seed=0, device="cpu", **off_policy, **settings)
    with torch.no_grad():
        for name, weight in model.policy.named_parameters():
            if weight.ndim > 1 and "log_std" not in name:
                weight.normal_(0, 1.2 / weight[0].numel() ** 0.5)
    return model


def normalized(observations=VECTOR, actions=TORQUES, **settings):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([lambda: Toy(observations, actions)]), clip_obs=1.5, **settings)
    env.seed(0)
    env.reset()
    for _ in range(20):
        env.step([env.action_space.sample()])
    return env


def predicting(model, prepare=lambda obs: obs):
    def episode(steps):
        state = None
        for step in steps:
            mask = {"action_masks": step["action_mask"]} if "action_mask" in step else {}
            action, state = model.predict(prepare(step["obs"]), state, deterministic=True, **mask)
            yield action

    return episode


def _row(name, algorithm, observations, actions, kind="MlpPolicy", options=(), **settings):
    @policy(f"sb3-{name}")
    def build(folder):
        model = make(algorithm, kind, Toy(observations, actions), **settings)
        if hasattr(model, "exploration_rate"):
            model.exploration_rate = 0.3
        model.save(folder / "model.zip")
        return Subject(folder / "model.zip", {"normalizer": False, **dict(options)}, predicting(model))


_ALL = ["value", "log_prob", "logits"]
_SMALL_CNN = {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 16}}}
_row("ppo-box", "PPO", VECTOR, TORQUES, options={"outputs": ["value", "log_prob"]})
_row("ppo-mixed-dict", "PPO", MIXED, MULTI, "MultiInputPolicy", options={"outputs": _ALL})
_row(
    "a2c-binary", "A2C", spaces.Discrete(9), BINARY, options={"env": lambda: Toy(spaces.Discrete(9), BINARY)}
)
_row("trpo-sde-squashed", "TRPO", VECTOR, TORQUES, use_sde=True, policy_kwargs={"squash_output": True})
_row("dqn-cnn", "DQN", IMAGE, CHOICE, "CnnPolicy", options={"outputs": ["q_values"]}, **_SMALL_CNN)
_row("qrdqn", "QRDQN", VECTOR, CHOICE, policy_kwargs={"n_quantiles": 7})
_row("sac", "SAC", VECTOR, TORQUES)
_row("td3-matrix", "TD3", spaces.Box(-1, 1, (2, 3)), spaces.Box(-3, 3, (2, 2)))
_row("ddpg", "DDPG", spaces.MultiBinary(6), TORQUES)
_row("tqc-sde", "TQC", VECTOR, TORQUES, use_sde=True)
_row("crossq", "CrossQ", VECTOR, TORQUES)
_row("ars-linear", "ARS", VECTOR, TORQUES, "LinearPolicy")
_row("ars-discrete", "ARS", VECTOR, CHOICE)
_row("maskable", "MaskablePPO", VECTOR, CHOICE, options={"env": Toy, "outputs": ["log_prob"]})
_row("maskable-binary", "MaskablePPO", VECTOR, BINARY)
_LSTM = {"policy_kwargs": {"lstm_hidden_size": 8, "n_lstm_layers": 2}}
_row("recurrent", "RecurrentPPO", VECTOR, TORQUES, "MlpLstmPolicy", **_LSTM)
_row("recurrent-value", "RecurrentPPO", VECTOR, CHOICE, "MlpLstmPolicy", options={"outputs": _ALL}, **_LSTM)
_row("sampling-gaussian", "PPO", VECTOR, TORQUES, options={"sample": True, "outputs": ["log_prob"]})
_row("sampling-squashed-sde", "SAC", VECTOR, TORQUES, options={"sample": True}, use_sde=True)
_row("sampling-masked-multi", "MaskablePPO", VECTOR, MULTI, options={"sample": True})
_row("sampling-epsilon-greedy", "DQN", VECTOR, CHOICE, options={"sample": True})


@policy("sb3-live-normalised-dict")
def _(folder):
    observations = spaces.Dict({"goal": spaces.Box(0, 100, (2,)), "joints": VECTOR})
    env = normalized(observations, norm_obs_keys=["goal"])
    model = make("SAC", "MultiInputPolicy", env)
    return Subject(model, {}, predicting(model, env.normalize_obs))


@policy("sb3-live-stacked-after-normalising")
def _(folder):
    from stable_baselines3.common.vec_env import VecFrameStack

    env = normalized()
    model = make("PPO", env=VecFrameStack(env, 3))

    def episode(steps):
        frames = [np.zeros(6, "f4")] * 2 + [env.normalize_obs(step["obs"]) for step in steps]
        return [
            model.predict(np.concatenate(frames[i : i + 3]), deterministic=True)[0] for i in range(len(steps))
        ]

    return Subject(model, {"env": model.get_env()}, episode)


def custom_extractor():
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Attending(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 8)
            self.embed, self.norm = torch.nn.Linear(2, 8), torch.nn.LayerNorm(8)
            self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, obs):
            tokens = self.embed(obs.view(-1, 3, 2))
            return self.norm(self.attention(tokens, tokens, tokens)[0]).mean(dim=1)

    return {"features_extractor_class": Attending}


@policy("sb3-custom-extractor")
def _(folder):
    model = make("PPO", env=Toy(VECTOR, TORQUES), policy_kwargs=custom_extractor())
    model.save(folder / "model.zip")
    return Subject(folder / "model.zip", {"trust": True, "normalizer": False}, predicting(model))
