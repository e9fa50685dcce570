"""One served policy: a pure function of named arrays, whatever the protocol."""

import math
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from policyport.bundle.reading import open_bundle
from policyport.contract.errors import InputError, as_input_error, first_line
from policyport.contract.manifest import MANIFEST_FILE
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.targets import ONNX
from policyport.contract.trace import Arrays
from policyport.contract.values import as_rows, require_finite
from policyport.files.reading import sha256
from policyport.runtime.hardware import ONE_CORE, Hardware, share_of
from policyport.runtime.noise import draw_noise
from policyport.runtime.policy import infinity_limits, require_policy
from policyport.runtime.runners import RefusedStep, open_policy

MAX_ROWS = 4096
VERSION = "1"  # also after a reload, so that clients which name the version keep working


class Model:
    """A loaded policy that keeps nothing between calls, and is safe to call from several threads."""

    def __init__(self, name: str, folder: Path, target: str, hardware: Hardware = ONE_CORE) -> None:
        with open_bundle(folder) as bundle:
            require_policy(bundle.manifest)
            self._may_give_no_action = bundle.manifest.may_give_no_action
            bundle.require_target(target)
            self._runner = open_policy(target, bundle.folder, bundle.manifest, hardware)
            self._infinity = infinity_limits(bundle).get(target)
            self.sha256 = sha256(bundle.folder / MANIFEST_FILE)
        # Adding a target changes the manifest, but neither the policy nor this file.
        self.policy_id = bundle.manifest.files.get(ONNX.path, self.sha256)
        self.name, self.target, self.provider_share = name, target, share_of(self._runner)
        self.signature = signature = bundle.manifest.signature
        self.inputs = {spec.name: spec for spec in signature.inputs}
        self.values_per_row = sum(math.prod(spec.shape) for spec in signature.inputs)
        shapes = [spec.shape or (1,) for spec in signature.inputs]  # a scalar may come as [batch, 1]
        self.lists_per_row = sum(math.prod(shape[:axis]) for shape in shapes for axis in range(len(shape)))
        self._spaces = bundle.manifest.spaces_by_name()
        self._state = [spec.name for spec in signature.having(Role.STATE)]
        self._rng = np.random.default_rng()
        self.step_seconds = self._warm_up()

    def input_named(self, name: object) -> TensorSpec:
        if not isinstance(name, str) or name not in self.inputs:
            raise InputError(f"{self.name} has no input {brief(name)}. Its inputs: {', '.join(self.inputs)}.")
        return self.inputs[name]

    def needed(self, given: Collection[str] = ()) -> list[TensorSpec]:
        """Return the inputs that a request must hold. One without any state starts an episode."""
        continues = any(name in given for name in self._state)
        optional = (Role.NOISE,) if continues else (Role.NOISE, Role.STATE, Role.REWARD)
        return [spec for spec in self.signature.inputs if spec.role not in optional]

    def act(self, given: Mapping[str, np.ndarray]) -> Arrays:
        """Take one step, and return every output in the signature's order."""
        inputs = {
            name: as_rows(self.inputs[name], array, self._spaces.get(name)) for name, array in given.items()
        }
        absent = [spec for spec in self.signature.inputs if spec.name not in inputs]
        if absent:
            self._check_complete(inputs)
        rows = _common_rows(inputs)
        for spec in absent:
            inputs |= draw_noise([spec], rows, self._rng) if spec.noise else {spec.name: spec.zeros(rows)}
        if self._infinity:
            self._infinity.check(inputs)
        try:
            outputs = self._runner(inputs)
        except Exception as error:  # it ran when it was loaded, so these values are the cause
            raise InputError(
                f"The policy cannot act on these values of {', '.join(given)} ({first_line(error)})."
            ) from error
        # Of any output, since JSON has no number for NaN or infinity.
        require_finite(self.signature.outputs, outputs, self._may_give_no_action)
        return {spec.name: np.ascontiguousarray(outputs[spec.name]) for spec in self.signature.outputs}

    def _check_complete(self, given: Collection[str]) -> None:
        if missing := [spec.name for spec in self.needed(given) if spec.name not in given]:
            message = f"The request lacks the input {', '.join(missing)}."
            if missing[-1] in self._state:
                message += " Pass all of the state, or none to start an episode."
            raise InputError(message)

    def _warm_up(self) -> float:
        """Take a few steps, so that a file that cannot run is never served. Gives the time of one."""
        inputs = {spec.name: spec.zeros(1) for spec in self.signature.inputs}
        for spec in self.signature.having(Role.OBSERVATION):
            inputs[spec.name][0] = np.clip(0, self._spaces[spec.name].low, self._spaces[spec.name].high)
        for spec in self.signature.inputs:
            if spec.mask_groups:
                inputs[spec.name][...] = True
        times = []
        with as_input_error(f"The {self.target} engine cannot run {self.name}", "Export it again."):
            for _ in range(3):
                start = time.perf_counter()
                with suppress(RefusedStep):  # the policy need not have a finite action for zeros
                    self._runner(inputs)
                times.append(time.perf_counter() - start)
        return min(times)


def check_rows(name: str, rows: int) -> None:
    if not 1 <= rows <= MAX_ROWS:
        raise InputError(f"{name} has {rows:,} rows, and the limit is 1 to {MAX_ROWS:,} in one request.")


def _common_rows(inputs: Arrays) -> int:
    first = next(iter(inputs))
    rows = len(inputs[first])
    check_rows(first, rows)
    for name, array in inputs.items():
        if len(array) != rows:
            raise InputError(
                f"{name} has {len(array)} rows, but {first} has {rows}. Give each the same number."
            )
    return rows


def brief(value: object) -> str:
    """Shorten something that a client sent, to quote it back."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
