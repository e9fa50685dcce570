"""Laying out the scores of a discrete action with the choices along the last axis."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_NO_SUCH_CHOICE = -1e8


def padded_scores(logits: Sequence[torch.Tensor]) -> torch.Tensor:
    """For an action of several parts, which need not have equally many choices."""
    most = max(part.shape[-1] for part in logits)
    padded = [
        torch.nn.functional.pad(part, (0, most - part.shape[-1]), value=_NO_SUCH_CHOICE) for part in logits
    ]
    return torch.stack(padded, dim=1)


def binary_scores(probability: torch.Tensor) -> torch.Tensor:
    return torch.stack([1 - probability, probability], dim=-1)
