"""A private copy of a plain module with --weights in it."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding, note, warning
from policyport.frontends.pytorch.copies import (
    check_finite,
    has_half_precision,
    private_copy,
    require_within_limit,
)
from policyport.sources import torch_weights
from policyport.sources.base import Options
from policyport.sources.module import IN_ORDER, ONLY_TRAINING
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.robot_checkpoints import saved_policy
from policyport.sources.torch_weights import Weights, some, without_wrappers

_STATISTICS = re.compile(
    r"(^ob|obs|state|input|feature)\w*(rms|norm|mean|std|var|scaler|stats|filter)|normali[sz]|running_?(mean|stat)"
    r"|^(rms|mean|norm_?stats|scaler_?stats)$",
    re.IGNORECASE,
)
# These are as common among a run's options, so they count only as the names of arrays.
_MOMENTS = re.compile(r"(^|[._])(rms|mean|mu|var|norm|scaler|stats)($|[._])", re.IGNORECASE)
_FOR_TRAINING = re.compile(
    r"critic|value|target|teacher|optim|reward|discriminator|entropy|temperature|(^|[._])("
    r"(v|vf|q|qf)\d?|val|ret|returns?|adv|advantages?|aux|loss(es)?|(log_?)?alpha|log_?(std|sigma)"
    r")($|[._])|^(actor_|action_)?(std|sigma)$",
    re.IGNORECASE,
)
_SPREAD = re.compile(r"std|sigma")  # which the deterministic action does not need
LayerShape = tuple[tuple[str, tuple[int, ...]], ...]  # the name and shape of each of its tensors


class _Method(torch.nn.Module):
    """This module acts through another method than `forward`, which that method may still call."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.forward = module, getattr(module, name)


@dataclass(frozen=True)
class LoadedModule:
    module: torch.nn.Module
    name: str
    findings: list[Finding]
    unread_statistics: list[str]  # the parts of --weights that look like a normaliser


def load_module(thing: Any, options: Options) -> LoadedModule:
    """Copy `thing`, a module or a method of one, and load any --weights into the copy."""
    given = thing.__self__ if inspect.ismethod(thing) else thing
    require_within_limit(given)
    module: Any = private_copy(given)
    name, findings, statistics = type(module).__name__, list[Finding](), []
    if options.weights:
        lacking, beside = _load_weights(module, options.weights, options, findings)
        if lacking:
            findings.append(_ask_about_leftovers(lacking, options.weights, options.facts))
        statistics = list(dict.fromkeys([*filter(_STATISTICS.search, lacking), *beside]))
    check_finite(module)
    if has_half_precision(module):
        module.float()
        text = (
            "The module is in half precision. The export computes in float32, and was checked against the "
            "module widened to that: the two differ from the module as given by its own rounding."
        )
        findings.append(warning("widened-to-float32", text))
    if inspect.ismethod(thing):
        module, name = _Method(module, thing.__name__), f"{name}.{thing.__name__}"
    return LoadedModule(module, name, findings, statistics)


def _load_weights(
    module: torch.nn.Module, path: Path, options: Options, findings: list[Finding]
) -> tuple[list[str], list[str]]:
    """Fill `module`. Return the parts of the state dict that it lacks, and the file's other statistics."""
    saved = None
    with suppress(InputError):  # weights that fit by name need no config, and damage is reported below
        saved = saved_policy(path, Options(trust=options.trust, is_normalizer=True))
    if saved is None:
        return _load_by_name(module, torch_weights.load_file(path, options.trust), path)
    own = saved.normalizer.name.rpartition(".")[2] if saved.normalizer else ""
    names = {without_wrappers(name) for name in module.state_dict()}
    beside = ["its normaliser"] if saved.statistics and not any(own in name for name in names) else []
    # The actor's own state dict comes first, since a critic's or a teacher's has the same names.
    found = [x.state_dict() for x in (saved.policy, *map(saved.tensors.__getitem__, saved.tensors))]
    fitting = [weights for weights in found if names <= weights.keys()]
    if not fitting and _load_by_order(module, saved):
        where = f"It names its layers otherwise than {path.name}, and several have one shape."
        if not (_is_order_plain(module) or options.facts.settle(IN_ORDER, where, "true", ["true"])):
            fix = f"Define them in the order in which they act, or export {path.name} itself."
            raise InputError(f"{where} {fix}")
        why = f"The module names its layers otherwise than {path.name}"
        findings.append(note("weights-matched-by-order", f"{why}, so they were matched by shape and order."))
        return [], beside
    lacking, _ = _load_by_name(module, (fitting or found)[0], path)
    suffixes = tuple(f".{name}" for name in names)
    if unused := [name for name in _actor(saved) if not name.endswith(suffixes)]:
        raise InputError(
            f"The module has no place for {some(unused)}, which the policy in {path.name} acts with. Add "
            f"those layers, or export {path.name} itself."
        )
    return [part for part in lacking if not _STATISTICS.search(part)], beside


