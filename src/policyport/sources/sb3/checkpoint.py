"""A saved model as data: the zip that `save` writes, the same unzipped, or zipped again with a top folder."""

from __future__ import annotations

import base64
import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_JSON_BYTES
from policyport.environments.spaces import read_space
from policyport.files.pickles import check_bytecode, read_inert
from policyport.files.reading import check_file, open_archive, parse_json, zip_members
from policyport.files.unpickling import NotAllowed, revive
from policyport.frontends import trees
from policyport.frontends.patches import importable
from policyport.sources.sb3.run_folder import ZooRun, read_zoo_run

_SETTINGS, _WEIGHTS = "data", "policy.pth"
_VERSION, _SYSTEM = "_stable_baselines3_version", "system_info.txt"
_PICKLED = ":serialized:"
_UNUSED_IN_ACTING = ("optimizer_class", "optimizer_kwargs", "device")
_RECORDED = ("num_timesteps", "buffer_size", "observation_space", "_last_obs", "_last_original_obs")
# A zip does not name its algorithm. Its policy's package does, or else a setting that only it has.
_BY_PACKAGE = {
    **{f".{name.lower()}.": name for name in ("DQN", "QRDQN", "SAC", "TQC", "CrossQ", "ARS")},
    ".maskable.": "MaskablePPO",
    ".recurrent.": "RecurrentPPO",
}
_BY_SETTING = {"cg_max_steps": "TRPO", "clip_range": "PPO", "n_steps": "A2C"}


def find_checkpoint(path: Path) -> tuple[Path, str] | None:
    """Find the zip or folder that holds the model, and the prefix of its members."""
    if not path.is_dir():
        members = zip_members(path)
        prefixes = [name.removesuffix(_WEIGHTS) for name in members if name.rpartition("/")[2] == _WEIGHTS]
        found = [(path, prefix) for prefix in prefixes if prefix + _SETTINGS in members]
    elif (path / _SETTINGS).is_file() and (path / _WEIGHTS).is_file():
        return path, ""
    else:
        zips = sorted(file for file in path.glob("*.zip") if file.is_file())
        found = [model for file in zips if (model := find_checkpoint(file))]
    if len(found) > 1:
        names = ", ".join(prefix or file.name for file, prefix in found)
        raise InputError(f"{path} holds several models: {names}. Pass the one to export.")
    return found[0] if found else None


@dataclass(frozen=True)
class TrainingRecord:
    """What a model keeps of its training, which is all that shows how its observations were prepared."""

    was_normalized: bool | None = None  # under VecNormalize; None where it does not show
    last_seen: Any = None  # the last observation, as the policy saw it
    # Off-policy models also keep it as it was before VecNormalize or, without one, the observation before it.
    last_raw: Any = None

    @classmethod
    def of(cls, model: Mapping[str, Any], zoo_normalizes: bool | None = None) -> TrainingRecord:
        """Read the record from the attributes of a model, live or saved."""
        seen, raw = (model.get(name) for name in ("_last_obs", "_last_original_obs"))
        seen = seen if trees.arrays(seen) else None
        if "buffer_size" in model:
            shown = True if _left_its_space(model, raw, seen) else None
            return cls(shown or zoo_normalizes, seen, raw)
        # On-policy, the raw one is kept only under VecNormalize, and is the first of training.
        has_trained = model.get("num_timesteps") != 0 or seen is not None
        shown = raw is not None if has_trained and "_last_original_obs" in model else None
        return cls(zoo_normalizes if shown is None else shown or bool(zoo_normalizes), seen)


