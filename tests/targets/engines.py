"""Writing a program in a target's format, and running it in that target's engine."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from policyport import targets
from policyport.graph.program import Program
from policyport.runtime import runners

_ENGINES = {"tflite": "ai_edge_litert", "savedmodel": "tensorflow"}


def run_in(target, program, feeds, folder):
    if target in _ENGINES:
        pytest.importorskip(_ENGINES[target])
    if target == "c" and not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    targets.write_program(target, program, folder, "program")
    return runners.open_program(target, folder, "program")(feeds)


def side_by_side(cases):
    """One program, its feeds and its expected outputs, from {name: those three}. Engines start slowly."""
    inputs, outputs, feeds, expected = {}, {}, {}, {}
    for name, (program, given, wanted) in cases.items():
        pairs = ((inputs, program.inputs), (outputs, program.outputs), (feeds, given), (expected, wanted))
        for whole, part in pairs:
            whole |= {f"{name}/{key}": value for key, value in part.items()}
    return Program(inputs, outputs), feeds, expected


def run_client(python, client, model, feeds, folder):
    """The outputs and notes from running `model` in a script of clients/, which imports no policyport."""
    np.savez(folder / "feeds.npz", **feeds)
    script = Path(__file__).parent / "clients" / f"{client}.py"
    command = [python, "-I", script, model, folder / "feeds.npz", folder / "results.npz"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(np.load(folder / "results.npz")), json.loads(done.stdout.splitlines()[-1])
