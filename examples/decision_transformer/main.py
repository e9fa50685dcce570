"""Train a small Decision Transformer, export it, and ask the exported file for higher and higher returns.

python examples/decision_transformer/main.py [FOLDER]
"""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from transformers import DecisionTransformerConfig, DecisionTransformerModel

import policyport

HORIZON, CONTEXT, RETURN_SCALE = 30, 5, 10.0
TARGETS = (-15, -5, 5, 15)


class Boat(gymnasium.Env):
    """The action is the throttle, and the reward is the distance made good against a current."""

    observation_space = gymnasium.spaces.Box(-2, 2, (2,))  # speed and current
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.speed, self.current = 0, 0.0, self.np_random.uniform(-0.3, 0.3)
        return np.float32([self.speed, self.current]), {}

    def step(self, action):
        self.time += 1
        self.speed += 0.3 * (action[0] + self.current - self.speed)
        return np.float32([self.speed, self.current]), float(self.speed), False, self.time == HORIZON, {}


def record(episodes, rng):
    """States, actions and returns to go of skippers who range from going astern to full ahead."""
    env, states, actions, rewards = Boat(), [], [], []
    for seed in range(episodes):
        obs, habit = env.reset(seed=seed)[0], rng.uniform(-1, 1)
        for _ in range(HORIZON):
            states.append(obs)
            actions.append(np.clip(rng.normal(habit, 0.3, 1), -1, 1))
            obs, reward, *_ = env.step(actions[-1])
            rewards.append(reward)
    states, actions, rewards = (
        np.float32(x).reshape(episodes, HORIZON, -1) for x in (states, actions, rewards)
    )
    return states, actions, np.flip(np.flip(rewards, 1).cumsum(1), 1)


def train(states, actions, returns_to_go, rng, updates=400, batch=64):
    sizes = {"hidden_size": 32, "n_layer": 1, "max_ep_len": HORIZON, "bos_token_id": 0, "eos_token_id": 0}
    model = DecisionTransformerModel(DecisionTransformerConfig(state_dim=2, act_dim=1, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(updates):
        episodes = rng.integers(len(states), size=(batch, 1))
        times = rng.integers(HORIZON, size=(batch, 1)) + np.arange(1 - CONTEXT, 1)
        real, times = torch.tensor(times >= 0), times.clip(0)  # windows are padded on the left
        taken = torch.tensor(actions[episodes, times])
        predicted = model(
            states=torch.tensor(states[episodes, times]),
            actions=taken,
            returns_to_go=torch.tensor(returns_to_go[episodes, times]),
            timesteps=torch.tensor(times),
            attention_mask=real,
        ).action_preds
        optimizer.zero_grad()
        (predicted - taken)[real].square().mean().backward()
        optimizer.step()
    return model


def play(policy, target_return, seed):
    env, rewards = Boat(), [0.0]
    obs, _ = env.reset(seed=seed)
    policy.reset(target_return=target_return)
    for _ in range(HORIZON):
        obs, reward, *_ = env.step(policy.act(obs, reward=rewards[-1]))
        rewards.append(reward)
    return sum(rewards)


def main(folder):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    states, actions, returns_to_go = record(500, rng)
    mean, std = states.mean((0, 1)), states.std((0, 1))
    model = train((states - mean) / std, actions, returns_to_go / RETURN_SCALE, rng)

    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "states.npz", mean=mean, std=std)
    policyport.export(
        model,
        folder / "bundle",
        normalizer=folder / "states.npz",
        context=CONTEXT,
        return_scale=RETURN_SCALE,
        env=Boat,
        target_return=max(TARGETS),
    )

    policy = policyport.load(folder / "bundle")  # from here on, onnxruntime alone
    print("target_return  mean return of 10 episodes")
    for target in TARGETS:
        print(f"{target:13}  {np.mean([play(policy, target, seed) for seed in range(1000, 1010)]):.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/boat"))
