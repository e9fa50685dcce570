"""Recurrent layers, and their state as the signature holds it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from policyport.sources.rebuilding.tensors import SavedTensors

State = Mapping[str, torch.Tensor]


class Recurrent(nn.Module):
    """An LSTM or a GRU takes one step. Without tensors, `rnn` is None, and the trunk skips it."""

    def __init__(self, tensors: SavedTensors, prefix: str = "") -> None:
        super().__init__()
        self.rnn = _rnn(tensors) if tensors else None
        self.start = initial_memory_of(self.rnn, prefix) if self.rnn else {}
        self.kind = self.rnn.mode.lower() if self.rnn else "none"

    def forward(self, x: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        assert self.rnn is not None
        y, after = self.rnn(x.unsqueeze(0), to_rnn(state, self.start))
        return y.squeeze(0), from_rnn(after, self.start)


def _rnn(tensors: SavedTensors) -> nn.RNNBase:
    gates, inputs = tensors["weight_ih_l0"].take(2).shape
    size = tensors["weight_hh_l0"].take(2).shape[1]
    depth = sum(bool(re.fullmatch(r"weight_ih_l\d+", name)) for name in tensors)
    return tensors.fill((nn.GRU if gates == 3 * size else nn.LSTM)(inputs, size, depth))


def initial_memory_of(rnn: nn.RNNBase, prefix: str = "") -> dict[str, np.ndarray]:
    names = "hc" if isinstance(rnn, nn.LSTM) else "h"
    return {prefix + name: np.zeros((rnn.num_layers, rnn.hidden_size), np.float32) for name in names}


def to_rnn(state: State, names: Iterable[str]) -> Any:
    """Lay state out as PyTorch's recurrent layers take it, with the batch axis second."""
    parts = tuple(state[name].transpose(0, 1).contiguous() for name in names)
    return parts[0] if len(parts) == 1 else parts


def from_rnn(hidden: Any, names: Iterable[str]) -> dict[str, torch.Tensor]:
    parts = [hidden] if torch.is_tensor(hidden) else hidden
    return {name: part.transpose(0, 1) for name, part in zip(names, parts, strict=True)}
