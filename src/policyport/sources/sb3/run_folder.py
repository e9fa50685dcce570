"""What lies near a checkpoint: its VecNormalize, and the RL Zoo's config, which the zip does not record."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.records import from_plain
from policyport.environments.wrappers import NEUTRAL
from policyport.files.reading import head
from policyport.files.slips import meant_by
from policyport.files.yaml_files import line_of, read_yaml

RENAMED = {"GrayScaleObservation": "GrayscaleObservation"}
_CONFIG = "config.yml"
_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "normalize")
_FROM_CALLBACK = re.compile(r"(.*)_(\d+)_steps")  # how CheckpointCallback names its files
Named = tuple[str, Any]  # a class's dotted name, and its arguments


@dataclass(frozen=True)
class ZooRun:
    frames: int = 1  # in its VecFrameStack
    env_wrappers: tuple[Named, ...] = ()
    vec_env_wrappers: tuple[Named, ...] = ()
    normalizes: bool | None = None  # None where the config does not say, or normalises only rewards
    config: Path | None = None

    @property
    def wrappers(self) -> list[str]:
        """Name the classes of those that may change observations or actions, as they are called today."""
        names = (name.rpartition(".")[2] for name, _ in (*self.env_wrappers, *self.vec_env_wrappers))
        return [RENAMED.get(name, name) for name in names if name not in NEUTRAL]


def zoo_folders(folder: Path) -> list[Path]:
    """Find the folders, named after the environment, in which the Zoo keeps a run's settings."""
    found = (path.parent for name in (_CONFIG, "args.yml") for path in folder.glob(f"*/{name}"))
    return [place for place in dict.fromkeys(found) if not any(place.glob("*.zip"))]


def read_zoo_run(checkpoint: Path) -> ZooRun:
    config = _config_of(checkpoint)
    if config is None:
        return ZooRun()
    with as_input_error(f"{config} is not a config of the RL Zoo", "Correct it, or move it away."):
        settings = _settings(read_yaml(config))
        for key in settings:
            if meant := meant_by(str(key), _KEYS, settings):
                raise InputError(
                    f"{key} in {config}{line_of(settings, key)} is unknown. Is it {meant}? Correct it."
                )
        single, vector = (_named(settings.get(key)) for key in ("env_wrapper", "vec_env_wrapper"))
        frames = from_plain(settings.get("frame_stack") or 1, int)
        # The Zoo's default is not to normalise. Anyone's config may be silent because the script decides.
        is_the_zoos = _is_the_zoos(config) or single or vector
        normalizes = _normalizes(settings.get("normalize", False if is_the_zoos else None))
        return ZooRun(max(frames, 1), single, vector, normalizes, config)


def _is_the_zoos(config: Path | None) -> bool:
    return config is not None and config.with_name("args.yml").is_file()


def _settings(data: Any) -> dict[str, Any]:
    """Read a dict, or the Zoo's OrderedDict, which YAML holds as a call on the list of its pairs."""
    if isinstance(data, dict):
        return data.get("dictitems", data)
    is_call = isinstance(data, list) and len(data) == 1 and not any(isinstance(x, str) for x in data[0])
    return dict(data[0] if is_call else data) if isinstance(data, list) else {}


def _named(wrappers: Any) -> tuple[Named, ...]:
    """List the wrappers of a config, where each is a dotted name or a dict from one to its arguments."""
    pairs: list[tuple[Any, Any]] = []
    for entry in wrappers if isinstance(wrappers, list) else [wrappers]:
        pairs += entry.items() if isinstance(entry, dict) else [(entry, None)]
    return tuple((name if isinstance(name, str) else "an unnamed wrapper", x) for name, x in pairs if name)


def zoo_arguments(config: Path) -> dict[str, Any]:
    """Read what the run was started with, such as its `env`, from the file beside its config."""
    path = config.with_name("args.yml")
    with as_input_error(f"{path} does not hold the arguments of an RL Zoo run", "Correct it, or pass --env."):
        return _settings(read_yaml(path)) if path.is_file() else {}


def _normalizes(setting: Any) -> bool | None:
    """Read `normalize`, which is a flag, the arguments of VecNormalize, or Python text for those."""
    if isinstance(setting, str) and setting.strip():
        setting = _parsed(ast.parse(setting.strip(), mode="eval").body)
    if isinstance(setting, dict):  # whose statistics file says the rest, where there is one
        return True if setting.get("norm_obs", True) else None
    return None if setting is None else bool(setting)


def _parsed(node: ast.expr) -> Any:
    """Read a literal, or only the `norm_obs` of a dict, whose other values may be any expression."""
    pairs: list[tuple[Any, ast.expr]]
    if isinstance(node, ast.Call):
        pairs = [(x.arg, x.value) for x in node.keywords]
    elif isinstance(node, ast.Dict):
        pairs = [(key and ast.literal_eval(key), x) for key, x in zip(node.keys, node.values, strict=True)]
    else:
        return ast.literal_eval(node)
    return {key: ast.literal_eval(value) for key, value in pairs if key == "norm_obs"}


def _config_of(checkpoint: Path) -> Path | None:
    """Find the config. On the Hugging Face Hub it lies beside the zip, and counts if that is alone."""
    folder, runs = checkpoint.parent, zoo_folders(checkpoint.parent)
    places = [folder / checkpoint.name.removesuffix(".zip")]
    if checkpoint.stem == "best_model" and len(runs) == 1:
        places += runs
    if len(list(folder.glob("*.zip"))) == 1:
        places.append(folder)
    return next((place / _CONFIG for place in places if (place / _CONFIG).is_file()), None)


def normalizer_candidates(checkpoint: Path) -> list[Path]:
    """List the files near `checkpoint` that may be its normaliser."""
    folder, stem = checkpoint.parent, checkpoint.name.removesuffix(".zip")
    if step := _FROM_CALLBACK.fullmatch(stem):
        own = folder / f"{step[1]}_vecnormalize_{step[2]}_steps.pkl"
        if own.is_file():
            return [own]
    places = dict.fromkeys([folder, folder / stem, *zoo_folders(folder)])
    others = [path.stem for path in folder.glob("*.zip") if not stem.startswith(path.stem)]
    files = (path for place in places for path in sorted(place.glob("*.pkl")) if path.is_file())
    return [path for path in files if _looks_right(path) and not _is_anothers(path, stem, others)]


def is_named_for(path: Path, checkpoint: Path) -> bool:
    """Say whether a candidate's place or name ties it to `checkpoint`, as SB3's tools save them."""
    stem = checkpoint.name.removesuffix(".zip")
    is_zoo_run = path.parent != checkpoint.parent or _is_the_zoos(_config_of(checkpoint))
    is_same_step = _FROM_CALLBACK.fullmatch(path.stem) is not None  # those of other steps are no candidates
    return is_zoo_run or is_same_step or re.match(rf"{re.escape(stem)}[-_.]", path.name) is not None


def _looks_right(path: Path) -> bool:
    return bool(re.search(r"vec.?norm", path.name, re.IGNORECASE)) or b"VecNormalize" in head(path, 128)


def _is_anothers(path: Path, stem: str, others: list[str]) -> bool:
    if _FROM_CALLBACK.fullmatch(path.stem):
        return True
    named_after = [name for name in (stem, *others) if re.match(rf"{re.escape(name)}[-_.]", path.name)]
    return bool(named_after) and max(named_after, key=len) != stem
