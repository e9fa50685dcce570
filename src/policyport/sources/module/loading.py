"""A private copy of a plain module with --weights in it."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note, warning
from policyport.frontends.pytorch.copies import check_finite, has_half_precision, private_copy
from policyport.sources import torch_weights
from policyport.sources.base import Options
from policyport.sources.module import IN_ORDER
from policyport.sources.module.leftovers import names_statistics, settle_left_over, statistics_in
from policyport.sources.module.robot_weights import is_order_plain, load_by_order, unused_parts
from policyport.sources.robot_checkpoints import saved_policy


class _Method(torch.nn.Module):
    """A module that acts through another method than `forward`, which that method may still call."""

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
    """`thing` is a module, or a method of one."""
    module: Any = private_copy(thing.__self__ if inspect.ismethod(thing) else thing)
    name, findings = type(module).__name__, list[Finding]()
    lacking, beside = (
        _load_weights(module, options.weights, options, findings) if options.weights else ([], [])
    )
    if lacking and options.weights:
        findings.append(settle_left_over(lacking, options.weights, options.facts))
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
    statistics = list(dict.fromkeys([*filter(names_statistics, lacking), *beside]))
    return LoadedModule(module, name, findings, statistics)


def _load_weights(
    module: torch.nn.Module, path: Path, options: Options, findings: list[Finding]
) -> tuple[list[str], list[str]]:
    """Returns the parts of the state dict that the module lacks, and the file's other statistics."""
    saved = None
    with suppress(InputError):  # weights that fit by name need no config, and damage is reported below
        saved = saved_policy(path, Options(trust=options.trust, is_normalizer=True))
    if saved is None:
        return _load_by_name(module, torch_weights.load_file(path, options.trust), path)
    own = saved.normalizer.name.rpartition(".")[2] if saved.normalizer else ""
    names = {torch_weights.without_wrappers(name) for name in module.state_dict()}
    beside = ["its normaliser"] if saved.statistics and not any(own in name for name in names) else []
    # The actor's own state dict comes first, since a critic's or a teacher's has the same names.
    found = [x.state_dict() for x in (saved.policy, *map(saved.tensors.__getitem__, saved.tensors))]
    if not (fitting := [weights for weights in found if names <= weights.keys()]) and load_by_order(
        module, saved
    ):
        where = f"It names its layers otherwise than {path.name}, and several have one shape."
        if not (is_order_plain(module) or options.facts.settle(IN_ORDER, where, "true", ["true"])):
            raise InputError(
                f"{where} Define them in the order in which they act, or export {path.name} itself."
            )
        text = (
            f"The module names its layers otherwise than {path.name}, so they were matched by shape and "
            "order."
        )
        findings.append(note("weights-matched-by-order", text))
        return [], beside
    lacking, _ = _load_by_name(module, (fitting or found)[0], path)
    if unused := unused_parts(module, saved):
        raise InputError(
            f"The module has no place for {unused}, which the policy in {path.name} acts with. Add those "
            f"layers, or export {path.name} itself."
        )
    return [part for part in lacking if not names_statistics(part)], beside


def _load_by_name(module: torch.nn.Module, loaded: Any, path: Path) -> tuple[list[str], list[str]]:
    found = torch_weights.state_dicts(loaded)
    unused = torch_weights.assign(module.state_dict(), found, str(path), lambda name: [name])
    # The module may lack a whole part, such as a critic, but not a layer within a part.
    parts = {torch_weights.without_wrappers(name).partition(".")[0] for name in module.state_dict()}
    inside = [name for name in unused if (part := name.partition(".")[0]) in parts or part.isdigit()]
    torch_weights.refuse_unused(inside, str(path))
    is_nested = isinstance(loaded, Mapping) and any(isinstance(part, Mapping) for part in loaded.values())
    beside = statistics_in(loaded, parts) if is_nested else []
    return sorted({name.partition(".")[0] for name in unused}), beside
