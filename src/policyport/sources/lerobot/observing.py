"""What a LeRobot policy observes before its preprocessor, and where those readings usually lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lerobot import processor

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.reference import InputStatistics
from policyport.contract.settings import OBSERVATION_GROUPS
from policyport.contract.signature import default_names
from policyport.contract.spaces import KeyPath, Space
from policyport.environments.lerobot import places_of
from policyport.frontends import trees
from policyport.sources.base import Options
from policyport.sources.lerobot.processors import Processors
from policyport.steps.preprocessing import Preprocessing

_CHANNELS = 3


@dataclass(frozen=True)
class Observed:
    preprocessing: Preprocessing
    places: Mapping[str, KeyPath]  # by the key that the preprocessor takes
    statistics: Mapping[KeyPath, InputStatistics]


def plan_observation(config: Any, processors: Processors, options: Options) -> Observed:
    """Raises InputError where the environment does not give what the policy takes."""
    if outer := ", ".join(name for name, step in options.wrappers.preprocessing.items() if step):
        raise InputError(
            f"A LeRobot policy has its own processors and history. Take {outer} off the environment."
        )
    if not config.robot_state_feature:
        raise InputError(
            "This policy has no observation.state, without which LeRobot itself cannot act with it."
        )
    features = {_before_renaming(key, processors): key for key in processors.taken_keys(config)}
    env = options.env
    in_env = places_of(features, env.observation_space) if env else {}
    shown = {key: spaces.leaves(env.observation_space)[at].shape for key, at in in_env.items()} if env else {}
    for key, name in zip(features, default_names("obs", [(key,) for key in features]), strict=True):
        if name in options.recorded:
            shown.setdefault(key, options.recorded[name].shape[1:])
    shapes = _shapes(features, config, processors, shown, options)
    parts = {
        key: spaces.box(shapes[key], "uint8" if feature in config.image_features else "float32")
        for key, feature in features.items()
    }
    # Beneath wrappers that are built in, the export takes the environment's own observation.
    places = in_env if in_env and options.wrappers.observation_space else {key: (key,) for key in features}
    space = _nested({places[key]: leaf for key, leaf in parts.items()})
    statistics = {
        places[key]: usual
        for key, feature in features.items()
        if parts[key].dtype == "float32" and (usual := _usual(key, feature, shapes[key], processors))
    }
    return Observed(Preprocessing(space).completed(options), places, statistics)


def _nested(parts: Mapping[KeyPath, Space]) -> Space:
    if () in parts:
        return parts[()]
    keys = dict.fromkeys(path[0] for path in parts)
    return spaces.Dict({key: _nested({at[1:]: x for at, x in parts.items() if at[0] == key}) for key in keys})


def _before_renaming(key: str, processors: Processors) -> str:
    for step in reversed(processors.of_kind(processor.RenameObservationsProcessorStep)):
        key = {new: old for old, new in step.rename_map.items()}.get(key, key)
    return key


def _shapes(
    features: Mapping[str, str],
    config: Any,
    processors: Processors,
    shown: Mapping[str, tuple[int, ...]],
    options: Options,
) -> dict[str, tuple[int, ...]]:
    """Give each part the config's shape, unless that is only what a step has made of it."""
    given = OBSERVATION_GROUPS.read(options.settings) or {}
    if unknown := ", ".join(given.keys() - features.keys()):
        raise InputError(
            f"--set {OBSERVATION_GROUPS.name} names {unknown}. The policy takes {', '.join(features)}."
        )
    reordering = processors.of_kind(processor.JointReorderProcessorStep)
    picked_from = {key for step in reordering for key in step.observation_indices}
    shapes, hidden = {}, []
    for key, feature in features.items():
        shape = tuple(config.input_features[feature].shape)
        shapes[key] = (
            (*shape[1:], shape[0]) if feature in config.image_features and shape[0] == _CHANNELS else shape
        )
        is_result = any(_is_result_of(step, {key, feature}, shape) for step in processors.pre.steps)
        if key in shown and (is_result or {key, feature} & picked_from):
            shapes[key] = shown[key]
        elif is_result and key not in given:
            hidden.append(key)
    if hidden:
        where = (
            f"A step of the preprocessor changes the shape of {', '.join(hidden)}, and the config has only "
            f"the result. Give it like {hidden[0]}:480x640x3, or show it with --env or --trace."
        )
        options.facts.settle(OBSERVATION_GROUPS, where)
        raise InputError(where)
    return shapes | given


def _is_result_of(step: Any, keys: set[str], shape: tuple[int, ...]) -> bool:
    if isinstance(step, processor.ImageCropResizeProcessorStep):
        crops = [crop[2:] for key, crop in (step.crop_params_dict or {}).items() if key in keys]
        return any(shape[1:] == tuple(size) for size in ([step.resize_size] if step.resize_size else crops))
    if isinstance(step, processor.JointReorderProcessorStep):
        picks = [indices for key, indices in step.observation_indices.items() if key in keys]
        return any(len(indices) == shape[-1] <= max(indices) for indices in picks)
    return False


def _usual(key: str, feature: str, shape: tuple[int, ...], processors: Processors) -> InputStatistics | None:
    """Take the normaliser's statistics of a vector back through any steps that scale or reorder it first."""
    steps = list(processors.pre.steps)
    normalizer = next(iter(processors.of_kind(processor.NormalizerProcessorStep)), None)
    found = (
        {name: trees.as_numpy(x) for name, x in normalizer.stats.get(feature, {}).items()}
        if normalizer
        else {}
    )
    ranges = [
        (found[a], found[b])
        for a, b in (("min", "max"), ("q01", "q99"), ("q10", "q90"))
        if {a, b} <= {*found}
    ]
    if {"mean", "std"} <= {*found}:
        mean, std = found["mean"], found["std"]
    elif ranges:
        mean, std = np.mean(ranges[0], axis=0), np.ptp(ranges[0], axis=0) / 4
    else:
        return None
    earlier = steps[: next((at for at, step in enumerate(steps) if step is normalizer), 0)]
    changing = (processor.JointAffineProcessorStep, processor.JointReorderProcessorStep)
    if len(shape) == 1 and any(isinstance(step, changing) for step in earlier):
        kept = [x for x in earlier if isinstance(x, (*changing, processor.RenameObservationsProcessorStep))]
        units = torch.eye(shape[0] + 1, dtype=torch.float64)[:, 1:]
        origin, *moved = processor.PolicyProcessorPipeline(kept)({key: units})[feature].numpy()
        back = np.linalg.pinv(np.array(moved) - origin)
        mean, std = (mean - origin) @ back, std @ np.abs(back)
    is_sound = np.shape(mean) == shape and np.isfinite([mean, std]).all()
    return InputStatistics.of(mean, std) if is_sound else None
