"""Where a policy lies in a checkpoint, and the rule that none of its tensors is left over."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from policyport.contract.reference import InputStatistics
from policyport.sources.rebuilding.run import AS_LIVE_OBJECT, NotRebuildable
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.sources.torch_weights import Weights, refuse_unused, some


@dataclass(frozen=True)
class SavedPolicy:
    tensors: SavedTensors
    policy: SavedTensors  # the state dict that the framework loads into it
    normalizer: SavedTensors
    statistics: InputStatistics | None  # of that normaliser
    training_only: str  # a pattern for the start of each name that acting does not use

    def acting(self) -> Weights:
        """Return the tensors of the actor that no layer has taken yet."""
        return {
            name: tensor
            for name, tensor in self.tensors.by_name.items()
            if name not in self.tensors.used and not re.match(self.training_only, name)
        }

    def normalizes_like(self, other: SavedTensors) -> bool:
        """Return whether another normaliser, such as the critic's, has the same statistics, if any."""
        ours, theirs = self.normalizer.state_dict(), other.state_dict()
        return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)

    @property
    def holds_normalizer_outside(self) -> bool:
        """Return whether the normaliser lies beside the policy's own state dict."""
        return bool(self.normalizer) and not self.normalizer.name.startswith(f"{self.policy.name}.")

    def load_into(self, policy: nn.Module, normalizer: Any = None) -> None:
        """Fill a live policy, and any normaliser that stands beside it."""
        self.policy.load_into(policy)
        if SavedTensors.of(normalizer, ""):
            self.normalizer.load_into(normalizer)
        elif self.holds_normalizer_outside and not self.statistics:  # so no formula can stand in for it
            refuse_unused(self.normalizer.state_dict(), self.tensors.origin)

    def refuse_leftovers(self, expected: Collection[str] = ()) -> None:
        """Refuse the actor's tensors that no layer took, except those at or beneath the `expected` names."""
        starts = tuple(f"{name}." for name in expected)
        if leftovers := [name for name in self.acting() if not f"{name}.".startswith(starts)]:
            raise NotRebuildable(
                f"{self.tensors.origin} holds tensors that no layer was found for: {some(leftovers)}. "
                "Without them the export could be half of the policy. If the config is another run's, pass "
                f"this one's with --config. {AS_LIVE_OBJECT}"
            )
