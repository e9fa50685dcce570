"""Which infinite readings a target may be given, where its outputs do not show that it cannot take one.

An infinity that the policy does not clamp turns into NaN inside it. An argmax hides that, and so does the
ReLU of some engines: the action is then finite, and means nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.records import from_plain

SIGNS = {"+inf": np.inf, "-inf": -np.inf}

Span = tuple[int, int]


@dataclass(frozen=True)
class InfinityLimits:
    # By input and by sign: the spans (start, stop) of the flattened input that may all be infinite at once.
    spans: Mapping[str, Mapping[str, Sequence[Span]]]
    any_one: bool  # whether a row's only infinity may be anywhere, as when it just saturates a tanh

    def check(self, inputs: Mapping[str, np.ndarray]) -> None:
        """Raise InputError if a row of `inputs` holds an infinity that is not within these limits."""
        if not any(np.isinf(inputs[name]).any() for name in self.spans):
            return
        rows = {name: inputs[name].reshape(len(inputs[name]), -1) for name in self.spans}
        counts = np.sum([np.isinf(values).sum(axis=1) for values in rows.values()], axis=0)
        for name, values in rows.items():
            refused = np.isinf(values)
            for sign, spans in self.spans[name].items():
                for start, stop in spans:
                    refused[:, start:stop] &= values[:, start:stop] != SIGNS[sign]
            if self.any_one:
                refused[counts == 1] = False
            if refused.any():
                raise InputError(
                    f"{name} holds infinity in element {np.argwhere(refused)[0, 1]}, where this policy was "
                    "not shown to give an action for it. Clamp it, or check where it came from."
                )

    @classmethod
    def allowing_none(cls, inputs: Sequence[str]) -> InfinityLimits:
        return cls({name: {sign: [] for sign in SIGNS} for name in inputs}, any_one=False)


def read_limits(report: Mapping[str, Any]) -> dict[str, InfinityLimits]:
    """Read the limits in a stored report, by target."""
    return from_plain(report.get("infinity", {}), dict[str, InfinityLimits])
