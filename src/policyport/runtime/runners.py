"""Which module runs which target. Each imports its engine only when it is asked for."""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.manifest import Manifest
from policyport.contract.targets import target_named
from policyport.contract.values import NO_ACTION, Status
from policyport.runtime.hardware import ONE_CORE, Hardware

# Named arrays in, named arrays out. Inputs are contiguous and have the signature's types.
Runner = Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]

_REFUSALS: dict[int, str] = {
    Status.NAN: "An input holds NaN. A policy cannot act on that: check where it came from.",
    Status.OUTSIDE_SPACE: "An input holds an index or an infinity outside its space. Check its source.",
    Status.NO_LEGAL_ACTION: "A mask allows no legal action. At least one must be true (true = allowed).",
    Status.NOT_FINITE: "The action or the next state would not be finite. Check the inputs' size and units.",
    Status.NO_ACTION: NO_ACTION,
}


class RefusedStep(InputError):
    """C or WebAssembly returned a status for a bad reading, and took no step."""


def require_taken(status: int | None) -> None:
    """Raise RefusedStep for any status but zero. A WebAssembly module that checks nothing returns None."""
    if status:
        raise RefusedStep(_REFUSALS.get(status, f"The policy refused the step, with status {status}."))


class Shortcut(NamedTuple):
    """A quicker way to take one step, which a policy's runner may offer through a method `shortcut()`."""

    act: Callable[[Any], Any]  # the action; or None, with nothing done, for any observation it is not sure of
    state: dict[str, np.ndarray]  # the one row that `act` updates in place


def open_policy(target: str, folder: Path, manifest: Manifest, hardware: Hardware = ONE_CORE) -> Runner:
    """Open a runner for any number of rows, which no longer needs the files in `folder`."""
    hardware.require_fits([target])
    with as_input_error(f"The {target} engine cannot load this policy", "Export it again."):
        return importlib.import_module(target_named(target).runner).open_policy(folder, manifest, hardware)


def open_program(target: str, folder: Path, name: str) -> Runner:
    """Open a runner for a static program that `targets.write_program` wrote."""
    with as_input_error(f"The {target} engine cannot load {name}", "Export it again."):
        return importlib.import_module(target_named(target).runner).open_program(folder, name)
