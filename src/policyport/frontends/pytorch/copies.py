"""Make private copies of a user's networks, so that the user's own are never touched."""

import copy
import inspect
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

import numpy as np
import torch

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_MODEL_BYTES
from policyport.frontends.pytorch.quantised import guard_quantised_layers

T = TypeVar("T")
_LARGE_BYTES = 2**20


class _CopyAnyTensor(torch.overrides.TorchFunctionMode):
    """In this mode, deepcopy takes a lazy layer's buffers, and the results of earlier forward passes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and isinstance(args[0], torch.nn.UninitializedBuffer):
            return torch.nn.UninitializedBuffer(dtype=args[0].dtype)
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().cpu().clone()
        return func(*args, **(kwargs or {}))


def private_copy(model: T) -> T:
    """Copy a module to the CPU and put it in eval mode. Optimisers are left behind."""
    fix = "Remove what cannot be copied, such as a lock or an open file, before exporting."
    copies: dict[int, Any] = dict.fromkeys(_optimizer_ids(model))  # by the id of each original
    with as_input_error("The policy cannot be copied", fix), _CopyAnyTensor(), torch.no_grad():
        copies |= {id(weight): _on_write(weight) for weight in model.parameters() if _is_large(weight)}  # type: ignore[attr-defined]
        duplicate: Any = copy.deepcopy(model, copies)
    modules = [part for part in copies.values() if isinstance(part, torch.nn.Module)]
    # deepcopy keeps functions as they are, so `lambda x: self.layer(x)` would go on using the original.
    for module in modules:
        for holder in (vars(module), module._forward_pre_hooks, module._forward_hooks):
            holder.update({key: _rebound(f, copies) for key, f in holder.items() if inspect.isfunction(f)})
    duplicate = getattr(duplicate, "_orig_mod", duplicate)  # beneath torch.compile
    if isinstance(duplicate, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        duplicate = duplicate.module
    duplicate.to("cpu").eval()
    for module in (*duplicate.modules(), *modules):
        module.training = False  # also where a class overrides train(), or a layer sits in a plain list
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and not value.is_meta:  # which only marks a place
                vars(module)[name] = value.detach().cpu()
            elif isinstance(value, torch.device) or (name in ("device", "_device") and value is not None):
                vars(module)[name] = torch.device("cpu")
    return duplicate


def _is_large(weight: torch.Tensor) -> bool:
    """Say whether `weight` is worth sharing, and has its memory to itself."""
    is_plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.layout is torch.strided
    # Memory that numpy has seen is not resizable, and must stay where it is.
    is_own = is_plain and weight.untyped_storage().resizable()
    return is_own and _LARGE_BYTES <= weight.nbytes == weight.untyped_storage().nbytes()


def _on_write(weight: torch.Tensor) -> torch.Tensor:
    """Make a parameter that shares the memory of `weight` until either is written to."""
    try:
        data = weight.detach()._lazy_clone()
    except RuntimeError:  # its memory is shared between processes, or is a mapped file
        data = weight.detach().clone()
    return torch.nn.Parameter(data, weight.requires_grad)


def require_within_limit(model: Any) -> None:
    """Refuse weights that no file can hold, before they are read."""
    tensors = (x for x in (*model.parameters(), *model.buffers()) if not torch.nn.parameter.is_lazy(x))
    size = sum(x.numel() * (4 if x.is_floating_point() else x.element_size()) for x in tensors)
    if size > MAX_MODEL_BYTES:
        raise InputError(
            f"The weights take {size / 2**30:.2f} GiB in float32, and the limit is 2 GiB, the most that one "
            "ONNX file holds. Pass only the part that acts, or a smaller network."
        )


def _rebound(function: Any, copies: dict[int, Any]) -> Any:
    def cell_for(cell: CellType) -> CellType:
        with suppress(KeyError, ValueError):  # not part of the model, or empty
            return CellType(copies[id(cell.cell_contents)])
        return cell

    cells = tuple(map(cell_for, function.__closure__ or ()))
    rebound = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound


def _optimizer_ids(model: Any) -> list[int]:
    unwanted = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    return [id(x) for module in model.modules() for x in vars(module).values() if isinstance(x, unwanted)]


def traceable_copy(model: T) -> T:
    """Copy a module in float32, without the numpy scalars in layer settings that crash the exporter."""
    require_within_limit(model)
    duplicate: Any = private_copy(model)
    for module in duplicate.float().requires_grad_(False).modules():
        vars(module).update({name: _plain(value) for name, value in vars(module).items()})
    guard_quantised_layers(duplicate)
    return duplicate


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list) and any(isinstance(item, np.generic) for item in value):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def has_half_precision(model: torch.nn.Module) -> bool:
    return any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters())


def check_finite(model: torch.nn.Module) -> None:
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise InputError("The module has lazy layers that never ran, so it is untrained. Pass --weights.")
    if broken := [name for name, weight in model.named_parameters() if not torch.isfinite(weight).all()]:
        raise InputError(
            f"The weights hold NaN or infinity, in: {', '.join(broken[:8])}. Training has probably diverged: "
            "export an earlier checkpoint."
        )
