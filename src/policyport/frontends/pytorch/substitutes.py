"""Plain formulas for the parts of PyTorch that its exporter cannot take. The reference uses none of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributions import Dirichlet, Distribution
from torch.nn.modules import transformer

from policyport.frontends.patches import Patch, patched


def _dirichlet_mode(distribution: Dirichlet) -> torch.Tensor:
    """Also serves Beta. Where every concentration is below 1, PyTorch takes the first corner."""
    excess = (distribution.concentration - 1).clamp(min=0)
    has_no_peak = (distribution.concentration < 1).all(dim=-1, keepdim=True)
    return torch.where(has_no_peak, torch.eye(excess.shape[-1])[0], excess / excess.sum(dim=-1, keepdim=True))


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """The flag is only a hint for speed: the mask applies either way."""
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


def _attention(*arguments: Any, attn_mask: torch.Tensor | None = None, **keywords: Any) -> torch.Tensor:
    """Fused attention gives zeros for a step that sees only padding. Its export would not."""
    result = _FUSED_ATTENTION(*arguments, attn_mask=attn_mask, **keywords)
    if attn_mask is None or attn_mask.is_floating_point():
        return result
    return result * attn_mask.float().amax(dim=-1, keepdim=True)


_FUSED_ATTENTION = torch.nn.functional.scaled_dot_product_attention
PADDED_ATTENTION = Patch(torch.nn.functional, "scaled_dot_product_attention", _attention)
UNVALIDATED_DISTRIBUTIONS = Patch(Distribution, "_validate_args", False)
# Each of these replaces code that branches on a tensor's values.
_PATCHES = (
    UNVALIDATED_DISTRIBUTIONS,
    Patch(Dirichlet, "mode", property(_dirichlet_mode)),
    Patch(transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
)


@contextmanager
def traceable_pytorch(*patches: Patch) -> Iterator[None]:
    """Put the substitutes in place, with any further `patches`, and turn gradients off."""
    with patched(*_PATCHES, *patches), _Formulas(), torch.no_grad():
        yield
