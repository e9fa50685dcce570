"""What RLlib's connectors do around a network, as steps. Both API stacks have the same few."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from ray.rllib.utils.filter import MeanStdFilter
from ray.rllib.utils.numpy import SMALL_NUMBER, flatten_inputs_to_1d_tensor
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import Box, Discrete, Leaf, MultiDiscrete, Space
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.sources.base import Options
from policyport.sources.rllib.checkpoint import array, reading
from policyport.steps.actions import Clip, ForPart, Rescale
from policyport.steps.base import Step
from policyport.steps.normalizer_choice import Evidence
from policyport.steps.normalizer_files import read_normalizer
from policyport.steps.observations import Join, Normalize
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing


@dataclass(frozen=True)
class Flattening:
    dropped: Collection[str] = ()


@dataclass(frozen=True)
class Filter:
    """A MeanStdFilter, as it is saved."""

    running_stats: Sequence[Mapping[str, Any]] = ()  # one for each leaf, in the order of their sorted paths
    demean: bool = True
    destd: bool = True
    clip: float | None = None


@dataclass(frozen=True)
class Connectors:
    observation_space: Any  # the environment's, as Gymnasium has them
    action_space: Any
    observing: Sequence[Flattening | Filter]
    normalize_actions: bool
    clip_actions: bool
    evidence: Evidence | None = None  # of a filter, where the connectors are not known

    def preprocessing(self, options: Options) -> Preprocessing:
        """Put the connectors after the environment's wrappers. --normalizer takes the filter's place."""
        chosen, has_filter = options.normalizer, any(isinstance(x, Filter) for x in self.observing)
        outer = replace(options, normalizer=None) if has_filter and chosen else options
        space = read_space(self.observation_space)
        planned = plan_preprocessing(outer, space, evidence=self.evidence, is_declared=True)
        for part in self.observing:
            step: Step | None
            if isinstance(part, Flattening):
                step = _join(planned.network_space, part.dropped)
            elif chosen is None:
                step = _normalizer(part, planned.network_space)
            else:
                step = read_normalizer(chosen, options.trust) if isinstance(chosen, Path) else chosen or None
            planned = replace(planned, steps=[*planned.steps, step]) if step else planned
        return planned

    def action_steps(self) -> Iterator[Step]:
        for path, leaf in spaces.leaves(read_space(self.action_space)).items():
            if isinstance(leaf, Box):
                yield from (ForPart(path, step) if path else step for step in self._steps_of(leaf))

    def _steps_of(self, box: Box) -> list[Step]:
        if box.dtype != "float32":
            raise InputError(
                f"Actions of {spaces.describe(box)} are not exported. Train with a MultiDiscrete space."
            )
        if self.normalize_actions and np.isfinite([box.low, box.high]).all():
            return [Rescale(box), Clip(box)]
        return [Clip(box)] if self.clip_actions else []

    def for_the_environment(self, action: Any) -> Any:
        """Finish one action, which has no batch axis, by RLlib's own functions."""
        space, struct = read_space(self.action_space), get_base_struct_from_space(self.action_space)
        leaves = spaces.leaves(space)
        shaped = {at: np.reshape(spaces.pick(action, at), x.shape) for at, x in leaves.items()}
        action = spaces.nest(space, shaped)
        action = unsquash_action(action, struct) if self.normalize_actions else action
        action = clip_action(action, struct) if self.clip_actions else action
        return spaces.nest(space, {at: np.asarray(spaces.pick(action, at))[None] for at in leaves})


def unknown_connector(name: str) -> InputError:
    return InputError(
        f"The connector {name} cannot be built in, and the policy would act wrongly without it. Those that "
        "can are MeanStdFilter, flattening, and unsquashing or clipping actions. To do its work yourself, "
        "export the network alone: pass the live RLModule, or a policy without that connector."
    )


