"""Whether `finetune` learns, with its defaults, in a process that can import neither torch nor TensorFlow.

    .venv/bin/python benchmarks/learning.py [--quick] [--only dqn|ppo]

Every return is the mean of 30 episodes of the finished bundle, on seeds that `finetune` never saw.
The whole run takes about five minutes, and --quick (one seed, in C) about one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stable_baselines3 import DQN, PPO

import policyport

BARE = [sys.executable, Path(__file__).parents[1] / "tests" / "learn" / "without_frameworks.py"]
CARTPOLE = "CartPole-v1"
CHANGED = f"{Path(__file__).with_name('learning_tasks.py')}:changed_cartpole"
STEPS, GOAL = 60_000, 450


def command(*arguments):
    done = subprocess.run(
        [*BARE, *map(str, arguments), "--json"], capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def mean_return(bundle, env, target):
    return command("run", bundle, "--env", env, "--target", target, "--episodes", 30)["mean_return"]


def tuned(bundle, env, target, seed):
    """The return afterwards, the step whose weights were kept, and the seconds that the command took."""
    out, start = f"{bundle}-{target}", time.perf_counter()
    options = ["--env", env, "--steps", STEPS, "--target", target, "--seed", seed]
    best_step = command("finetune", bundle, "-o", out, *options)["tuned_from"]["best_step"]
    seconds = time.perf_counter() - start
    return mean_return(out, env, target), best_step, seconds


def dqn(folder, targets, seeds):
    print(
        "| Untrained SB3 DQN on CartPole | Seed | Before | After | Kept step | Seconds |\n" + "|---" * 6 + "|"
    )
    reached = dict.fromkeys(targets, 0)
    for seed in seeds:
        bundle = folder / f"dqn-{seed}"
        policyport.export(
            DQN("MlpPolicy", CARTPOLE, buffer_size=1, seed=seed), bundle, to=targets, train="dqn"
        )
        before = mean_return(bundle, CARTPOLE, "onnx")
        for target in targets:
            after, step, seconds = tuned(bundle, CARTPOLE, target, seed)
            reached[target] += after >= GOAL
            print(
                f"| {target} | {seed} | {before:.0f} | {after:.0f} | {step:,} | {seconds:.0f} |", flush=True
            )
    counts = ", ".join(f"{count} of {len(seeds)} in {target}" for target, count in reached.items())
    print(f"\nSeeds at {GOAL} or more within {STEPS:,} steps: {counts}. Goal: 4 of 5.\n")


def ppo(folder, targets):
    bundle = folder / "ppo"
    model = PPO("MlpPolicy", CARTPOLE, seed=0, device="cpu").learn(20_000)
    policyport.export(model, bundle, to=targets, train="ppo")
    trained, changed = (mean_return(bundle, env, "onnx") for env in (CARTPOLE, CHANGED))
    print(
        "| SB3 PPO on CartPole | As trained | Physics changed | After finetune | Seconds |\n"
        + "|---" * 5
        + "|"
    )
    for target in targets:
        after, _, seconds = tuned(bundle, CHANGED, target, 0)
        print(f"| {target} | {trained:.0f} | {changed:.0f} | {after:.0f} | {seconds:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", choices=["dqn", "ppo"])
    options = parser.parse_args()
    targets = ["c"] if options.quick else ["tflite", "c"]
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "ppo":
            dqn(Path(folder), targets, range(1 if options.quick else 5))
        if options.only != "dqn":
            ppo(Path(folder), targets)


if __name__ == "__main__":
    main()
