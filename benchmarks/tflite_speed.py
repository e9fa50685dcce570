"""What adding TFLite to an export costs, and how fast our file steps beside litert-torch's.

    make .venvs/litert-torch
    .venv/bin/python benchmarks/tflite_speed.py [--quick]

Both files run in the same LiteRT interpreter with XNNPACK, on one thread, in alternating rounds. The best
round counts. Both must first give PyTorch's answer.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tflite_networks

import policyport

PEER_PYTHON = Path(__file__).parents[1] / ".venvs" / "litert-torch" / "bin" / "python"
ROUND_SECONDS = 0.01


def seconds_to_export(network, example, folder, to):
    start = time.perf_counter()
    policyport.export(network, folder, to=to, example=example[0].numpy())
    return time.perf_counter() - start


def print_export_cost(network, example, folder):
    seconds_to_export(network, example, folder, ["onnx"])  # PyTorch's exporter warms up
    alone = min(seconds_to_export(network, example, folder, ["onnx"]) for _ in range(3))
    assert "ai_edge_litert" not in sys.modules, "the next export has to pay for importing LiteRT"
    both = seconds_to_export(network, example, folder, ["onnx", "tflite"])
    print("| Verified export of an MLP | ONNX | ONNX and TFLite | Added | Goal |\n|---|---|---|---|---|")
    print(f"| With LiteRT's import | {alone:.2f} s | {both:.2f} s | {both - alone:.2f} s | under 1 s |\n")


def checked_invoke(path, network, example):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    source = interpreter.get_input_details()[0]["index"]
    interpreter.set_tensor(source, example.numpy())
    interpreter.invoke()
    found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(found, network(example).detach().numpy(), atol=1e-5)
    return interpreter.invoke


def microseconds(invoke, calls):
    start = time.thread_time()
    for _ in range(calls):
        invoke()
    return (time.thread_time() - start) / calls * 1e6


def best_of(rounds, contenders):
    calls = max(10, int(ROUND_SECONDS * 1e6 / microseconds(contenders[0], 50)))
    return np.min([[microseconds(invoke, calls) for invoke in contenders] for _ in range(rounds)], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="10 rounds rather than 100")
    rounds = 10 if parser.parse_args().quick else 100
    if not PEER_PYTHON.exists():
        sys.exit("The peer is not installed. Run: make .venvs/litert-torch")
    networks = tflite_networks.networks()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print_export_cost(*next(iter(networks.values())), folder / "ours")
        peer = subprocess.run([PEER_PYTHON, tflite_networks.__file__, folder], capture_output=True, text=True)
        if peer.returncode:
            sys.exit(f"litert-torch failed:\n{peer.stderr[-3000:]}")
        print("| One `invoke` | policyport | litert-torch | Ratio (goal: at most 1.10) |\n|---|---|---|---|")
        for index, (name, (network, example)) in enumerate(networks.items()):
            seconds_to_export(network, example, folder / "ours", ["tflite"])
            files = [folder / "ours" / "policy.tflite", folder / f"{index}.tflite"]
            ours, theirs = best_of(rounds, [checked_invoke(path, network, example) for path in files])
            print(f"| {name} | {ours:.2f} µs | {theirs:.2f} µs | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
