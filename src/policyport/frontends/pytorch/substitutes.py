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


def _solve_triangular(
    matrix: torch.Tensor, b: torch.Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> torch.Tensor:
    """By substitution, one row of the solution at a time."""
    if not left:
        return _solve_triangular(matrix.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    size, rows = matrix.shape[-1], {}
    for at in reversed(range(size)) if upper else range(size):
        rows[at] = b[..., at, :] if unitriangular else b[..., at, :] / matrix[..., at, at, None]
        b = b - matrix[..., :, at, None] * rows[at][..., None, :]
    return torch.stack([rows[at] for at in range(size)], dim=-2)


def _mahalanobis(factor: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """MultivariateNormal's own folds the batch into another axis."""
    return _solve_triangular(factor, x.unsqueeze(-1), upper=False).square().sum((-2, -1))


def _atan2(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The exporter's own has the wrong sign where y is zero. 1 / y shows the sign of a zero too."""
    y, x = torch.broadcast_tensors(y * 1.0, x * 1.0)
    larger = torch.maximum(x.abs(), y.abs())
    angle = torch.atan(torch.minimum(x.abs(), y.abs()) / torch.where(larger > 0, larger, 1))
    angle = torch.where(y.abs() > x.abs(), torch.pi / 2 - angle, angle)
    angle = torch.where(x + 1 / x < 0, torch.pi - angle, angle)
    return torch.where(y + 1 / y < 0, -angle, angle)


def _log_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(max=0) - torch.log1p(torch.exp(-x.abs()))


_FORMULAS: dict[Any, Callable[..., Any]] = {
    torch.linalg.cholesky: _cholesky,
    torch.linalg.solve_triangular: _solve_triangular,
    **dict.fromkeys(
        (torch.atan2, torch.arctan2, torch.Tensor.atan2, torch.Tensor.arctan2, torch.ops.aten.atan2.default),
        _atan2,
    ),
    **dict.fromkeys((torch.nn.functional.logsigmoid, torch.ops.aten.log_sigmoid.default), _log_sigmoid),
    torch.ops.aten.log_sigmoid_forward.default: lambda x: (_log_sigmoid(x), x),
    torch.cdist: _distances,
    torch.lstm: _lstm,
}


class _Formulas(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMULAS.get(func, func)(*args, **(kwargs or {}))


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *rest: Any,
    **keywords: Any,
) -> torch.Tensor:
    """Fused attention gives zeros for a step that sees only padding. Its export would not."""
    if attn_mask is None:
        return _FUSED_ATTENTION(query, key, value, None, *rest, **keywords)
    allowed = attn_mask > -torch.inf if attn_mask.is_floating_point() else attn_mask
    sees = allowed.float().amax(dim=-1, keepdim=True)
    mask = torch.where(sees > 0, attn_mask, 0) if attn_mask.is_floating_point() else attn_mask
    return _FUSED_ATTENTION(query, key, value, mask, *rest, **keywords) * sees


def _encode(
    encoder: Any, src: torch.Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> torch.Tensor:
    """In eval mode TransformerEncoder skips the padding at a sequence's end, and gives zeros for it."""
    result, padding = _ENCODE(encoder, src, mask, src_key_padding_mask, is_causal), src_key_padding_mask
    skips = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    if not skips or padding is None or mask is not None or src.ndim != 3:
        return result
    is_padding = (padding != 0).float()
    has_gaps = (is_padding[:, :-1] > is_padding[:, 1:]).float().sum(dim=1, keepdim=True) > 0
    zeros = torch.zeros_like(result)
    return torch.where(
        ((is_padding > 0) & ~has_gaps).unsqueeze(-1), encoder.norm(zeros) if encoder.norm else zeros, result
    )


_ENCODE = transformer.TransformerEncoder.forward
_FUSED_ATTENTION = torch.nn.functional.scaled_dot_product_attention
PADDED_ATTENTION = Patch(torch.nn.functional, "scaled_dot_product_attention", _attention)
UNVALIDATED_DISTRIBUTIONS = Patch(Distribution, "_validate_args", False)
_PATCHES = (
    PADDED_ATTENTION,
    Patch(transformer.TransformerEncoder, "forward", _encode),
    Patch(torch.distributions.multivariate_normal, "_batch_mahalanobis", _mahalanobis),
    # Each of these replaces code that branches on a tensor's values.
    UNVALIDATED_DISTRIBUTIONS,
    Patch(Dirichlet, "mode", property(_dirichlet_mode)),
    Patch(transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
)


@contextmanager
def traceable_pytorch(*patches: Patch) -> Iterator[None]:
    """Put the substitutes in place, with any further `patches`, and turn gradients off."""
    with patched(*_PATCHES, *patches), _Formulas(), torch.no_grad():
        yield
