"""How the generated Java declares, passes and returns tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import DISTRIBUTIONS, Role, TensorSpec
from policyport.contract.spaces import Box, Leaf, box
from policyport.contract.training import Port, Training, noise_of, observed
from policyport.packaging.android import java
from policyport.targets.c.checks import allows_infinity, refused_infinities

_PRIMITIVES = {"float32": "float", "int32": "int", "uint8": "byte", "bool": "boolean"}
_MOST_BOUNDS = 1000  # a method's code, array literals included, may take 64 KB
_MOST_RUNS = _MOST_BOUNDS // 3


@dataclass(frozen=True)
class Field:
    """One tensor of a Java Struct. A scalar is a primitive, and anything else a flat array."""

    spec: TensorSpec
    index: int
    variable: str
    space: Leaf | None
    clamped: Box | None = None  # for an input that takes infinity: where the policy makes that finite

    @property
    def primitive(self) -> str:
        return _PRIMITIVES[self.spec.dtype]

    @property
    def java_type(self) -> str:
        return f"{self.primitive}[]" if self.spec.shape else self.primitive

    @property
    def declaration(self) -> str:
        return f"{self.java_type} {self.variable}"

    @property
    def description(self) -> str:
        spec = self.spec
        notes = {
            f"shape {list(spec.shape)}": spec.shape,
            "row-major": len(spec.shape) > 1,
            "unsigned": spec.dtype == "uint8",
            "true = allowed": spec.mask_groups,
            DISTRIBUTIONS.get(spec.noise, ""): spec.noise,
        }
        return java.comment(", ".join([f'"{spec.name}"', *(note for note in notes if notes[note])]))

    @property
    def constructor(self) -> str:
        spec, space, size = self.spec, self.space, math.prod(self.spec.shape)
        text = f"new Tensor({java.string(spec.name)}, Tensor.Type.{spec.dtype.upper()}, {size})"
        if spec.mask_groups:
            text += f".mask({java.ints(spec.mask_groups)})"
        if space is not None and not isinstance(space, Box):
            low, high = np.ravel(space.low), np.ravel(space.high)
            if len(low) > _MOST_BOUNDS or not (np.ptp(low) or np.ptp(high)):
                low, high = low.min(keepdims=True), high.max(keepdims=True)
            text += f".within({java.ints(low)}, {java.ints(high)})"
        if self.clamped is not None and space is not None:
            runs = [refused_infinities(x, size) for x in (space, self.clamped)]
            if max(map(len, runs)) <= _MOST_RUNS:
                text += f".infinite({', '.join(java.ints(np.ravel(x)) for x in runs)})"
        return text

    def put(self, struct: str) -> str:
        return f"{struct}.tensor({self.index}).put({self.variable});"

    def get(self, struct: str) -> str:
        return f"{struct}.tensor({self.index}).{self.primitive}s()" + ("" if self.spec.shape else "[0]")


def fields(specs: Sequence[TensorSpec], spaces: Mapping[str, Leaf] | None = None) -> list[Field]:
    """Lay out a Struct. A tensor that has an entry in `spaces` refuses values outside it."""
    variables = java.variables(spec.name for spec in specs)
    return [Field(x, index, variables[index], (spaces or {}).get(x.name)) for index, x in enumerate(specs)]


def struct_dtype(specs: Iterable[TensorSpec]) -> np.dtype:
    """Return the layout of a Struct's bytes, which is that of the C target's struct."""
    members = [(spec.name, np.dtype(spec.dtype).newbyteorder("<"), spec.shape) for spec in specs]
    return np.dtype(members, align=True)


def policy_structs(manifest: Manifest, clamped: Mapping[str, Box] | None = None) -> dict[str, list[Field]]:
    """Lay out a policy's Structs. Only the infinities that `clamped` allows count as clamped."""
    signature = manifest.signature
    inputs = [
        replace(x, clamped=(clamped or {}).get(x.spec.name, box(x.spec.shape, low=0, high=0)))
        if x.space is not None and allows_infinity(x.space)
        else x
        for x in fields(signature.step_inputs, manifest.spaces_by_name())
    ]
    return {
        "inputs": inputs,
        "outputs": fields(signature.step_outputs),
        "state": fields(signature.having(Role.STATE)),
        "next_state": fields(signature.having(Role.NEXT_STATE)),
    }


def trainer_structs(manifest: Manifest, training: Training) -> dict[str, list[Field]]:
    # The weights come first in both programs' inputs, and in the step's the optimiser's state follows.
    spaces, observation = manifest.spaces_by_name(), manifest.signature.having(Role.OBSERVATION)
    following = {f"next_{spec.name}": spaces[spec.name] for spec in observation}
    known = {spec.name: spec for spec in (*observed(manifest.signature), *noise_of(training))}
    weights, *given = training.act.inputs
    *arrays, rate = _specs(training.step.inputs)
    return {
        "inputs": fields([*_specs([weights]), *(known[port.name] for port in given)], spaces),
        "outputs": fields([replace(spec, shape=spec.shape[1:]) for spec in _specs(training.act.outputs)]),
        "step_inputs": fields([*arrays, replace(rate, shape=())], following | spaces),
        "step_outputs": fields(_specs(training.step.outputs)),
    }


def _specs(ports: Iterable[Port]) -> list[TensorSpec]:
    return [TensorSpec(port.name, Role.EXTRA, port.dtype, port.shape) for port in ports]
