"""The C target against onnxruntime, LiteRT with XNNPACK, emx-onnx-cgen and Stable-Baselines3, on one thread.

    POLICYPORT_CORPUS=... python benchmarks/c_speed.py [--quick] [--only TEXT]

All contenders for a policy take turns, in bursts of about 2 ms over varied observations, and each one's
figure is its best burst. The C contenders are called from C. LiteRT and onnxruntime are called from Python,
so the time of the same call on an empty model is taken off theirs. The two limits are measured in the same
turns: the policy's multiplications at the processor's peak rate, and one pass over its weights in whichever
cache holds them. In every precision, the ratio is to the faster of the peers' float32 files. Their own
float16 and int8 files are timed beside it.
"""

import argparse
import platform
import tempfile
import time
from pathlib import Path

import torch
from c_speed_contenders import Contenders, Timer, repeated
from c_speed_policies import BATCHED, POLICIES
from peer_files import PEERS, PRECISIONS

import policyport

BURST_S = 0.002
BATCH = 1024
BATCH_GOALS = {"float32": 1.0, "int8": 1.5}
PYTHON_GOAL = 50
OTHERS = {"emx": "emx-onnx-cgen", "predict": "SB3 `predict`", "act": "`act` from Python"}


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


def measure(folder, timer, rows, predict, precisions, options):
    """Each contender's time, by its name and precision."""
    bundle, contenders = Contenders(folder, timer, rows), {}
    for precision in precisions:
        contenders["ours", precision] = bundle.ours(None if precision == "float32" else precision)
        contenders["multiplying", precision], contenders["reading", precision] = bundle.limits(precision)
    for peer, target in PEERS.items():
        for variant in ("empty", *precisions[: 1 if options.quick else None]):
            contenders[peer, variant] = bundle.peer(target, variant)
    if rows == 1:
        contenders["act", "float32"] = bundle.python_act()
        contenders["emx", "float32"] = None if options.quick else bundle.emx()
        contenders["predict", "float32"] = predict and repeated(predict, list(bundle.arrays["obs"]))
    times = race(contenders, 10 if options.quick else 60)
    return {key: time - times.get((key[0], "empty"), 0) for key, time in times.items()}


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
    def row(name, goals, times, precision, others):
        ours, goal = times["ours", precision], goals[precision]
        ratio = min(times[peer, "float32"] for peer in PEERS) / ours
        verdict = f"{goal:g}×{'' if ratio >= goal else ', missed'}" if goal else ""
        figures = [figure(times.get((key, precision))) for key in ("ours", *PEERS, *others)]
        shares = [f"{times[limit, precision] / ours:.0%}" for limit in ("multiplying", "reading")]
        return [name, f"**{ratio:.2f}×**", verdict, *figures, *shares]

    print(f"Microseconds per call, on one thread of {processor()}.\n")
    for precision in ("float32", *PRECISIONS):
        others = OTHERS if precision == "float32" else {}
        header = [f"In {precision}", "Against the peer", "Goal", "C", *PEERS, *others.values()]
        rows = [row(*result, precision, others) for result in results if precision in result[1]]
        print_table([*header, "Multiply limit", "Reading limit"], rows)
    name, _, times = results[0]
    if name == BATCHED[0]:
        ratio = times["predict", "float32"] / times["act", "float32"]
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
    parser.add_argument("--quick", action="store_true", help="fewer turns, and only the peers' float32 files")
    parser.add_argument("--only", default="", help="only the policies whose name holds this text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    single, batched = [], []
    with tempfile.TemporaryDirectory() as scratch:
        timer = Timer(Path(scratch))
        for number, (name, (make, goals)) in enumerate(POLICIES.items()):
            if options.only not in name:
                continue
            if (subject := make()) is None:
                print(f"{name} is left out: set POLICYPORT_CORPUS to the folder that holds it.\n")
                continue
            folder = Path(scratch) / str(number)
            policyport.export(subject.source, folder, to=["onnx", "c"], **subject.options)
            if subject.int8:
                policyport.export(folder, folder / "int8", precision="int8", **subject.int8)
            single.append((name, goals, measure(folder, timer, 1, subject.predict, list(goals), options)))
            if name in BATCHED:
                times = measure(folder, timer, BATCH, None, list(BATCH_GOALS), options)
                batched.append((f"{name}, batch {BATCH}", BATCH_GOALS, times))
    if not single:
        parser.error(f"nothing was measured; the policies are: {', '.join(POLICIES)}")
    report(single + batched)


if __name__ == "__main__":
    main()
