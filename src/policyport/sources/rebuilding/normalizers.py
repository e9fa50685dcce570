"""The running statistics of each framework, known by the names of their tensors."""

import math
from dataclasses import replace

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import Space
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.steps.normalizer_files import by_formula
from policyport.steps.observations import Normalize


def read_statistics(
    tensors: SavedTensors, epsilon: float | None = None, clip: float | None = None
) -> InputStatistics | None:
    """Read a normaliser. `epsilon` and `clip` replace skrl's defaults. Other tensors, or none, give None."""

    def take(name: str, *unused: str) -> np.ndarray:
        for other in unused:
            tensors[other].set_aside()
        return tensors[name].take().double().numpy().ravel()  # each framework computes in float32

    fix = "Copy or save it again."
    with np.errstate(invalid="ignore"), as_input_error(f"{tensors.origin} has a broken normaliser", fix):
        if tensors["_mean"]:  # rsl_rl
            return InputStatistics.of(take("_mean"), take("_std", "_var", "count") + 0.01)
        if tensors["running_variance"]:  # skrl
            std = np.sqrt(take("running_variance", "current_count")) + (1e-8 if epsilon is None else epsilon)
            return InputStatistics.of(take("running_mean"), std, 5 if clip is None else clip)
        if tensors["running_var"] and tensors["count"]:  # rl_games; a batch norm has no `count`
            return InputStatistics.of(take("running_mean"), np.sqrt(take("running_var", "count") + 1e-5), 5)
        if tensors["mean"] and tensors["std"]:  # Brax
            return InputStatistics.of(take("mean"), take("std"))
    return None


def as_step(statistics: InputStatistics, space: Space, origin: str) -> Normalize:
    """Divide the statistics of a joined observation among its parts. Images may have been left out."""
    if not np.isfinite(statistics.mean).all() or np.isnan(statistics.std).any():
        raise InputError(
            f"The normaliser in {origin} holds NaN or an infinite mean, as after training has diverged. "
            "Export an earlier checkpoint."
        )
    parts = spaces.leaves(space)
    if statistics.mean.size < sum(math.prod(leaf.shape) for leaf in parts.values()):
        parts = {path: leaf for path, leaf in parts.items() if len(leaf.shape) < 2} or parts
    sizes = [math.prod(leaf.shape) for leaf in parts.values()]
    if statistics.mean.size != sum(sizes):
        raise InputError(
            f"The sizes disagree: the normaliser in {origin} is for {statistics.mean.size} numbers, but the "
            f"policy observes {' + '.join(map(str, sizes))}. Check the checkpoint, and any "
            "--set observation_groups."
        )
    means, stds = (np.split(x.ravel(), np.cumsum(sizes)[:-1]) for x in (statistics.mean, statistics.std))
    divided = {
        path: InputStatistics(mean.reshape(leaf.shape), std.reshape(leaf.shape), statistics.clip)
        for (path, leaf), mean, std in zip(parts.items(), means, stds, strict=True)
    }
    is_blank = not statistics.mean.any() and np.allclose(statistics.std, 1, atol=0.011)
    return replace(by_formula(divided, origin), is_blank=is_blank)
