"""Letting numpy's functions run on torch tensors, where they can be traced.

A Collector passes numpy arrays, so users' networks often join, scale or transpose them before they convert.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import _numpy as torch_numpy
from torch.utils import _pytree as pytree

_FROM_NUMPY, _TRANSPOSE = torch.from_numpy, torch.Tensor.transpose


@contextmanager
def tensors_as_arrays() -> Iterator[None]:
    methods = {
        "__array_function__": lambda _, function, types, args, kwargs: _call(function, *args, **kwargs),
        "__array_ufunc__": _ufunc,
        "astype": lambda x, dtype, **_: x.to(_torch_type(dtype)),
        "copy": lambda x: x.clone(),
        "transpose": _transpose,
    }
    with ExitStack() as patches:
        for name, method in methods.items():
            patches.enter_context(mock.patch.object(torch.Tensor, name, method, create=True))
        for name in ("array", "asarray", "ascontiguousarray"):  # these ask no argument before they convert
            patches.enter_context(mock.patch.object(np, name, _keeping_tensors(getattr(np, name))))
        patches.enter_context(mock.patch.object(torch, "from_numpy", _keeping_tensors(_FROM_NUMPY)))
        yield


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    twin = getattr(torch_numpy.linalg if function.__name__ == "norm" else torch_numpy, function.__name__)
    return pytree.tree_map_only(torch_numpy.ndarray, lambda x: x.tensor, twin(*args, **kwargs))


def _ufunc(_: torch.Tensor, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return _call(ufunc, *args, **kwargs) if method == "__call__" else NotImplemented


def _transpose(x: torch.Tensor, *axes: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch's takes the two axes to swap, and numpy's the new order of all."""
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