def _left_its_space(model: Mapping[str, Any], raw: Any, seen: Any) -> bool:
    """Say whether the raw observation is within the space's bounds, and the one the policy saw is not."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # no such pair, or no Box
        low, high = model["observation_space"].low - 0.1, model["observation_space"].high + 0.1
        is_raw_out, is_seen_out = (np.any((x < low) | (x > high)) for x in (raw, seen))
        return bool(is_seen_out and not is_raw_out)
    return False


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: dict[str, Any]
    weights: bytes
    version: str
    python: str = ""  # the release that saved it, such as "3.11", where it says

    @classmethod
    def open(cls, source: Path) -> Checkpoint:
        found = find_checkpoint(source)
        assert found is not None
        with as_input_error(f"{found[0]} is damaged", "Copy or download it again."):
            files = _read_members(*found)
        settings = parse_json(files[_SETTINGS], f"`data` in {found[0]}")
        needed = ("policy_class", "observation_space", "action_space")
        if not isinstance(settings, dict) or not all(isinstance(settings.get(key), dict) for key in needed):
            raise InputError(f"{found[0]} lacks its policy class or spaces. Save the model again, with them.")
        version, system = (files.get(name, b"").decode(errors="replace") for name in (_VERSION, _SYSTEM))
        python = re.search(r"Python: (\d+\.\d+)", system)
        return cls(found[0], settings, files[_WEIGHTS], version.strip(), python[1] if python else "")

    def field(self, name: str, trust: bool = False) -> Any:
        """Read one setting from allowed parts only. With `trust`, a pickle that has others is run."""
        stored, origin = self.settings.get(name), f"{name} in {self.path}"
        if not (isinstance(stored, dict) and _PICKLED in stored):
            return _for_acting(stored)
        with as_input_error(f"{origin} cannot be read", "Copy or download the file again."):
            data = base64.b64decode(stored[_PICKLED])
            try:
                return revive(_for_acting(read_inert(data)), origin)
            except NotAllowed:
                check_bytecode(data, origin, self.python)
                if not trust:
                    raise
        loading = as_input_error(f"{origin} cannot be loaded", "What it names must be importable.")
        with loading, importable(Path.cwd(), self.path.resolve().parent):
            return _for_acting(pickle.loads(data))

    @property
    def algorithm(self) -> str:
        package = str(self.settings["policy_class"].get("__module__"))
        if {"model_class", "goal_selection_strategy"} <= self.settings.keys():  # a class of its own in 1.0
            return "HER"
        if "policy_delay" in self.settings and ".crossq." not in package:
            return "DDPG" if self.settings.get("target_noise_clip") == 0 else "TD3"
        by_package = (name for part, name in _BY_PACKAGE.items() if part in package)
        by_setting = (name for key, name in _BY_SETTING.items() if key in self.settings)
        return next(by_package, None) or ("off-policy" if self.is_off_policy else next(by_setting, "custom"))

    @property
    def is_off_policy(self) -> bool:
        return "buffer_size" in self.settings

    @cached_property
    def record(self) -> TrainingRecord:
        kept = {}
        for name in self.settings.keys() & _RECORDED:
            try:
                kept[name] = self.field(name)
            except InputError:  # such as an observation of a class of the user's own
                kept[name] = "unreadable"
        return TrainingRecord.of(kept, self.zoo.normalizes)

    @cached_property
    def zoo(self) -> ZooRun:
        return read_zoo_run(self.path)

    def facts(self) -> dict[str, str]:
        found = {"algorithm": self.algorithm, "saved by": self.version or "unknown"}
        found["steps trained"] = str(self.settings.get("num_timesteps"))
        with as_input_error(f"The spaces in {self.path} cannot be read", "Copy or download the file again."):
            for name in ("observation", "action"):
                found[name] = spaces.describe(read_space(self.field(f"{name}_space")))
        return found


def _for_acting(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: x for key, x in value.items() if key not in _UNUSED_IN_ACTING}


def _read_members(path: Path, prefix: str) -> dict[str, bytes]:
    names = (_SETTINGS, _WEIGHTS, _VERSION, _SYSTEM)
    if path.is_dir():
        for name in (_SETTINGS, _WEIGHTS):
            check_file(path / name)
        _check_size(path, (path / _SETTINGS).stat().st_size)
        return {name: (path / name).read_bytes() for name in names if (path / name).is_file()}
    with open_archive(path) as archive:
        _check_size(path, archive.getinfo(prefix + _SETTINGS).file_size)
        return {name: archive.read(prefix + name) for name in names if prefix + name in archive.namelist()}


def _check_size(path: Path, size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise InputError(f"`data` in {path} is over the limit of {MAX_JSON_BYTES:,} bytes.")
