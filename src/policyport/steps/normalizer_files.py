"""Reading a normaliser from a file of statistics, or from a pickle with none of its code run."""

import pickle
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import KeyPath
from policyport.environments.classes import kinds
from policyport.extras import require
from policyport.files.arrays import read_arrays
from policyport.files.pickles import Inert, read_inert
from policyport.files.reading import check_file, head, read_json, zip_members
from policyport.files.unpickling import NotAllowed, revive
from policyport.frontends.patches import importable
from policyport.steps.observations import Normalize
from policyport.steps.wrappers.table import from_moments, from_vec_normalize

_DEFAULT_EPSILON = 1e-8
_SAME_STD = 1e-5  # relative, and a tenth of the default tolerance
_SPELLINGS = {
    "mean": ("running_mean", "obs_mean"),
    "std": ("stddev", "running_std", "obs_std"),
    "var": ("variance", "running_var", "obs_var"),
    "epsilon": ("eps",),
    "clip": ("clip_obs", "clipob", "clip_max", "clip_range", "clip_value"),
}
_ALIASES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others)}
_COUNTS = ("count", "n")  # how many observations were seen, which does not enter the formula
_FORMAT = "It needs `mean`, and `std` or `var`; `epsilon` and `clip` are optional."
_TIANSHOU = b"tianshou.utils.statistics"
_VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"
_STATISTICS = "stable_baselines3.common.running_mean_std.RunningMeanStd"


def read_normalizer(path: Path, trust: bool) -> Normalize | None:
    """Read .npz or .json statistics, or a saved VecNormalize, whatever the file is called."""
    check_file(path)
    is_pickle = head(path).startswith(b"\x80")
    if is_pickle and _TIANSHOU not in head(path, 64):
        return from_vec_normalize(load_vec_normalize(path, trust), path.name)
    read = _read_tianshou if is_pickle else read_arrays if zip_members(path) else read_json
    with as_input_error(f"{path} is not a normaliser", _FORMAT):
        fields = read(path)
    return from_fields(fields, path.name)


def from_fields(fields: Any, origin: str) -> Normalize:
    with as_input_error(f"{origin} is not a normaliser", _FORMAT):
        return by_formula(dict(_read_statistics(fields)), origin)


def by_formula(statistics: Mapping[KeyPath, InputStatistics], origin: str) -> Normalize:
    """Make the step for statistics that come without their framework's code."""
    return Normalize(statistics, origin, partial(_by_formula, statistics=statistics))


def _read_statistics(data: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, InputStatistics]]:
    """Read the statistics. For a dict observation they stand under each key, and share what stands beside."""
    if not isinstance(data, dict):
        raise TypeError(f"it holds a {type(data).__name__}")
    parts = {key: part for key, part in data.items() if isinstance(part, dict)}
    if parts and "mean" not in (_ALIASES.get(key.strip().lower()) for key in data):
        shared = {key: value for key, value in data.items() if key not in parts}
        for key, part in parts.items():
            yield from _read_statistics(shared | part, (*path, key))
        return
    numbers = _known_fields(data)
    if "mean" not in numbers or not {"std", "var"} & numbers.keys():
        raise ValueError(f"it holds {', '.join(data) or 'nothing'}")
    mean, spread = numbers["mean"], numbers["std" if "std" in numbers else "var"]
    if spread.ndim and mean.ndim and spread.shape != mean.shape:
        raise ValueError(f"mean has shape {mean.shape}, and its spread {spread.shape}")
    clip = _clip(numbers["clip"]) if "clip" in numbers else None
    epsilon = numbers.get("epsilon", np.asarray(_DEFAULT_EPSILON)).item()
    if not (clip is None or clip > 0) or not epsilon >= 0 or np.any(numbers.get("var", 0) < 0):
        raise ValueError("clip must be above zero, and epsilon and var not below it")
    if "std" not in numbers:
        yield path, from_moments(mean, spread, epsilon, clip)
        return
    if "var" in numbers and not np.allclose(np.square(spread), numbers["var"], 1e-3, 2 * epsilon + 1e-6):
        raise ValueError("its std is not the root of its var. Keep the one that the policy divides by")
    if "epsilon" in numbers and epsilon:
        spread = _with_epsilon(spread, epsilon)
    yield path, InputStatistics.of(mean, spread, clip)


def _with_epsilon(std: np.ndarray, epsilon: float) -> np.ndarray:
    """Frameworks add an epsilon to the std, or under its root, or have added it already."""
    finite = std[np.isfinite(std)]
    readings = (finite, finite + epsilon, np.sqrt(np.square(finite) + epsilon))
    if np.any(np.ptp(readings, axis=0) > _SAME_STD * finite):
        raise ValueError(
            "it has an epsilon beside `std`, and not where the formula adds it. For sqrt(var + epsilon), "
            "give `var` instead of `std`. For std + epsilon, give that sum as `std`, and no epsilon"
        )
    return std + epsilon


