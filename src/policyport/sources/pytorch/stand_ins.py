"""Plain formulas for the parts of PyTorch that its exporter cannot take. The reference uses none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributions import Dirichlet, Distribution
from torch.nn.modules import transformer


@contextmanager
def traceable_pytorch() -> Iterator[None]:
    with (
        # Each of these branches on a tensor's values.
        unvalidated_distributions(),
        mock.patch.object(Dirichlet, "mode", property(_dirichlet_mode)),
        mock.patch.object(transformer, "_detect_is_causal_mask", _is_said_to_be_causal, create=True),
        _Formulas(),
    ):
        yield


def unvalidated_distributions() -> AbstractContextManager[Any]:
    return mock.patch.object(Distribution, "_validate_args", False)


def _dirichlet_mode(distribution: Dirichlet) -> torch.Tensor:
    """Beta's too. Where every concentration is below 1, PyTorch takes the first corner."""
    excess = (distribution.concentration - 1).clamp(min=0)
    has_no_peak = (distribution.concentration < 1).all(dim=-1, keepdim=True)
    return torch.where(has_no_peak, torch.eye(excess.shape[-1])[0], excess / excess.sum(dim=-1, keepdim=True))


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """It is only a hint for speed: the mask applies either way."""
    return bool(is_causal)


def _cholesky(matrix: torch.Tensor, upper: bool = False) -> torch.Tensor:
    """MultivariateNormal factors its covariance as it is made."""
    size, columns = matrix.shape[-1], []
    for at in range(size):
        column = matrix[..., at] / matrix[..., at, at, None].sqrt() * (torch.arange(size) >= at)
        matrix = matrix - column[..., :, None] * column[..., None, :]
        columns.append(column)
    return torch.stack(columns, dim=-2 if upper else -1)


def _distances(x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0, compute_mode: Any = None) -> torch.Tensor:
    return torch.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, dim=-1)


def _lstm(x: torch.Tensor, state: Any, *rest: Any) -> Any:
    if torch.is_tensor(state):  # the lengths of a packed sequence
        return torch.lstm(x, state, *rest)
    # ONNX's LSTM has no `proj_size`, and the exporter writes one regardless.
    projects = state[0].shape[-1] != state[1].shape[-1]
    y, *after = (torch._decomp.decompositions.lstm_impl if projects else torch.lstm)(x, state, *rest)
    # Older releases trace the state with an axis that it does not have.
    return y, *(
        new if new.ndim == old.ndim else new.reshape(old.shape) for new, old in zip(after, state, strict=True)
    )


_FORMULAS: dict[Any, Callable[..., Any]] = {
    torch.linalg.cholesky: _cholesky,
    torch.cdist: _distances,
    torch.lstm: _lstm,
}


class _Formulas(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMULAS.get(func, func)(*args, **(kwargs or {}))
