"""--weights for a module that its user typed again, from a robot framework's checkpoint."""

import re

import torch

from policyport.sources.rebuilding.saved import Saved
from policyport.sources.torch_weights import Weights, some, without_wrappers

_SPREAD = re.compile(r"std|sigma")  # which the deterministic action does not need
Layer = tuple[tuple[str, tuple[int, ...]], ...]  # the name and shape of each of its tensors


def load_by_order(module: torch.nn.Module, saved: Saved) -> bool:
    """Fill a module that has just the actor's layers, under any names. Returns whether it has."""
    ours, theirs = _layers(module.state_dict()), _layers(_actor(saved))
    if {kind: len(layers) for kind, layers in ours.items()} != {kind: len(x) for kind, x in theirs.items()}:
        return False
    with torch.no_grad():
        for kind, layers in ours.items():
            for place, tensors in zip(layers, theirs[kind], strict=True):
                for name, tensor in tensors.items():
                    place[name].copy_(tensor)
    return True


def is_order_plain(module: torch.nn.Module) -> bool:
    """Whether layers of one shape stand in one Sequential, and so act in the order of their definition."""
    holders: dict[Layer, set[str]] = {}
    for name, layer in module.named_modules():
        for kind in _layers({f"layer.{own}": x for own, x in layer.state_dict().items() if "." not in own}):
            parent = name.rpartition(".")[0]
            is_listed = isinstance(module.get_submodule(parent), torch.nn.Sequential)
            holders.setdefault(kind, set()).add(parent if is_listed else name)
    return all(len(found) == 1 for found in holders.values())


def unused_parts(module: torch.nn.Module, saved: Saved) -> str:
    """Name the actor's tensors that a module which was filled by name has no place for."""
    names = tuple(f".{without_wrappers(name)}" for name in module.state_dict())
    unused = [name for name in _actor(saved) if not name.endswith(names)]
    return some(unused) if unused else ""


def _actor(saved: Saved) -> Weights:
    return {name: tensor for name, tensor in saved.acting().items() if not _SPREAD.search(name)}


def _layers(weights: Weights) -> dict[Layer, list[Weights]]:
    """Group tensors into layers, and list the layers of each kind in the order in which they stand."""
    by_layer: dict[str, Weights] = {}
    for name, tensor in weights.items():
        layer, _, own = name.rpartition(".")
        by_layer.setdefault(layer, {})[own] = tensor
    by_kind: dict[Layer, list[Weights]] = {}
    for tensors in by_layer.values():
        kind = tuple(sorted((name, tuple(tensor.shape)) for name, tensor in tensors.items()))
        by_kind.setdefault(kind, []).append(tensors)
    return by_kind
