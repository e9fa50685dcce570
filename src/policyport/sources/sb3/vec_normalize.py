"""Finding and reading the VecNormalize that a model was trained under."""

from __future__ import annotations

import pickle
import re
from pathlib import Path
from typing import Any

from policyport.sources.pickles.allowed import NotAllowed, revive
from policyport.sources.pickles.inert import Inert, read_inert
from policyport.sources.sb3.zoo import zoo_folders
from policyport.sources.sniff import head
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.extras import require
from policyport.spec.reflection import kinds
from policyport.spec.user_code import importable

_VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"
_STATISTICS = "stable_baselines3.common.running_mean_std.RunningMeanStd"
_FROM_CALLBACK = re.compile(r"(.*)_(\d+)_steps")  # how CheckpointCallback names its files


def normalizer_candidates(checkpoint: Path) -> list[Path]:
    """The files near `checkpoint` that may be its normaliser."""
    folder, stem = checkpoint.parent, checkpoint.name.removesuffix(".zip")
    if step := _FROM_CALLBACK.fullmatch(stem):
        own = folder / f"{step[1]}_vecnormalize_{step[2]}_steps.pkl"
        if own.is_file():
            return [own]
    places = dict.fromkeys([folder, folder / stem, *zoo_folders(folder)])
    others = [path.stem for path in folder.glob("*.zip") if not stem.startswith(path.stem)]
    return [
        path
        for place in places
        for path in sorted(place.glob("*.pkl"))
        if path.is_file() and _looks_right(path) and not _is_anothers(path, stem, others)
    ]


def _looks_right(path: Path) -> bool:
    return bool(re.search(r"vec.?norm", path.name, re.IGNORECASE)) or b"VecNormalize" in head(path, 128)


def _is_anothers(path: Path, stem: str, others: list[str]) -> bool:
    if _FROM_CALLBACK.fullmatch(path.stem):
        return True
    named_after = [name for name in (stem, *others) if re.match(rf"{re.escape(name)}[-_.]", path.name)]
    return bool(named_after) and max(named_after, key=len) != stem


def load_vec_normalize(path: Path, trust: bool) -> Any:
    """A real VecNormalize with the file's statistics, and no environment."""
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
        key: revive(state.get(key), str(path)) for key in ("norm_obs", "norm_obs_keys", "clip_obs", "epsilon")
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
