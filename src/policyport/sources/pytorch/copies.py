"""Private copies of a user's networks, so that the user's own are never touched."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from policyport.spec.errors import InputError, as_input_error

T = TypeVar("T")


class _CopyAnyTensor(torch.overrides.TorchFunctionMode):
    """Lets deepcopy pass the results of earlier forward passes that a module still holds."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().cpu().clone()
        return func(*args, **(kwargs or {}))


def private_copy(model: T) -> T:
    """A copy of a module on the CPU and in eval mode. Optimisers are left behind."""
    fix = "Remove what cannot be copied, such as a lock or an open file, before exporting."
    with as_input_error("The policy cannot be copied", fix), _CopyAnyTensor():
        duplicate: Any = copy.deepcopy(model, dict.fromkeys(_optimizer_ids(model)))
    duplicate = getattr(duplicate, "_orig_mod", duplicate)  # beneath torch.compile
    if isinstance(duplicate, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        duplicate = duplicate.module
    duplicate.to("cpu").eval()
    for module in duplicate.modules():
        module.training = False  # also where a class overrides train()
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                vars(module)[name] = value.detach().cpu()
            elif isinstance(value, torch.device) or (name in ("device", "_device") and value is not None):
                vars(module)[name] = torch.device("cpu")
    return duplicate


def _optimizer_ids(model: Any) -> list[int]:
    unwanted = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    return [id(x) for module in model.modules() for x in vars(module).values() if isinstance(x, unwanted)]


def traceable_copy(model: T) -> T:
    """Another copy, in float32, without the numpy scalars in layer settings that crash the exporter."""
    duplicate: Any = private_copy(model)
    for module in duplicate.float().requires_grad_(False).modules():
        vars(module).update({name: _plain(value) for name, value in vars(module).items()})
    return duplicate


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list) and any(isinstance(item, np.generic) for item in value):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def check_finite(model: torch.nn.Module) -> None:
    if broken := [name for name, weight in model.named_parameters() if not torch.isfinite(weight).all()]:
        raise InputError(
            f"The weights hold NaN or infinity, in: {', '.join(broken[:8])}. Training has probably diverged: "
            "export an earlier checkpoint."
        )
