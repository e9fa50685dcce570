"""Where a policy lies in a checkpoint, and the rule that none of its tensors is left over."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from policyport.contract.errors import InputError
from policyport.contract.reference import InputStatistics
from policyport.sources.rebuilding.run import AS_LIVE_OBJECT
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.sources.torch_weights import Weights, some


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

    def load_into(self, policy: nn.Module, normalizer: Any = None) -> None:
        """Fill a live policy, and the normaliser that it does not hold itself."""
        self.policy.load_into(policy)
        is_outside = self.normalizer and not self.normalizer.name.startswith(f"{self.policy.name}.")
        if is_outside or SavedTensors.of(normalizer, ""):
            self.normalizer.load_into(normalizer if isinstance(normalizer, nn.Module) else nn.Identity())

    def refuse_leftovers(self) -> None:
        if leftovers := list(self.acting()):
            raise InputError(
                f"{self.tensors.origin} holds tensors that no layer was found for: {some(leftovers)}. "
                "Without them the export could be half of the policy. If the config is another run's, pass "
                f"this one's with --config. {AS_LIVE_OBJECT}"
            )
