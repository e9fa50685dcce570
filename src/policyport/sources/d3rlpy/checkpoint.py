"""Reading d3rlpy's files as plain data. `save` pickles weights and config; `save_model` writes weights."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError, as_input_error
from policyport.files.pickles import read_inert
from policyport.files.reading import head, parse_json
from policyport.files.torch_outline import torch_outline

CONFIG_FILE = "params.json"
_WHOLE = re.compile(rb"\x80.{1,24}torch.{1,24}PK\x03\x04", re.DOTALL)  # its first entry is a zip
_NETWORKS = ("q_funcs", "imitator", "transformer")  # every algorithm has one of these


@dataclass(frozen=True)
class Checkpoint:
    file: Path
    networks: dict[str, dict[str, Any]]  # state dicts, by d3rlpy's name for each network
    config: Any = None
    version: str = ""
    modules: dict[str, list[str]] = field(default_factory=dict)  # of each network, those without tensors too


def is_checkpoint(path: Path) -> bool:
    if path.is_dir():
        return bool(_epochs(path))
    return path.suffix == ".d3" or _is_whole(path) or _holds_networks(path)


def describe(path: Path) -> dict[str, str]:
    file = _file_in(path)
    if not _is_whole(file):
        return {"holds": "weights only, from save_model", "networks": ", ".join(_network_names(file))}
    _, config, version = _read_whole(file)
    with as_input_error(f"The config in {file} is not d3rlpy's", "Save the algorithm again."):
        parts = config["config"]["params"]
        return {
            "algorithm": str(config["config"]["type"]),
            **{key: str(config[key]) for key in ("observation_shape", "action_size")},
            **{key: str(part["type"]) for key, part in parts.items() if key.endswith("_scaler")},
            "version": version,
        }


def read(path: Path, trust: bool) -> Checkpoint:
    from policyport.sources.torch_weights import load_file, load_stream

    file = _file_in(path)
    if _is_whole(file):
        weights, config, version = _read_whole(file)
        saved = load_stream(io.BytesIO(weights), str(file), trust)
    else:
        _network_names(file)
        saved, config, version = load_file(file, trust), None, ""
    with as_input_error(f"{file} holds no weights of d3rlpy", "Save the algorithm again."):
        networks = {name: dict(part) for name, part in saved.items() if not name.endswith("optim")}
    modules = {name: list(getattr(saved[name], "_metadata", ())) for name in networks}
    return Checkpoint(file, networks, config, version, modules)


def _is_whole(file: Path) -> bool:
    return bool(_WHOLE.match(head(file, 64)))


def _holds_networks(file: Path) -> bool:
    outline = torch_outline(file)
    trains = any(str(name).endswith("optim") for name in outline)
    return trains and any("_encoder." in str(key) for name in _NETWORKS for key in outline.get(name, ()))


def _network_names(file: Path) -> list[str]:
    if not (outline := torch_outline(file)).keys() & set(_NETWORKS):
        raise InputError(
            f"{file} is damaged, or not a file from `save` or `save_model` of d3rlpy 2.1 or later. Copy it "
            "again. With an older release, write the policy with `save_policy`, and pass that file."
        )
    return [str(name) for name in outline if not str(name).endswith("optim")]


def _read_whole(file: Path) -> tuple[bytes, Any, str]:
    with as_input_error(f"{file} is truncated or damaged", "Copy or download it again."):
        saved = read_inert(file.read_bytes())
        return saved["torch"], parse_json(saved["config"], f"The config in {file}"), str(saved["version"])


def _epochs(folder: Path) -> dict[int, Path]:
    names = ((re.fullmatch(r"model_(\d+)\.d3", file.name), file) for file in folder.glob("model_*.d3"))
    return {int(name[1]): file for name, file in names if name}


def _file_in(path: Path) -> Path:
    return max(_epochs(path).items())[1] if path.is_dir() else path
