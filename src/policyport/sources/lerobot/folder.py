"""The folders that LeRobot writes: one saved policy, or a whole run."""

from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.files.reading import read_json

CONFIG_FILE, TRAIN_CONFIG_FILE = "config.json", "train_config.json"
PREPROCESSOR_FILE, POSTPROCESSOR_FILE = "policy_preprocessor.json", "policy_postprocessor.json"
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
FILES = (CONFIG_FILE, TRAIN_CONFIG_FILE, "policy_preprocessor*", "policy_postprocessor*", *_WEIGHTS)
TYPES = {"act": "ACT", "diffusion": "Diffusion Policy", "vqbet": "VQ-BeT"}
SAVED, AVERAGED = "pretrained_model", "pretrained_model_ema"


def find(path: Path) -> Path | None:
    """Find the saved policy that `path` is, lies in or holds.

    Of a run, that is the last checkpoint, with the averaged weights if it has them: LeRobot evaluates and
    publishes those.
    """
    if not path.is_dir():
        places = [path.parent] if any(map(path.match, FILES)) else []
    else:
        checkpoints = path / "checkpoints" if (path / "checkpoints").is_dir() else path
        steps = sorted((x for x in checkpoints.iterdir() if x.name.isdecimal()), key=lambda x: -int(x.name))
        places = [
            path,
            *(x / name for x in (path, checkpoints / "last", *steps) for name in (AVERAGED, SAVED)),
        ]
    return next(filter(is_saved_policy, places), None)


def is_saved_policy(folder: Path) -> bool:
    config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else None
    return isinstance(config, dict) and (
        {"type", "input_features"} <= config.keys() or {"input_shapes", "output_shapes"} <= config.keys()
    )


def read_config(folder: Path, origin: str = "") -> dict[str, Any]:
    """Read the policy's config. Raises InputError for a policy that is not exported."""
    config, origin = read_json(folder / CONFIG_FILE), origin or str(folder)
    if "input_features" not in config:
        raise InputError(
            f"{origin} was saved by a LeRobot of 2024, whose config today's releases cannot read. Put its "
            "model.safetensors beside a config.json of the same policy from LeRobot 0.3 or later."
        )
    require_known_type(config["type"], origin)
    if config.get("use_peft"):
        raise InputError(f"{origin} holds only a PEFT adapter. Merge it into its policy, and save that.")
    return config


def require_known_type(name: Any, origin: str) -> None:
    if not isinstance(name, str) or name not in TYPES:
        raise InputError(
            f"{origin} is a LeRobot policy of the type {name!r}, which policyport does not export. It takes "
            f"{', '.join(TYPES)}."
        )


def weight_files(folder: Path) -> list[Path]:
    for pattern in _WEIGHTS:
        if files := sorted(folder.glob(pattern)):
            return files
    is_sharded = any(folder.glob("pytorch_model_fsdp*"))
    fix = "Join its shards with lerobot-convert-dcp." if is_sharded else f"Pass the whole {SAVED} folder."
    raise InputError(f"{folder} has a {CONFIG_FILE}, but no model.safetensors. {fix}")
