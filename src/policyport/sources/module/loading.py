"""A private copy of a plain module with --weights in it, and what that file held besides."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from policyport.sources.normalizer import Normalizer
from policyport.sources.pipeline import Pipeline
from policyport.sources.pytorch import weights
from policyport.sources.pytorch.copies import check_finite, has_half_precision, private_copy

_STATISTICS = re.compile(r"obs\w*(rms|norm|mean|std|var)|normali[sz]er|running_mean_std", re.IGNORECASE)


class _Method(torch.nn.Module):
    """A module that acts through another method than `forward`, which that method may still call."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.forward = module, getattr(module, name)


def load_module(source: Any, pipeline: Pipeline) -> tuple[torch.nn.Module, str]:
    """The original, and its name. `source` is a module or a method of one."""
    is_method = inspect.ismethod(source)
    module = private_copy(source.__self__ if is_method else source)
    name = type(module).__name__
    if pipeline.options.weights:
        _load_weights(module, pipeline.options.weights, pipeline)
    check_finite(module)
    if has_half_precision(module):
        module.float()
        pipeline.warnings.append(
            "The module is in half precision. The export computes in float32, and was checked against the "
            "module widened to that: the two differ from the module as given by its own rounding."
        )
    return (_Method(module, source.__name__), f"{name}.{source.__name__}") if is_method else (module, name)


def _load_weights(module: torch.nn.Module, path: Path, pipeline: Pipeline) -> None:
    loaded = weights.load_file(path, pipeline.options.trust)
    unused = weights.assign(module.state_dict(), weights.state_dicts(loaded), str(path), lambda name: [name])
    # The module may lack a whole part, such as a critic, but not a layer within a part.
    parts = {weights.without_wrappers(name).partition(".")[0] for name in module.state_dict()}
    inside = [name for name in unused if (part := name.partition(".")[0]) in parts or part.isdigit()]
    weights.refuse_unused(inside, str(path))
    if lacking := sorted({name.partition(".")[0] for name in unused}):
        pipeline.notes.append(
            f"The module has no place for these parts of {path.name}: {', '.join(lacking)}."
        )
    is_nested = isinstance(loaded, Mapping) and any(isinstance(part, Mapping) for part in loaded.values())
    beside = [str(key) for key, part in loaded.items() if part is not None] if is_nested else []
    _warn_of_statistics(pipeline, path, list(filter(_STATISTICS.search, dict.fromkeys(lacking + beside))))


def _warn_of_statistics(pipeline: Pipeline, path: Path, names: list[str]) -> None:
    is_settled = pipeline.options.normalizer is not None or any(
        isinstance(step, Normalizer) for step in pipeline.preprocessors
    )
    if names and not is_settled:
        pipeline.warnings.append(
            f"{path.name} also holds {', '.join(names)}, which is not built in. If the policy was trained on "
            "normalised observations, pass the statistics with --normalizer. If not, pass --no-normalizer."
        )