def _normalizer(saved: Filter, space: Space) -> Normalize:
    leaves = spaces.leaves(space)
    with reading("The state of the MeanStdFilter"):
        if not any(stats["num_pushes"] > 1 for stats in saved.running_stats):
            raise InputError(
                "This policy was trained under MeanStdFilter, but no statistics were saved, and it would act "
                "wrongly without them. Pass them with --normalizer FILE, or normalise observations yourself "
                "and pass --no-normalizer."
            )
        filters = {
            path: _restored(saved, stats, leaves[path])
            for path, stats in zip(sorted(leaves), saved.running_stats, strict=True)
            if not isinstance(leaves[path], (Discrete, MultiDiscrete))
        }
    statistics = {}
    for path, restored in filters.items():
        mean = restored.running_stats.mean * saved.demean
        std = restored.running_stats.std + SMALL_NUMBER if saved.destd else 1
        statistics[path] = InputStatistics.of(mean, std, saved.clip or None)

    def original(observation: Any) -> Any:
        done = {path: run(spaces.pick(observation, path), update=False) for path, run in filters.items()}
        return trees.filled(observation, done)

    return Normalize(statistics, "RLlib's MeanStdFilter", original)


def _restored(saved: Filter, stats: Mapping[str, Any], leaf: Leaf) -> Any:
    if leaf.dtype != "float32":
        raise InputError(
            f"MeanStdFilter casts its result back to the integers of {spaces.describe(leaf)}, which is not "
            "built in. Train on floats, or normalise observations yourself and pass --no-normalizer."
        )
    restored = MeanStdFilter(np.array(leaf.shape, int), saved.demean, saved.destd, saved.clip)
    restored.running_stats.num_pushes = stats["num_pushes"]
    restored.running_stats.mean_array = array(stats["mean_array"])
    # The sum of squares was renamed, and so both of its names are set.
    squares = array(stats["std_array" if "std_array" in stats else "sum_sq_diff_array"])
    restored.running_stats.sum_sq_diff_array = restored.running_stats.std_array = squares
    return restored


def _join(space: Space, dropped: Collection[str]) -> Join:
    """Flatten the observation as RLlib does, in the order of its sorted keys."""
    leaves = {at: x for at, x in spaces.leaves(space).items() if not at or at[0] not in dropped}
    if shifted := [x for x in leaves.values() if isinstance(x, (Discrete, MultiDiscrete)) and x.low.any()]:
        raise InputError(
            f"Flattening {spaces.describe(shifted[0])} is not built in. Train with choices that start at 0."
        )

    def kept(tree: Any) -> Any:
        return {key: x for key, x in tree.items() if key not in dropped} if dropped else tree

    kinds = kept(spaces.nest(space, {at: _gymnasium(x) for at, x in spaces.leaves(space).items()}))
    return Join(space, sorted(leaves), lambda obs: flatten_inputs_to_1d_tensor(kept(obs), [kinds]))


def statistics_before_flattening(preprocessing: Preprocessing) -> dict[Any, InputStatistics]:
    """Tell verification where the inputs lie, if the filter comes after they are joined."""
    found: dict[Any, InputStatistics] = {}
    match preprocessing.steps:
        case [Join() as flatten, Normalize() as normalize] if normalize.statistics[()].mean.ndim:
            whole, leaves = normalize.statistics[()], spaces.leaves(flatten.space)
            for path, span in flatten.spans().items():
                if leaves[path].dtype == "float32":
                    mean, std = (x[span].reshape(leaves[path].shape) for x in (whole.mean, whole.std))
                    found[path] = InputStatistics.of(mean, std, whole.clip)
    return found


def _gymnasium(leaf: Leaf) -> Any:
    if isinstance(leaf, MultiDiscrete):
        return gymnasium.spaces.MultiDiscrete(leaf.nvec)
    return gymnasium.spaces.Discrete(leaf.n) if isinstance(leaf, Discrete) else None
