"""How the generated Java declares, passes and returns tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from policyport.deploy.packaging.android import java
from policyport.spec.signature import TensorSpec
from policyport.spec.spaces import Box, Leaf

_PRIMITIVES = {"float32": "float", "int32": "int", "uint8": "byte", "bool": "boolean"}
_MOST_BOUNDS = 1000  # a method's code, array literals included, may take 64 KB


@dataclass(frozen=True)
class Field:
    """One tensor of a Java Struct. A scalar is a primitive, and anything else a flat array."""

    spec: TensorSpec
    index: int
    variable: str

    @property
    def primitive(self) -> str:
        return _PRIMITIVES[self.spec.dtype]

    @property
    def java_type(self) -> str:
        return self.primitive + "[]" * bool(self.spec.shape)

    @property
    def declaration(self) -> str:
        return f"{self.java_type} {self.variable}"

    @property
    def description(self) -> str:
        spec = self.spec
        notes = [f"shape {list(spec.shape)}"] * bool(spec.shape) + ["row-major"] * (len(spec.shape) > 1)
        notes += ["unsigned"] * (spec.dtype == "uint8") + ["true = allowed"] * bool(spec.mask_groups)
        notes += [f"{spec.noise} noise"] * bool(spec.noise)
        return java.comment(", ".join([f'"{spec.name}"', *notes]))

    def put(self, struct: str) -> str:
        return f"{struct}.tensor({self.index}).put({self.variable});"

    def get(self, struct: str) -> str:
        return f"{struct}.tensor({self.index}).{self.primitive}s()" + "[0]" * (not self.spec.shape)


def fields(specs: Sequence[TensorSpec]) -> list[Field]:
    variables = java.variables(spec.name for spec in specs)
    return [Field(spec, index, variables[index]) for index, spec in enumerate(specs)]


def new_struct(specs: Iterable[TensorSpec], spaces: Mapping[str, Leaf] | None = None) -> str:
    tensors = (_new_tensor(spec, (spaces or {}).get(spec.name)) for spec in specs)
    return "new Struct(" + ",".join(f"\n            {tensor}" for tensor in tensors) + ")"


def _new_tensor(spec: TensorSpec, space: Leaf | None) -> str:
    text = f"new Tensor({java.string(spec.name)}, Tensor.Type.{spec.dtype.upper()}, {math.prod(spec.shape)})"
    if spec.mask_groups:
        text += f".mask({java.ints(spec.mask_groups)})"
    if space is not None and not isinstance(space, Box):
        low, high = np.ravel(space.low), np.ravel(space.high)
        if len(low) > _MOST_BOUNDS or not (np.ptp(low) or np.ptp(high)):
            low, high = low.min(keepdims=True), high.max(keepdims=True)
        text += f".within({java.ints(low)}, {java.ints(high)})"
    return text


def struct_dtype(specs: Iterable[TensorSpec]) -> np.dtype:
    """The bytes of a Struct, which are those of the C target's struct."""
    members = [(spec.name, np.dtype(spec.dtype).newbyteorder("<"), spec.shape) for spec in specs]
    return np.dtype(members, align=True)


def lines(statements: Iterable[str], indent: str = " " * 8) -> str:
    """For a place in a template that is already indented."""
    return f"\n{indent}".join(statements)


def parameter_docs(parameters: Iterable[Field]) -> str:
    return lines((f"* @param {field.variable} {field.description}" for field in parameters), " " * 5)
