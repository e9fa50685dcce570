"""The names and structs of a bundle's C, as a library of it needs them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.runtime.c.library import Struct
from policyport.targets.base import TargetOptions
from policyport.targets.c.structs import Member, members_of
from policyport.targets.c.text import check_prefix


@dataclass(frozen=True)
class Library:
    prefix: str
    inputs: list[Member]
    state: list[Member]
    outputs: list[Member]

    @classmethod
    def of(cls, manifest: Manifest) -> Library:
        prefix, signature = check_prefix(TargetOptions.of(manifest).prefix), manifest.signature
        sides = (signature.step_inputs, signature.having(Role.STATE), signature.step_outputs)
        return cls(prefix, *(members_of(side, prefix) for side in sides))

    @property
    def stem(self) -> str:
        """Name the files. Arduino finds a library by its header, which must not hide one like math.h."""
        return self.prefix if self.prefix == TargetOptions.prefix else f"{self.prefix}_policy"


def size_of(struct: Iterable[Member]) -> int:
    return Struct((member.name, member.dtype.name, member.shape) for member in struct).dtype.itemsize
