"""The folder that save_pretrained writes."""

from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.files.reading import read_json

CONFIG_FILE = "config.json"
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")


def is_pretrained(path: Path) -> bool:
    """Say whether `path` is a folder from save_pretrained, or its configuration or weights."""
    if not path.is_dir() and not any(map(path.match, (CONFIG_FILE, *_WEIGHTS))):
        return False
    file = _folder(path) / CONFIG_FILE
    config = read_json(file) if file.is_file() else None
    return isinstance(config, dict) and "model_type" in config


def read_config(path: Path, origin: str = "") -> dict[str, Any]:
    config = read_json(_folder(path) / CONFIG_FILE)
    if config["model_type"] != "decision_transformer":
        raise other_architecture(f"{origin or path} holds a model of the type {config['model_type']!r}")
    return config


def other_architecture(what: str) -> InputError:
    return InputError(
        f"{what}, not a Decision Transformer. Pass a DecisionTransformerModel, its folder or its hub id. Any "
        "other network goes in a torch.nn.Module whose forward takes the observation and returns the action."
    )


def weight_files(path: Path) -> list[Path]:
    for pattern in _WEIGHTS:
        if files := sorted(_folder(path).glob(pattern)):
            return files
    raise InputError(
        f"{_folder(path)} has a {CONFIG_FILE}, but no model.safetensors or pytorch_model.bin. "
        "Pass the whole folder that save_pretrained wrote."
    )


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent
