"""What LeRobot's policies cost to export and to run, beside LeRobot's own select_action, on one thread.

    .venvs/lerobot/bin/python benchmarks/lerobot_policies.py [act] [ddpm] [diffusion] [int8]

`act` and `diffusion` are the default policies, with random weights. `int8` is that diffusion policy in C,
with 10 iterations in place of 100 to shorten its export. `ddpm` is a small one from the folder
POLICYPORT_CORPUS. Each export is the command in a new process, with an empty compile cache.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors

import policyport


def default_policy(kind, joints, image, folder, **settings):
    torch.manual_seed(0)
    config = make_policy_config(
        kind,
        input_features={
            "observation.state": PolicyFeature(FeatureType.STATE, (joints,)),
            "observation.images.top": PolicyFeature(FeatureType.VISUAL, image),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (joints,))},
        pretrained_backbone_weights=None,
        device="cpu",
        **settings,
    )
    ones, pixels = torch.ones(joints), torch.ones(3, 1, 1)
    of_joints = {"mean": 0 * ones, "std": ones, "min": -ones, "max": ones}
    stats = {"observation.state": of_joints, "action": of_joints}
    stats["observation.images.top"] = {"mean": 0.45 * pixels, "std": 0.22 * pixels}
    for part in (get_policy_class(kind)(config), *make_pre_post_processors(config, dataset_stats=stats)):
        part.save_pretrained(folder / "saved")
    return folder / "saved"


def export(source, out, targets):
    command = [sys.executable, "-m", "policyport", "export", source, "-o", out, "--to", targets]
    variables, start = os.environ | {"POLICYPORT_CACHE": f"{out}-cache"}, time.perf_counter()
    child = subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"exporting {source} failed"
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    print(f"Exported and verified in {targets}: {seconds:.0f} s, {peak:.1f} GB", flush=True)


def lerobots_plan(saved):
    """The median milliseconds of a select_action that plans, without the processors."""
    config = PreTrainedConfig.from_pretrained(saved)
    policy, durations = get_policy_class(config.type).from_pretrained(saved), []
    batch = {key: torch.rand(1, *feature.shape) for key, feature in config.input_features.items()}
    for _ in range(9):
        policy.reset()
        start = time.perf_counter()
        policy.select_action(dict(batch))
        durations.append(time.perf_counter() - start)
    return 1e3 * statistics.median(durations)


def compare(saved, out):
    theirs = lerobots_plan(saved)
    print(f"LeRobot plans in {theirs:,.1f} ms\n\n| Target | A plan | Speed | A queued step | Share | Size |")
    print("|---|---:|---:|---:|---:|---:|")
    for x in policyport.bench(out, batch=1, seconds=3).timings:
        plan = f"{x.p50_us / 1e3:,.1f} ms | {1e3 * theirs / x.p50_us:.1f}×"
        queued = f"{x.queued_us:,.0f} µs | {x.queued_us / x.p50_us:.2%}"
        print(f"| {x.target} | {plan} | {queued} | {x.size_bytes / 1e3:,.0f} kB |", flush=True)


def act(folder):
    saved = default_policy("act", 14, (3, 480, 640), folder)
    export(saved, folder / "out", "onnx,c")
    policyport.export(folder / "out", folder / "out", to=["tflite"])
    compare(saved, folder / "out")


def ddpm(folder):
    saved = Path(os.environ["POLICYPORT_CORPUS"], "lerobot/lerobot-diffusion-ddpm/checkpoint")
    print(f"The weights take {(saved / 'model.safetensors').stat().st_size / 1e3:,.0f} kB")
    export(saved, folder / "out", "onnx,tflite,c")
    compare(saved, folder / "out")


def diffusion(folder):
    export(default_policy("diffusion", 2, (3, 96, 96), folder), folder / "out", "onnx")


def int8(folder):
    saved = default_policy("diffusion", 2, (3, 96, 96), folder, num_inference_steps=10)
    export(saved, folder / "float32", "onnx")
    options = {"to": ["c"], "precision": "int8", "max_error": 0.9}  # random weights have no skill to lose
    start = time.perf_counter()
    report = policyport.export(
        folder / "float32", folder / "out", trace=folder / "float32/trace.npz", **options
    )
    print(
        f"C in int8 took {time.perf_counter() - start:.0f} s, with an error of "
        f"{report.precision['c']['error']:.2g}"
    )
    compare(saved, folder / "out")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["act", "ddpm"]:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            {"act": act, "ddpm": ddpm, "diffusion": diffusion, "int8": int8}[name](Path(scratch))
