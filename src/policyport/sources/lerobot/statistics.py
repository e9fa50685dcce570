"""The statistics that the processors normalise by. Where one is missing, LeRobot skips it in silence."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lerobot.configs import FeatureType
from lerobot.processor import (
    NormalizerProcessorStep,
    RenameObservationsProcessorStep,
    UnnormalizerProcessorStep,
)
from lerobot.processor.rename_processor import rename_stats
from lerobot.utils.constants import ACTION, IMAGENET_STATS

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import Finding, note
from policyport.contract.settings import NORMALIZER, YES_OR_NO, flag
from policyport.files.reading import read_json
from policyport.frontends import trees
from policyport.sources.base import Options
from policyport.sources.lerobot.folder import TRAIN_CONFIG_FILE
from policyport.sources.lerobot.options import IMAGENET_STATISTICS
from policyport.sources.lerobot.processors import Processors
from policyport.sources.torch_weights import Weights

Statistics = dict[str, np.ndarray]  # of one feature, by name

# The modules in whose weights the old format holds them.
OLD_STATISTICS = _OLD_INPUTS, _OLD_TARGETS, _OLD_OUTPUTS = (
    "normalize_inputs.",
    "normalize_targets.",
    "unnormalize_outputs.",
)
_OLD_EPSILON = 1e-8  # which it adds to every range of an input, and today's format only to an empty one
_NEEDED = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


def complete(
    processors: Processors, config: Any, saved: Path | None, weights: Weights, options: Options
) -> list[Finding]:
    """Give the processors every statistic that they need: from the old format's weights, or from the user."""
    kept = [
        key for step, key in _missing(processors, config) if _give(step, key, _from_weights(weights, key))
    ]
    findings = []
    if kept:
        text = "This is LeRobot's old format, whose normalisation its own loader now drops. It is built in."
        findings.append(note("old-format", text))
    if not (missing := _missing(processors, config)):
        options.refuse(
            ["normalizer", "no_normalizer"], "does not apply: no statistics are missing. Leave it out."
        )
        options.facts.found(NORMALIZER, "built in", "the weights" if kept else "the processors")
        return findings
    names = ", ".join(dict.fromkeys(key for _, key in missing))
    if isinstance(options.normalizer, Path):
        of_dataset = _read_dataset(options.normalizer, processors)
        for step, key in missing:
            _give_from_dataset(step, key, of_dataset, saved, options)
        return findings
    where = (
        f"The config normalises {names}, and the statistics for that are missing. If the policy's processor "
        "files were left behind, copy them in. Else pass the dataset's meta/stats.json as --normalizer, or "
        "--no-normalizer if training had no statistics for those either."
    )
    options.facts.settle(NORMALIZER, where, possible=[False])
    for step, key in missing:
        step.stats = {name: x for name, x in step.stats.items() if name != key}
        step.to()
    return [*findings, note("not-normalized", f"These are not normalised, as in training: {names}.")]


def _missing(processors: Processors, config: Any) -> list[tuple[Any, str]]:
    return [
        (step, key)
        for step, key in _normalized(processors, config)
        if not _suffice(step, key, step.stats.get(key, {}))
    ]


def _normalized(processors: Processors, config: Any) -> Iterator[tuple[Any, str]]:
    """Yield each step with each key that it scales on the way to the action."""
    for step in processors.of_kind(NormalizerProcessorStep):
        chosen = step.normalize_observation_keys
        keys = [
            key
            for key in processors.taken_keys(config)
            if key in step.features and (chosen is None or key in chosen)
        ]
        yield from ((step, key) for key in keys if _needed(step, key))
    yield from ((x, ACTION) for x in processors.of_kind(UnnormalizerProcessorStep) if _needed(x, ACTION))


def _needed(step: Any, key: str) -> tuple[str, ...]:
    mode = step.norm_map.get(FeatureType.ACTION if key == ACTION else step.features[key].type)
    return _NEEDED.get(mode.value, ()) if mode else ()


def _suffice(step: Any, key: str, found: Mapping[str, Any]) -> bool:
    # The old format holds infinity where it was never given any.
    return all(
        name in found and np.isfinite(trees.as_numpy(found[name])).all() for name in _needed(step, key)
    )


def _give(step: Any, key: str, found: Statistics) -> bool:
    if is_enough := _suffice(step, key, found):
        step.stats = {**step.stats, key: found}
        step.to()
    return is_enough


def _from_weights(weights: Weights, key: str) -> Statistics:
    prefix = f"{_OLD_OUTPUTS if key == ACTION else _OLD_INPUTS}buffer_{key.replace('.', '_')}."
    found = {
        name.removeprefix(prefix): trees.as_numpy(x) for name, x in weights.items() if name.startswith(prefix)
    }
    if key != ACTION and "max" in found:
        found["max"] = found["max"] + np.float32(_OLD_EPSILON)
    return found


def _read_dataset(file: Path, processors: Processors) -> dict[str, Statistics]:
    """Read a dataset's statistics, under the keys that training renamed its features to."""
    with as_input_error(f"{file} holds no statistics of a LeRobot dataset", "Pass its meta/stats.json."):
        by_key = {key: _as_arrays(listed) for key, listed in read_json(file).items()}
    for step in processors.of_kind(RenameObservationsProcessorStep):
        by_key = rename_stats(by_key, step.rename_map)
    return by_key


def _as_arrays(listed: Mapping[str, Any]) -> Statistics:
    return {name: np.array(x, np.float32) for name, x in listed.items()}


def _give_from_dataset(
    step: Any, key: str, of_dataset: Mapping[str, Statistics], saved: Path | None, options: Options
) -> None:
    is_image = key != ACTION and step.features[key].type is FeatureType.VISUAL
    by_imagenet = is_image and _needed(step, key) == ("mean", "std") and _used_imagenet(saved, options)
    if not _give(step, key, _as_arrays(IMAGENET_STATS) if by_imagenet else of_dataset.get(key, {})):
        raise InputError(
            f"{options.normalizer} lacks a finite {' and '.join(_needed(step, key))} of {key}. Pass the "
            "meta/stats.json of training's dataset."
        )


def _used_imagenet(saved: Path | None, options: Options) -> bool:
    """Say whether training put ImageNet's statistics in the place of those of the dataset's cameras."""
    name = IMAGENET_STATISTICS.name
    if name not in options.settings and saved and (file := saved / TRAIN_CONFIG_FILE).is_file():
        with suppress(LookupError, TypeError, ValueError):
            stated = flag(read_json(file)["dataset"][name])
            options.facts.found(IMAGENET_STATISTICS, stated, file.name)
            return stated
    where = f"See dataset.{name} in the run's {TRAIN_CONFIG_FILE}."
    return options.facts.settle(IMAGENET_STATISTICS, where, "true", YES_OR_NO)
