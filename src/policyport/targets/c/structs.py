"""The structs through which a caller passes tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyport.contract.signature import DISTRIBUTIONS, TensorSpec
from policyport.graph.primitives import BOOL, Shape
from policyport.targets.c import text


@dataclass(frozen=True)
class Member:
    tensor: str
    name: str
    dtype: np.dtype
    shape: Shape
    noise: str = ""  # its distribution, if it is noise
    meaning: str = ""

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def declaration(self) -> str:
        notes = [] if self.name == self.tensor else [f'"{self.tensor}"']
        if len(self.shape) > 1:
            notes.append(f"shape {list(self.shape)}, row-major")
        if self.dtype == BOOL:
            notes.append("boolean: zero is false")
        if self.noise:
            notes.append(DISTRIBUTIONS[self.noise])
        if self.meaning:
            notes.append(self.meaning)
        line = f"{text.C_TYPES[self.dtype]} {self.name}[{self.size}];"
        return f"{line} {text.comment('; '.join(notes))}" if notes else line


def members(tensors: Mapping[str, tuple[np.dtype, Shape]], prefix: str) -> list[Member]:
    names = text.member_names(tensors, prefix)
    return [Member(tensor, name, *tensors[tensor]) for tensor, name in zip(tensors, names, strict=True)]


def members_of(specs: Sequence[TensorSpec], prefix: str) -> list[Member]:
    """Give a member for one row of each of a policy's tensors."""
    struct = members({spec.name: (np.dtype(spec.dtype), spec.shape) for spec in specs}, prefix)
    return [replace(member, noise=spec.noise) for member, spec in zip(struct, specs, strict=True)]


def declarations(struct: Iterable[Member]) -> str:
    lines = [member.declaration for member in struct] or ["uint8_t unused[1]; /* C has no empty struct */"]
    return "\n".join(text.indent(lines))