def _known_fields(data: dict[str, Any]) -> dict[str, np.ndarray]:
    """Give the fields of the formula under their usual names, and refuse any other."""
    given = {key: value for key, value in data.items() if value is not None}
    for key in given.keys() & _COUNTS:
        if np.max(_numbers(key, given.pop(key))) < 1:
            raise ValueError(f"its {key} says that it has seen no observation. Save it after training")
    fields: dict[str, np.ndarray] = {}
    for key, value in given.items():
        if (name := _ALIASES.get(key.strip().lower())) is None:
            raise ValueError(
                f"it also holds `{key}`, whose part in the formula is not known. Rename or remove it"
            )
        if not np.array_equal(numbers := _numbers(key, value), fields.setdefault(name, numbers), True):
            raise ValueError(f"it gives {name} twice, once as {key}")
    return fields


def _clip(given: np.ndarray) -> float:
    """A clip is one number, or a range such as [-5, 5]."""
    if given.shape == (2,) and given[0] != -given[1]:
        raise ValueError(f"the clip {given.tolist()} is not the same on both sides")
    return float(given[1] if given.shape == (2,) else given.item())


def _numbers(key: str, value: Any) -> np.ndarray:
    if np.asarray(value).dtype.kind not in "fiuUO":
        raise TypeError(f"{key} does not hold numbers")
    array = np.asarray(value, np.float64)
    return array[0] if array.ndim == 2 and len(array) == 1 else array  # as saved with a batch axis


def _by_formula(tree: Any, statistics: Mapping[KeyPath, InputStatistics], path: KeyPath = ()) -> Any:
    if isinstance(tree, dict):
        return {key: _by_formula(part, statistics, (*path, key)) for key, part in tree.items()}
    if path not in statistics:
        return tree
    spread = statistics[path]
    scaled = (tree - spread.mean) / spread.std
    return (scaled if spread.clip is None else np.clip(scaled, -spread.clip, spread.clip)).astype(np.float32)


def _read_tianshou(path: Path) -> dict[str, Any]:
    """Read Tianshou's pickled RunningMeanStd as the fields of a normaliser file."""
    state = read_inert(path.read_bytes()).state
    fields = revive({name: state[name] for name in ("mean", "var", "eps", "clip_max")}, str(path))
    return fields | {"clip_max": fields["clip_max"] or None}


def load_vec_normalize(path: Path, trust: bool) -> Any:
    """Make a real VecNormalize with the file's statistics, and no environment."""
    with as_input_error(f"{path} is truncated, damaged or no saved VecNormalize", "Copy or save it again."):
        data = path.read_bytes()
        try:
            fields = _read_fields(read_inert(data), path)
        except NotAllowed:
            if not trust:
                raise
            with importable(Path.cwd()):
                return _checked(pickle.loads(data), path)
    vec_normalize = require("stable_baselines3.common.vec_env", "sb3").VecNormalize
    wrapper = vec_normalize.__new__(vec_normalize)
    vars(wrapper).update(fields, venv=None, class_attributes={})
    return wrapper


def _read_fields(saved: Any, path: Path) -> dict[str, Any]:
    state = _state_of(saved, _VEC_NORMALIZE, path)
    fields = {
        key: revive(state.get(key), str(path))
        for key in ("norm_obs", "norm_obs_keys", "clip_obs", "epsilon", "old_obs")
    }
    if not state["norm_obs"]:
        return fields
    fields |= {"clip_obs": float(fields["clip_obs"]), "epsilon": float(fields["epsilon"])}
    saved_statistics = state["obs_rms"]
    if not isinstance(saved_statistics, dict):
        return fields | {"obs_rms": _statistics(saved_statistics, path)}
    by_key = {key: _statistics(part, path) for key, part in saved_statistics.items()}
    keys = list(
        by_key if fields["norm_obs_keys"] is None else fields["norm_obs_keys"]
    )  # old files lack the list
    return fields | {"obs_rms": {key: by_key[key] for key in keys}, "norm_obs_keys": keys}


def _statistics(saved: Any, path: Path) -> Any:
    state = _state_of(saved, _STATISTICS, path)
    mean, var = (revive(state[key], str(path)).astype(float) for key in ("mean", "var"))
    statistics = require(_STATISTICS.rpartition(".")[0], "sb3").RunningMeanStd()
    statistics.mean, statistics.var = mean, var.reshape(mean.shape)
    statistics.count = float(revive(state["count"], str(path)))
    return statistics


def _state_of(saved: Any, kind: str, path: Path) -> dict[str, Any]:
    if isinstance(saved, Inert) and saved.name == kind:
        return saved.state
    revive(saved, str(path))  # refuses by name whatever else this is
    raise TypeError(f"it holds a {type(saved).__name__}")


def _checked(loaded: Any, path: Path) -> Any:
    if "VecNormalize" not in kinds(loaded):
        raise InputError(f"{path} holds a {type(loaded).__name__}. Save its mean and var as .npz or .json.")
    return loaded


def tianshou_statistics_beside(checkpoint: Path) -> Path | None:
    """Find the observation statistics that Tianshou's high-level API saves beside a policy."""
    path = checkpoint.with_name("env_obs_rms.pkl")
    return path if path.exists() else None
