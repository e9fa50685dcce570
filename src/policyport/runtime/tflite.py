"""Runs .tflite files in LiteRT."""

import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.targets import TFLITE
from policyport.extras import require
from policyport.runtime.batching import any_rows
from policyport.runtime.hardware import Hardware
from policyport.runtime.runners import Runner
from policyport.runtime.silence import native_silence


def open_policy(folder: Path, manifest: Manifest, hardware: Hardware) -> Runner:
    return any_rows(_open(folder / TFLITE.path, hardware.threads), manifest.targets["tflite"].batch)


def open_program(folder: Path, name: str) -> Runner:
    return _open(folder / f"{name}.tflite")


def _open(path: Path, threads: int = 1) -> Runner:
    litert = require("ai_edge_litert.interpreter", TFLITE.extra)
    with native_silence():
        interpreter = litert.Interpreter(model_content=path.read_bytes(), num_threads=threads)
        interpreter.allocate_tensors()
        # The signature's own runner would resize and reallocate on every call, so it only gives the indices.
        signature = interpreter.get_signature_runner("serving_default")
        sources = {name: detail["index"] for name, detail in signature.get_input_details().items()}
        results = {name: detail["index"] for name, detail in signature.get_output_details().items()}
        del signature  # while it lives, the interpreter refuses to run
    lock = threading.Lock()  # the interpreter holds one set of tensors

    def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with lock:
            for name, index in sources.items():
                interpreter.set_tensor(index, inputs[name])
            interpreter.invoke()
            return {name: interpreter.get_tensor(index) for name, index in results.items()}

    return run
