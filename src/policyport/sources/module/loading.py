"""A private copy of a plain module with --weights in it, and what that file held besides."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from policyport.frontends.pytorch.copies import check_finite, has_half_precision, private_copy
from policyport.sources import torch_weights
from policyport.sources.base import ModuleOptions

_STATISTICS = re.compile(r"obs\w*(rms|norm|mean|std|var)|normali[sz]er|running_mean_std", re.IGNORECASE)


class _Method(torch.nn.Module):
    """A module that acts through another method than `forward`, which that method may still call."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.forward = module, getattr(module, name)


@dataclass(frozen=True)
class LoadedModule:
    module: torch.nn.Module
    name: str
    notes: list[str]
    warnings: list[str]
    unread_statistics: list[str]  # the parts of --weights that look like a normaliser


def load_module(thing: Any, options: ModuleOptions) -> LoadedModule:
    """`thing` is a module, or a method of one."""
    module: Any = private_copy(thing.__self__ if inspect.ismethod(thing) else thing)
    name, notes, warnings = type(module).__name__, [], []
    lacking, beside = _load_weights(module, options.weights, options.trust) if options.weights else ([], [])
    if lacking and options.weights:
        notes.append(
            f"The module has no place for these parts of {options.weights.name}: {', '.join(lacking)}."
        )
    check_finite(module)
    if has_half_precision(module):
        module.float()
        warnings.append(
            "The module is in half precision. The export computes in float32, and was checked against the "
            "module widened to that: the two differ from the module as given by its own rounding."
        )
    if inspect.ismethod(thing):
        module, name = _Method(module, thing.__name__), f"{name}.{thing.__name__}"
    statistics = list(filter(_STATISTICS.search, dict.fromkeys(lacking + beside)))
    return LoadedModule(module, name, notes, warnings, statistics)


def _load_weights(module: torch.nn.Module, path: Path, trust: bool) -> tuple[list[str], list[str]]:
    """Returns the parts of the state dict that the module lacks, and what else the file holds."""
    loaded = torch_weights.load_file(path, trust)
    found = torch_weights.state_dicts(loaded)
    unused = torch_weights.assign(module.state_dict(), found, str(path), lambda name: [name])
    # The module may lack a whole part, such as a critic, but not a layer within a part.
    parts = {torch_weights.without_wrappers(name).partition(".")[0] for name in module.state_dict()}
    inside = [name for name in unused if (part := name.partition(".")[0]) in parts or part.isdigit()]
    torch_weights.refuse_unused(inside, str(path))
    is_nested = isinstance(loaded, Mapping) and any(isinstance(part, Mapping) for part in loaded.values())
    beside = [str(key) for key, part in loaded.items() if part is not None] if is_nested else []
    return sorted({name.partition(".")[0] for name in unused}), beside
