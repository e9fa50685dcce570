"""The C target against onnxruntime, LiteRT with XNNPACK, emx-onnx-cgen and Stable-Baselines3, on one thread.

    POLICYPORT_CORPUS=... python benchmarks/c_speed.py [--quick] [--only TEXT]

All contenders for a policy take turns, in bursts of about 2 ms over varied observations, and each one's
figure is its best burst. The C contenders are called from C. LiteRT and onnxruntime are called from Python,
so the time of the same call on an empty model is taken off theirs. The two limits are measured in the same
turns: the policy's multiplications at the processor's peak rate, and one pass over its weights in whichever
cache holds them.
"""

import argparse
import platform
import tempfile
import time
from pathlib import Path

import torch
from c_speed_contenders import Contenders, Timer, repeated
from c_speed_policies import BATCHED, POLICIES

import policyport

BURST_S = 0.002
BATCH = 1024
PYTHON_GOAL = 50


def race(contenders, rounds):
    """Each contender's best microseconds per step."""

    def seconds(run, count):
        start = time.perf_counter()
        run(count)
        return (time.perf_counter() - start) / count

    present = {name: run for name, run in contenders.items() if run is not None}
    counts = {}
    for name, run in present.items():
        counts[name] = 1
        while seconds(run, counts[name]) * counts[name] < BURST_S or counts[name] < 2:
            counts[name] *= 2
    best = dict.fromkeys(present, float("inf"))
    for _ in range(rounds):
        for name, run in present.items():
            run(counts[name])  # brings its weights back into the caches
            best[name] = min(best[name], 1e6 * seconds(run, counts[name]))
    return best


def measure(folder, timer, rows, predict, options):
    bundle = Contenders(folder, timer, rows)
    contenders = {"ours": bundle.ours()}
    contenders["onnxruntime"], contenders["empty onnxruntime"] = bundle.onnxruntime()
    contenders["litert"], contenders["empty litert"] = bundle.litert()
    contenders["multiplying"], contenders["reading"] = bundle.limits()
    if rows == 1:
        contenders["act"] = bundle.python_act()
        contenders["emx"] = None if options.quick else bundle.emx()
        contenders["predict"] = predict and repeated(predict, list(bundle.arrays["obs"]))
    times = race(contenders, 10 if options.quick else 60)
    for peer in ("onnxruntime", "litert"):
        times[peer] -= times.pop(f"empty {peer}")
    return times


def figure(microseconds):
    return (
        ""
        if microseconds is None
        else f"{microseconds:,.0f}"
        if microseconds >= 100
        else f"{microseconds:.3g}"
    )


def print_table(header, rows):
    for cells in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def report(results):
    def speeds(name, goal, times):
        ratio = min(times["onnxruntime"], times["litert"]) / times["ours"]
        figures = (
            figure(times.get(key)) for key in ("ours", "onnxruntime", "litert", "emx", "predict", "act")
        )
        return [name, f"**{ratio:.2f}×**", f"{goal:g}×{'' if ratio >= goal else ', missed'}", *figures]

    def limits(name, _, times):
        pairs = (
            (figure(times[key]), f"{times[key] / times['ours']:.0%}") for key in ("multiplying", "reading")
        )
        return [name, figure(times["ours"]), *(f"{bound} ({share})" for bound, share in pairs)]

    print(f"Microseconds per call, on one thread of {processor()}.\n")
    contenders = ["C", "onnxruntime", "LiteRT", "emx-onnx-cgen", "SB3 `predict`", "`act` from Python"]
    print_table(
        ["Policy", "C against the faster peer", "Goal", *contenders], [speeds(*row) for row in results]
    )
    print_table(["Policy", "C", "FMA limit", "Reading every weight once"], [limits(*row) for row in results])
    name, _, times = results[0]
    if name == BATCHED[0]:
        ratio = times["predict"] / times["act"]
        print(
            f"From Python, `act` on {name} is {ratio:.0f}× faster than SB3's `predict` (goal {PYTHON_GOAL}×)."
        )


def processor():
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [line.split(":")[1].strip() for line in info.splitlines() if line.startswith("model name")]
    vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
    return f"{names[0] if names else platform.processor()} ({vectors})"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="fewer turns, and no emx-onnx-cgen")
    parser.add_argument("--only", default="", help="only the policies whose name holds this text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    single, batched = [], []
    with tempfile.TemporaryDirectory() as scratch:
        timer = Timer(Path(scratch))
        for number, (name, (make, goal)) in enumerate(POLICIES.items()):
            if options.only not in name:
                continue
            if (subject := make()) is None:
                print(f"{name} is left out: set POLICYPORT_CORPUS to the folder that holds it.\n")
                continue
            folder = Path(scratch) / str(number)
            policyport.export(subject.source, folder, to=["onnx", "c"], **subject.options)
            single.append((name, goal, measure(folder, timer, 1, subject.predict, options)))
            if name in BATCHED:
                batched.append((f"{name}, batch {BATCH}", 1.0, measure(folder, timer, BATCH, None, options)))
    if not single:
        parser.error(f"nothing was measured; the policies are: {', '.join(POLICIES)}")
    report(single + batched)


if __name__ == "__main__":
    main()
