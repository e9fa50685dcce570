"""Rewrite the functions that PyTorch's exporter lacks or gets wrong. The reference uses none of these."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

_LARGEST_MATRIX = 64  # each row of one is a dozen ops
_SHIFT = 6  # from here up, a few terms of Stirling's series are exact in float32


def _cholesky(matrix: torch.Tensor, upper: bool = False) -> torch.Tensor:
    """Factor a matrix column by column, as MultivariateNormal needs for its covariance."""
    size, columns = _small_size(matrix), []
    for at in range(size):
        column = matrix[..., at] / matrix[..., at, at, None].sqrt() * (torch.arange(size) >= at)
        matrix = matrix - column[..., :, None] * column[..., None, :]
        columns.append(column)
    return torch.stack(columns, dim=-2 if upper else -1)


def _solve(matrix: torch.Tensor, b: torch.Tensor, *, left: bool = True) -> torch.Tensor:
    """Solve by Gauss-Jordan elimination, with the largest entry left in each column as its pivot."""
    if not left:
        return _solve(matrix.mT, b.mT).mT
    if b.ndim == 1 or (
        b.ndim == matrix.ndim - 1 and b.shape[-1] == matrix.shape[-1] and _is_stack(b, matrix)
    ):
        return _solve(matrix, b.unsqueeze(-1)).squeeze(-1)
    size = _small_size(matrix)
    batch, places = torch.broadcast_shapes(matrix.shape[:-2], b.shape[:-2]), torch.arange(size)[:, None]
    table = torch.cat([matrix.expand(*batch, size, size), b.expand(*batch, *b.shape[-2:])], dim=-1)
    for at in range(size):
        is_best = places == at + table[..., at:, :1].abs().argmax(dim=-2, keepdim=True)
        pivot = torch.where(is_best, table, 0).sum(dim=-2, keepdim=True)
        table = torch.where(is_best, table[..., at : at + 1, :], table)
        pivot = pivot[..., 1:] / pivot[..., :1]
        table = torch.where(places == at, pivot, table[..., 1:] - table[..., :1] * pivot)
    return table


def _is_stack(vectors: torch.Tensor, matrix: torch.Tensor) -> bool:
    """Say whether there is a vector for each matrix. A free batch size equals only itself."""
    return all(str(a) == str(b) for a, b in zip(vectors.shape, matrix.shape[:-1], strict=True))


def _small_size(matrix: torch.Tensor) -> int:
    if (size := matrix.shape[-1]) > _LARGEST_MATRIX:
        raise ValueError(f"it solves a system of {size} equations, and the limit is {_LARGEST_MATRIX}")
    return size


def _inverse(matrix: torch.Tensor) -> torch.Tensor:
    return _solve(matrix, torch.eye(matrix.shape[-1], dtype=matrix.dtype).expand(matrix.shape))


def _cholesky_solve(b: torch.Tensor, factor: torch.Tensor, upper: bool = False) -> torch.Tensor:
    lower = factor.mT if upper else factor
    return _solve_triangular(lower.mT, _solve_triangular(lower, b, upper=False), upper=True)


def _distances(x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0, compute_mode: Any = None) -> torch.Tensor:
    return torch.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, dim=-1)


def _lstm(x: torch.Tensor, state: Any, *rest: Any) -> Any:
    if torch.is_tensor(state):  # the lengths of a packed sequence
        return torch.lstm(x, state, *rest)
    # ONNX's LSTM has no `proj_size`, and the exporter writes one regardless.
    projects = state[0].shape[-1] != state[1].shape[-1]
    y, *after = (torch._decomp.decompositions.lstm_impl if projects else torch.lstm)(x, state, *rest)
    # Older releases trace the state with an axis that it does not have.
    pairs = zip(after, state, strict=True)
    return y, *(new if new.ndim == old.ndim else new.reshape(old.shape) for new, old in pairs)


def _solve_triangular(
    matrix: torch.Tensor, b: torch.Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> torch.Tensor:
    """Solve by substitution, one row of the solution at a time."""
    if not left:
        return _solve_triangular(matrix.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    size, rows = matrix.shape[-1], {}
    for at in reversed(range(size)) if upper else range(size):
        rows[at] = b[..., at, :] if unitriangular else b[..., at, :] / matrix[..., at, at, None]
        b = b - matrix[..., :, at, None] * rows[at][..., None, :]
    return torch.stack([rows[at] for at in range(size)], dim=-2)


def mahalanobis(factor: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Compute the squared distance without folding the batch into another axis, as PyTorch's own does."""
    return _solve_triangular(factor, x.unsqueeze(-1), upper=False).square().sum((-2, -1))


