"""What a verified export and a first action cost, beside bare scripts that do the least possible.

    .venv/bin/python benchmarks/export_speed.py [--quick]

Each contender is a new process, timed from start to exit, in alternating rounds. The best round counts.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NETWORK = """
from torch import nn
def make():
    return nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
"""
BARE_MODULE = """
import torch, network
torch.onnx.export(network.make().eval(), (torch.zeros(1, 17),), "bare.onnx")
"""
SAVE_SB3 = """
from stable_baselines3 import PPO
PPO("MlpPolicy", "Pendulum-v1", n_steps=64).learn(64).save("model.zip")
"""
# policyport keeps TensorBoard from importing TensorFlow, so the bare script is spared that too.
BARE_SB3 = """
import sys
sys.modules["tensorboard.compat.notf"] = sys
import torch
from stable_baselines3 import PPO
policy = PPO.load("model.zip", device="cpu").policy
actor = torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net).eval()
torch.onnx.export(actor, (torch.zeros(1, 3),), "bare.onnx")
"""
BARE_LOAD = """
import numpy, onnxruntime
onnxruntime.InferenceSession("module/policy.onnx").run(None, {"obs": numpy.zeros((1, 17), "f4")})
"""
OUR_LOAD = """
import sys, numpy, policyport
policyport.load("module").act(numpy.zeros(17))
assert not {"torch", "tensorflow", "gymnasium"} & sys.modules.keys()
"""
EXPORT = ["-m", "policyport", "export"]
# What is timed, the bare script, ours, the goal, and how many rounds it needs.
CONTESTS = [
    (
        "Export a PyTorch MLP",
        BARE_MODULE,
        [*EXPORT, "network.py:make", "-o", "module", "--obs-shape", "17"],
        1.3,
        1,
    ),
    ("Export an SB3 PPO zip", BARE_SB3, [*EXPORT, "model.zip", "-o", "sb3"], 1.3, 1),
    ("Import, load and act once", BARE_LOAD, ["-c", OUR_LOAD], 2, 4),
]


def seconds(arguments, folder):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rounds = 1 if parser.parse_args().quick else 3
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "network.py").write_text(NETWORK)
        seconds(["-c", SAVE_SB3], folder)
        print("| | Bare script | policyport | Ratio | Goal |\n|---|---|---|---|---|")
        for name, script, ours, goal, repeats in CONTESTS:
            times = [
                (seconds(["-c", script], folder), seconds(ours, folder)) for _ in range(rounds * repeats)
            ]
            bare, whole = map(min, zip(*times, strict=True))
            print(f"| {name} | {bare:.2f} s | {whole:.2f} s | {whole / bare:.2f}× | at most {goal}× |")
        helps = min(seconds(["-m", "policyport", "--help"], folder) for _ in range(5))
        print(f"| `policyport --help` | | {helps:.2f} s | | under 0.3 s |")


if __name__ == "__main__":
    main()
