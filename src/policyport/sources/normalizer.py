"""Observation normalisers: from a framework's wrapper, or from a file of statistics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from policyport.graph import stages
from policyport.sources.pipeline import Pipeline
from policyport.sources.sb3.vec_normalize import load_vec_normalize
from policyport.sources.sniff import head, zip_members
from policyport.sources.tianshou.statistics import holds_statistics, read_statistics
from policyport.spec.arrays import read_arrays
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.limits import check_file, read_json
from policyport.spec.reference import Spread
from policyport.spec.spaces import KeyPath, box, describe, leaves, map_leaves

_DEFAULT_EPSILON = 1e-8
_FIELDS = {"mean", "std", "var", "epsilon", "clip"}
_ALIASES = {"eps": "epsilon", "clip_obs": "clip", "clip_max": "clip", "variance": "var"}
_FORMAT = "It needs `mean`, and `std` or `var`; `epsilon` and `clip` are optional."


@dataclass(frozen=True)
class Normalizer:
    spreads: Mapping[KeyPath, Spread]
    origin: str  # for messages and the manifest
    original: Callable[[Any], Any]  # the same on a nested observation, for the reference
    is_blank: bool = False  # running statistics that have seen no observation

    def build(self, pipeline: Pipeline) -> None:
        parts = leaves(pipeline.space)
        for path, spread in self.spreads.items():
            if path not in parts or not _fits(spread, parts[path].shape):
                where = f" for {'.'.join(map(str, path))}" if path else ""
                raise InputError(
                    f"The normaliser from {self.origin} has shape {spread.mean.shape}{where}, but the "
                    f"observation is {describe(pipeline.space)}. Pass the one that this policy trained with."
                )
            if not (np.isfinite([spread.mean, spread.std]).all() and (spread.std > 0).all()):
                raise InputError(
                    f"The normaliser from {self.origin} holds NaN, infinity or a std that is not above zero. "
                    "Pass sound statistics; with `var`, an `epsilon` keeps constant features finite."
                )
            tensor = pipeline.observation[path]
            pipeline.observation[path] = stages.normalize(tensor, spread.mean, spread.std, spread.clip)
            if not pipeline.preprocessors:
                pipeline.spreads[path] = spread
        pipeline.space = map_leaves(
            pipeline.space, lambda at, leaf: box(leaf.shape) if at in self.spreads else leaf
        )
        clips = {spread.clip for spread in self.spreads.values()} - {None}
        pipeline.stage("normalize", f"(obs - mean) / std{''.join(f', clipped to ±{c:g}' for c in clips)}")
        pipeline.notes.append(f"Built in the observation normaliser from {self.origin}.")
        if self.is_blank:
            pipeline.warnings.append(
                f"The normaliser from {self.origin} has seen no observation: its mean is 0, its variance 1. "
                "A trained policy needs the statistics from its training: load them, or pass --normalizer."
            )

    def apply(self, observation: Any, memory: None) -> tuple[Any, None]:
        return self.original(observation), None


def _fits(spread: Spread, shape: tuple[int, ...]) -> bool:
    """One entry per feature, or for an image one per channel, or one number for all."""
    given = spread.mean.shape
    if len(shape) < 2 or len(given) > len(shape):
        return given in (shape, ())
    return all(ours in (1, theirs) for ours, theirs in zip(reversed(given), reversed(shape), strict=False))


def from_moments(mean: Any, var: Any, epsilon: float, clip: float | None) -> Spread:
    with np.errstate(invalid="ignore"):
        return _spread(mean, np.sqrt(np.asarray(var, np.float64) + epsilon), clip)


def _spread(mean: Any, std: Any, clip: float | None) -> Spread:
    mean, std = np.broadcast_arrays(np.asarray(mean, np.float64), np.asarray(std, np.float64))
    return Spread(mean, std, None if clip is None or np.isinf(clip) else float(clip))


def from_vec_normalize(wrapper: Any, origin: str) -> Normalizer | None:
    """None where it normalises only rewards."""
    if not wrapper.norm_obs:
        return None
    statistics = wrapper.obs_rms
    parts = (
        {(key,): statistics[key] for key in wrapper.norm_obs_keys}
        if isinstance(statistics, dict)
        else {(): statistics}
    )
    spreads: dict[KeyPath, Spread] = {
        path: from_moments(rms.mean, rms.var, wrapper.epsilon, wrapper.clip_obs)
        for path, rms in parts.items()
    }
    return Normalizer(spreads, origin, wrapper.normalize_obs, all(map(_is_blank, parts.values())))


def from_tianshou(statistics: Any, origin: str) -> Normalizer:
    clip = statistics.clip_max
    if clip == 0 and np.any(statistics.norm(statistics.mean + 1.0)):  # before 2.1, zero meant no clipping
        clip = None
    spread = from_moments(statistics.mean, statistics.var, statistics.eps, clip)
    return Normalizer(
        {(): spread}, origin, lambda obs: statistics.norm(obs).astype(np.float32), _is_blank(statistics)
    )


def from_gymnasium(wrapper: Any, origin: str) -> Normalizer:
    spread = from_moments(wrapper.obs_rms.mean, wrapper.obs_rms.var, wrapper.epsilon, None)
    methods = (getattr(type(wrapper), name, None) for name in ("observations", "observation", "normalize"))
    normalize = next(filter(None, methods))
    return Normalizer(
        {(): spread},
        origin,
        lambda obs: normalize(wrapper, obs).astype(np.float32),
        _is_blank(wrapper.obs_rms),
    )


def _is_blank(statistics: Any) -> bool:
    return not np.any(statistics.mean) and bool(np.all(statistics.var == 1))


def read_normalizer(path: Path, trust: bool) -> Normalizer | None:
    """Read .npz or .json statistics, or a saved VecNormalize, whatever the file is called."""
    check_file(path)
    is_pickle = head(path).startswith(b"\x80")
    if is_pickle and not holds_statistics(path):
        return from_vec_normalize(load_vec_normalize(path, trust), path.name)
    read = read_statistics if is_pickle else read_arrays if zip_members(path) else read_json
    with as_input_error(f"{path} is not a normaliser", _FORMAT):
        fields = read(path)
    return from_fields(fields, path.name)


def from_fields(fields: Any, origin: str) -> Normalizer:
    with as_input_error(f"{origin} is not a normaliser", _FORMAT):
        spreads = _read_spreads(fields)
    return Normalizer(spreads, origin, lambda observation: _by_formula(observation, spreads))


def _read_spreads(data: Any, path: KeyPath = ()) -> dict[KeyPath, Spread]:
    """The statistics, which for a dict observation stand under each of its keys."""
    if not isinstance(data, dict):
        raise TypeError(f"it holds a {type(data).__name__}")
    if data and all(isinstance(part, dict) for part in data.values()) and "mean" not in data:
        return {
            at: spread
            for key, part in data.items()
            for at, spread in _read_spreads(part, (*path, key)).items()
        }
    spelled = {key.strip().lower(): value for key, value in data.items() if value is not None}
    given = {_ALIASES.get(key, key): value for key, value in spelled.items()}
    if "mean" not in given or not {"std", "var"} & given.keys():
        raise ValueError(f"it holds {', '.join(data) or 'nothing'}")
    numbers = {key: _numbers(key, value) for key, value in given.items() if key in _FIELDS}
    mean, spread = numbers["mean"], numbers["std" if "std" in numbers else "var"]
    if spread.ndim and mean.ndim and spread.shape != mean.shape:
        raise ValueError(f"mean has shape {mean.shape}, and its spread {spread.shape}")
    clip = numbers["clip"].item() if "clip" in numbers else None
    epsilon = numbers.get("epsilon", np.asarray(_DEFAULT_EPSILON)).item()
    if not (clip is None or clip > 0) or not epsilon >= 0 or np.any(numbers.get("var", 0) < 0):
        raise ValueError("clip must be above zero, and epsilon and var not below it")
    if "std" in numbers:
        return {path: _spread(mean, numbers["std"], clip)}
    return {path: from_moments(mean, numbers["var"], epsilon, clip)}


def _numbers(key: str, value: Any) -> np.ndarray:
    if np.asarray(value).dtype.kind not in "fiuUO":
        raise TypeError(f"{key} does not hold numbers")
    array = np.asarray(value, np.float64)
    return array[0] if array.ndim == 2 and len(array) == 1 else array  # as saved with a batch axis


def _by_formula(tree: Any, spreads: Mapping[KeyPath, Spread], path: KeyPath = ()) -> Any:
    if isinstance(tree, dict):
        return {key: _by_formula(part, spreads, (*path, key)) for key, part in tree.items()}
    if path not in spreads:
        return tree
    spread = spreads[path]
    scaled = (tree - spread.mean) / spread.std
    return (scaled if spread.clip is None else np.clip(scaled, -spread.clip, spread.clip)).astype(np.float32)
