"""Let numpy's functions run on torch tensors, where they can be traced.

Where a framework passes numpy arrays, users' networks often join, scale or transpose them first.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import _numpy as torch_numpy
from torch.utils import _pytree as pytree

from policyport.frontends.patches import Patch

_FROM_NUMPY, _TRANSPOSE = torch.from_numpy, torch.Tensor.transpose
_CONVERTERS = ("array", "asarray", "ascontiguousarray")  # which convert without asking their argument


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    counterpart = getattr(torch_numpy.linalg if name == "norm" else torch_numpy, name)
    return pytree.tree_map_only(torch_numpy.ndarray, lambda x: x.tensor, counterpart(*args, **kwargs))


def _ufunc(_: torch.Tensor, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return _call(ufunc, *args, **kwargs) if method == "__call__" else NotImplemented


def _transpose(x: torch.Tensor, *axes: Any, **kwargs: Any) -> torch.Tensor:
    """Transpose as PyTorch does, given two axes to swap, or as numpy does, given the new order of all."""
    return _TRANSPOSE(x, *axes, **kwargs) if len(axes) == 2 or kwargs else x.permute(*axes)


def _torch_type(dtype: Any) -> torch.dtype:
    return _FROM_NUMPY(np.empty(0, dtype)).dtype


def _keeping_tensors(convert: Callable[..., Any]) -> Callable[..., Any]:
    def converted(*args: Any, **kwargs: Any) -> Any:
        if not (args and torch.is_tensor(args[0])):
            return convert(*args, **kwargs)
        dtype = kwargs.get("dtype", next(iter(args[1:]), None))
        return args[0] if dtype is None else args[0].to(_torch_type(dtype))

    return converted


TENSORS_AS_ARRAYS = (
    Patch(torch.Tensor, "__array_function__", lambda _, f, types, args, kwargs: _call(f, *args, **kwargs)),
    Patch(torch.Tensor, "__array_ufunc__", _ufunc),
    Patch(torch.Tensor, "astype", lambda x, dtype, **_: x.to(_torch_type(dtype))),
    Patch(torch.Tensor, "copy", lambda x: x.clone()),
    Patch(torch.Tensor, "transpose", _transpose),
    Patch(torch, "from_numpy", _keeping_tensors(_FROM_NUMPY)),
    *(Patch(np, name, _keeping_tensors(getattr(np, name))) for name in _CONVERTERS),
)
