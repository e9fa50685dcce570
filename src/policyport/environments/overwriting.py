"""Noticing that an environment changes an array in place which a wrapper, now built in, would have kept."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from policyport.contract.errors import InputError


@dataclass
class KeptArrays:
    """`keepers` names the wrapper that keeps the "observation", and the one that keeps the "action"."""

    keepers: Mapping[str, str] = field(default_factory=dict)
    _latest: dict[str, tuple[Any, bytes]] = field(default_factory=dict)

    def note(self, side: str, value: Any) -> None:
        if side in self.keepers:
            self._latest[side] = value, pickle.dumps(value)

    def require_unchanged(self) -> None:
        for side, (value, before) in self._latest.items():
            if pickle.dumps(value) != before:
                raise InputError(
                    f"The environment changes an {side} in place that {self.keepers[side]} still uses, which "
                    "a graph cannot do. Let that wrapper keep a copy. That changes what the policy meets, so "
                    "check its return. To apply the wrappers yourself, pass --wrappers leave."
                )
