"""One training step through `Trainer.train`, beside the same step in eager PyTorch.

    .venv/bin/python benchmarks/learning_speed.py [--quick]

Both start from the same weights, take the same batch of numpy arrays on one thread, and must give the same
loss. They take turns, and the best round of each counts. The goal is 3 times PyTorch's speed.
"""

import argparse
import copy
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from torch import nn

import policyport

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.learn import eager

TARGETS = ["onnx", "tflite", "savedmodel", "c"]
RATE, CALLS = 1e-4, 20


def dqn(width):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1, policy_kwargs={"net_arch": [width] * 2}, seed=0)
    return model, {"train": "dqn"}, eager.dqn_step(copy.deepcopy(model.q_net), RATE)


def ppo():
    model = PPO("MlpPolicy", "Pendulum-v1", seed=0, device="cpu")
    return model, {"train": "ppo"}, eager.ppo_step(copy.deepcopy(model.policy), RATE)


def imitation():
    network = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
    options = {"train": "imitation", "obs_shape": (17,), "head": "argmax"}
    return network, options, eager.imitation_step(copy.deepcopy(network), RATE)


POLICIES = {
    "SB3 DQN, 64-64": partial(dqn, 64),
    "SB3 PPO, 64-64 twice": ppo,
    "Imitation, 64-64": imitation,
    "SB3 DQN, 256-256": partial(dqn, 256),
}


def ours(trainer):
    state = trainer.initial()

    def step(batch):
        nonlocal state
        *state, loss = trainer.train(*state, batch, RATE)
        return loss

    return step


def best_seconds(steps, batch, rounds):
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            for _ in range(CALLS):
                step(batch)
            best[name] = min(best[name], (time.perf_counter() - start) / CALLS)
    return best


def measure(build, folder, rounds):
    source, options, theirs = build()
    policyport.export(source, folder, to=TARGETS, **options)
    trainers = {target: policyport.load_trainer(folder, target) for target in TARGETS}
    rng, ports = np.random.default_rng(0), trainers["onnx"].description["step"]["inputs"][2:-1]
    batch = {x["name"]: (rng.random(x["shape"]) * 2).astype(x["dtype"]) for x in ports}
    steps = {"torch": theirs} | {target: ours(trainer) for target, trainer in trainers.items()}
    losses = [step(batch) for step in steps.values()]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-4)
    return best_seconds(steps, batch, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    print(f"| One step of 64 rows | Eager PyTorch | {' | '.join(TARGETS)} |\n" + "|---" * 6 + "|")
    for name, build in list(POLICIES.items())[: 1 if quick else None]:
        with tempfile.TemporaryDirectory() as folder:
            best = measure(build, folder, rounds=5 if quick else 15)
        cells = [f"{best[x] * 1e6:.0f} µs ({best['torch'] / best[x]:.1f}×)" for x in TARGETS]
        print(f"| {name} | {best['torch'] * 1e6:.0f} µs | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
