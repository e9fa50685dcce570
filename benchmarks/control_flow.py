"""What a branch that is skipped costs in C, and how the files grow with the iterations of a loop.

    .venv/bin/python benchmarks/control_flow.py

The two steps take turns, called from C, and each one's figure is its best burst.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from c_speed import race
from c_speed_contenders import Timer, compile_library
from torch import nn

import policyport

INPUTS, ACTIONS, WIDTH = 32, 8, 2000
FILES = {
    "onnx": "policy.onnx",
    "tflite": "policy.tflite",
    "savedmodel": "saved_model",
    "c": "c",
    "wasm": "wasm",
}


def mlp(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


class WithFallback(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.fallback = mlp(INPUTS, 64, ACTIONS), mlp(INPUTS, WIDTH, ACTIONS)

    def forward(self, obs):
        return self.fallback(obs) if obs[0, 0] > 0 else self.usual(obs)


class Denoiser(nn.Module):
    def __init__(self, iterations):
        super().__init__()
        self.iterations, self.net = iterations, mlp(INPUTS + ACTIONS, 256, ACTIONS)

    def step(self, obs, action):
        return 0.9 * action + 0.1 * self.net(torch.cat([obs, action], 1))

    def forward(self, obs):
        action = torch.zeros_like(obs[:, :ACTIONS])
        for _ in range(self.iterations):
            action = self.step(obs, action)
        return action


def time_branch(folder):
    policyport.export(WithFallback(), folder, obs_shape=INPUTS, to=["c"])
    step = compile_library(folder.parent / "policy.so", folder / "c/policy.c").policy_act
    timer, contenders = Timer(folder.parent), {}
    for side, sign in (("taken", 1), ("skipped", -1)):
        rows = np.random.default_rng(0).standard_normal((64, INPUTS)).astype("f4")
        rows[:, 0] = sign
        structs = rows.view(f"V{4 * INPUTS}")[:, 0]
        contenders[side] = timer.steps(step, structs, np.zeros(1), np.zeros(ACTIONS, "f4"))
    taken, skipped = race(contenders, 30).values()
    print(
        f"A branch of 4M parameters: {taken:.0f} µs taken, {skipped:.2f} µs skipped, {skipped / taken:.2%}\n"
    )


def size_of(path):
    return sum(x.stat().st_size for x in (path, *path.rglob("*")) if x.is_file())


def measure_loop(folder):
    sizes = []
    for iterations in (10, 1000):
        torch.manual_seed(0)
        policyport.export(
            Denoiser(iterations), out := folder / str(iterations), obs_shape=INPUTS, to=[*FILES]
        )
        sizes.append({target: size_of(out / name) for target, name in FILES.items()})
    print("| Target | 10 iterations | 1,000 iterations | Ratio |\n|---|---:|---:|---:|")
    for target in FILES:
        few, many = (x[target] for x in sizes)
        print(f"| {target} | {few:,} B | {many:,} B | {many / few:.3f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        time_branch(Path(scratch, "branch"))
        measure_loop(Path(scratch))