def _atan2(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Compute the angle, whose sign the exporter gets wrong where y is zero."""
    y, x = torch.broadcast_tensors(y * 1.0, x * 1.0)
    larger = torch.maximum(x.abs(), y.abs())
    angle = torch.atan(torch.minimum(x.abs(), y.abs()) / torch.where(larger > 0, larger, 1))
    angle = torch.where(y.abs() > x.abs(), torch.pi / 2 - angle, angle)
    angle = torch.where(_is_negative(x), torch.pi - angle, angle)
    return torch.where(_is_negative(y), -angle, angle)


def _log_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(max=0) - torch.log1p(torch.exp(-x.abs()))


def _cross_entropy_of_logits(
    logits: torch.Tensor, target: torch.Tensor, weight: Any = None, *, reduction: str = "mean", **options: Any
) -> torch.Tensor:
    """Compute Bernoulli's log_prob and entropy without the logarithm of a rounded sigmoid."""
    if reduction != "none" or weight is not None or options.get("pos_weight") is not None:
        return functional.binary_cross_entropy_with_logits(
            logits, target, weight, reduction=reduction, **options
        )
    return -target * _log_sigmoid(logits) - (1 - target) * _log_sigmoid(-logits)


def _log_gamma(x: torch.Tensor) -> torch.Tensor:
    """Sum Stirling's series for x above zero, as the parameters of a distribution are."""
    z = x + _SHIFT
    series = (1 / 12 - (1 / 360 - 1 / (1260 * z * z)) / (z * z)) / z + math.log(2 * math.pi) / 2
    return (x - 0.5) * z.log() - z + series - sum(((x + step) / z).log() for step in range(_SHIFT))


def _digamma(x: torch.Tensor) -> torch.Tensor:
    z = x + _SHIFT
    series = z.log() - 0.5 / z - (1 / 12 - (1 / 120 - 1 / (252 * z * z)) / (z * z)) / (z * z)
    return series - sum(1 / (x + step) for step in range(_SHIFT))


def _sort(x: torch.Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    """Drop `stable`, which the exporter lacks. It writes any sort as ONNX's TopK, which is stable."""
    return torch.sort(x, dim, descending)


def _kth_value(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    picked = (part.narrow(dim, k - 1, 1) for part in torch.topk(x, k, dim, largest=False))
    return torch.return_types.kthvalue([part if keepdim else part.squeeze(dim) for part in picked])


def _median(x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.flatten(), 0)[0]
    return _kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def _rrelu(
    x: torch.Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> torch.Tensor:
    if training:
        return torch.rrelu(x, lower, upper, True)
    return functional.leaky_relu(x, (lower + upper) / 2, inplace)


def _is_negative(x: torch.Tensor) -> torch.Tensor:
    """Test the sign through 1 / x, which shows that of a zero too."""
    return x + 1 / x < 0


def _copy_sign(x: torch.Tensor, sign: Any) -> torch.Tensor:
    return torch.where(_is_negative(torch.as_tensor(sign) * 1.0), -x.abs(), x.abs())


def _interpolate(x: torch.Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> torch.Tensor:
    """Resize with antialiasing by one constant matrix for each axis, which PyTorch itself works out."""
    if not options.get("antialias") or not x.is_floating_point():
        return functional.interpolate(x, size, scale_factor, **options)

    def matrix(axis: int) -> torch.Tensor:
        length = int(x.shape[2 + axis])
        wanted = np.broadcast_to(scale_factor if size is None else size, 2)[axis].item()
        asked = {"scale_factor": (1.0, wanted)} if size is None else {"size": (length, wanted)}
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            values = functional.interpolate(torch.eye(length)[None, None], **asked, **options)[0, 0].numpy()
        return torch.from_numpy(values).to(x.dtype)

    return ((x @ matrix(1)).mT @ matrix(0)).mT


FORMULAS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("atan2", "arctan2"), _atan2),
    "binary_cross_entropy_with_logits": _cross_entropy_of_logits,
    "cdist": _distances,
    "copysign": _copy_sign,
    "digamma": _digamma,
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "interpolate": _interpolate,
    "kthvalue": _kth_value,
    "lgamma": _log_gamma,
    **dict.fromkeys(("linalg_cholesky", "cholesky"), _cholesky),
    **dict.fromkeys(("linalg_inv", "inverse"), _inverse),
    "cholesky_solve": _cholesky_solve,
    "linalg_solve": _solve,
    "linalg_solve_triangular": _solve_triangular,
    "log_sigmoid": _log_sigmoid,
    "log_sigmoid_forward": lambda x: (_log_sigmoid(x), x),
    "lstm": _lstm,
    "median": _median,
    "rrelu": _rrelu,
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs)[1],
}


def op_name(function: Any) -> str:
    """Return the name that a function, a tensor's method and each overload of their op have in common."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


class Replacing(torch.overrides.TorchFunctionMode):
    """In this mode, each PyTorch function that `replacements` names gives way to its entry there."""

    def __init__(self, replacements: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(op_name(func), func)(*args, **(kwargs or {}))