def _load_by_name(module: torch.nn.Module, loaded: Any, path: Path) -> tuple[list[str], list[str]]:
    found = torch_weights.state_dicts(loaded)
    unused = torch_weights.assign(module.state_dict(), found, str(path))
    # The module may lack a whole part, such as a critic, but not a layer within a part.
    parts = {without_wrappers(name).partition(".")[0] for name in module.state_dict()}
    inside = [name for name in unused if (part := name.partition(".")[0]) in parts or part.isdigit()]
    torch_weights.refuse_unused(inside, str(path))
    is_nested = isinstance(loaded, Mapping) and any(isinstance(part, Mapping) for part in loaded.values())
    beside = _statistics_in(loaded, parts) if is_nested else []
    return sorted({name.partition(".")[0] for name in unused}), beside


def _ask_about_leftovers(parts: list[str], path: Path, facts: Facts) -> Finding:
    """Ask whether the trained module acted with `parts`, unless their names show that it did not."""
    text = f"The module has no place for these parts of {path.name}: {', '.join(parts)}."
    is_unclear = not all(_FOR_TRAINING.search(part) or _STATISTICS.search(part) for part in parts)
    if is_unclear and not facts.settle(ONLY_TRAINING, f"{text} See the forward pass of training.", "true"):
        raise InputError(f"{text} {torch_weights.AS_TRAINED}")
    return note("weights-left-over", text)


def _statistics_in(checkpoint: Mapping[Any, Any], own_parts: Collection[str]) -> list[str]:
    """Name what looks like a normaliser's statistics, outside the module's `own_parts`."""
    named = [str(key) for key, x in checkpoint.items() if x is not None and _STATISTICS.search(str(key))]
    arrays = [
        ".".join(map(str, path))
        for path, x in _leaves(checkpoint)
        if getattr(x, "ndim", 0) and "." not in str(path[-1]) and path[-1] not in own_parts  # so of no layer
    ]
    arrays = [name for name in arrays if _STATISTICS.search(name) or _MOMENTS.search(name)]
    return list(filterfalse(_FOR_TRAINING.search, named)) or list(filterfalse(_FOR_TRAINING.search, arrays))


def _leaves(part: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(part, Mapping) and len(path) < 4:  # a pickle may hold itself
        for key, inner in part.items():
            yield from _leaves(inner, (*path, key))
    else:
        yield path, part


def _load_by_order(module: torch.nn.Module, saved: SavedPolicy) -> bool:
    """Fill a module that has just the actor's layers, under any names, and return whether it has."""
    ours, theirs = _layers(module.state_dict()), _layers(_actor(saved))
    if {kind: len(layers) for kind, layers in ours.items()} != {kind: len(x) for kind, x in theirs.items()}:
        return False
    with torch.no_grad():
        for kind, layers in ours.items():
            for place, tensors in zip(layers, theirs[kind], strict=True):
                for name, tensor in tensors.items():
                    place[name].copy_(tensor)
    return True


def _is_order_plain(module: torch.nn.Module) -> bool:
    """Return whether layers of one shape stand in one Sequential, and so act in the order defined."""
    holders: dict[LayerShape, set[str]] = {}
    for name, layer in module.named_modules():
        for kind in _layers({f"layer.{own}": x for own, x in layer.state_dict().items() if "." not in own}):
            parent = name.rpartition(".")[0]
            is_listed = isinstance(module.get_submodule(parent), torch.nn.Sequential)
            holders.setdefault(kind, set()).add(parent if is_listed else name)
    return all(len(found) == 1 for found in holders.values())


def _actor(saved: SavedPolicy) -> Weights:
    return {name: tensor for name, tensor in saved.acting().items() if not _SPREAD.search(name)}


def _layers(weights: Weights) -> dict[LayerShape, list[Weights]]:
    """Group tensors into layers, and list the layers of each kind in the order in which they stand."""
    by_layer: dict[str, Weights] = {}
    for name, tensor in weights.items():
        layer, _, own = name.rpartition(".")
        by_layer.setdefault(layer, {})[own] = tensor
    by_kind: dict[LayerShape, list[Weights]] = {}
    for tensors in by_layer.values():
        kind = tuple(sorted((name, tuple(tensor.shape)) for name, tensor in tensors.items()))
        by_kind.setdefault(kind, []).append(tensors)
    return by_kind
