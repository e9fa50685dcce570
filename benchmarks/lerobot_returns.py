"""The returns of an ACT and a diffusion policy that LeRobot trains on the example's task, and of each file.

    .venvs/lerobot/bin/python benchmarks/lerobot_returns.py FOLDER

What FOLDER holds of an earlier run is not trained again.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

import policyport

TASK = runpy.run_path(str(Path(__file__).parents[1] / "examples/lerobot/detour.py"))
EPISODES, TARGETS = 20, ["tflite", "c", "wasm"]
POLICIES = {
    "act": {
        "chunk_size": 8,
        "n_action_steps": 4,
        "dim_model": 64,
        "n_heads": 4,
        "dim_feedforward": 128,
        "n_encoder_layers": 2,
        "n_vae_encoder_layers": 1,
        "latent_dim": 4,
    },
    "diffusion": {
        "horizon": 8,
        "n_action_steps": 4,
        "drop_n_last_frames": 3,
        "down_dims": [32, 64],
        "diffusion_step_embed_dim": 32,
        "noise_scheduler_type": "DDIM",
        "num_inference_steps": 10,
    },
}


def train(kind, data, run):
    policy = {"type": kind, "optimizer_lr": 1e-3, "push_to_hub": "false", **POLICIES[kind]}
    command = [
        Path(sys.executable).with_name("lerobot-train"),
        f"--output_dir={run}",
        "--trackio.enable=false",
    ]
    command += ["--dataset.repo_id=local/detour", f"--dataset.root={data}", "--steps=3000", "--batch_size=64"]
    command += ["--num_workers=0", *(f"--policy.{name}={value}" for name, value in policy.items())]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def experts_return():
    env, returns = TASK["Detour"](), []
    for seed in range(EPISODES):
        env.reset(seed=seed)
        side = np.sign(env.hand[0])
        returns.append(sum(env.step(TASK["expert"](env, side))[1] for _ in range(TASK["STEPS"])))
    return np.mean(returns)


def main(folder):
    if not (folder / "data").exists():
        TASK["record"](folder / "data")
    print(f"The expert's return is {experts_return():.2f}\n")
    print(
        f"| Policy | Precision | LeRobot | {' | '.join(['onnx', *TARGETS])} | Loss of gain, at most | Size "
        "of C |"
    )
    print("|---|---|---:|---:|---:|---:|---:|---:|---:|")
    for kind in POLICIES:
        if not (folder / kind).exists():
            train(kind, folder / "data", folder / kind)
        for precision in ("float32", "float16", "int8"):
            options = {"to": TARGETS, "env": TASK["Detour"], "episodes": EPISODES, "precision": precision}
            report = policyport.export(folder / kind, folder / "out", **options)
            cells = [f"{report.mean_returns[name]:.2f}" for name in ("original", "onnx", *TARGETS)]
            if reduced := report.precision:
                loss = max(figures["loss"]["high"] for figures in reduced.values())
                cells += [f"{loss:.1%}", f"{reduced['c']['bytes'] / reduced['c']['float32_bytes']:.2f}"]
            print(f"| {kind} | {precision} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
