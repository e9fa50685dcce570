"""Checkpoints on the Hugging Face Hub. Only data is fetched, and never a repository's code."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError, first_line
from policyport.sources.decision_transformer.folder import CONFIG_FILE, is_pretrained, read_config

_ID = re.compile(r"(?P<owner>\w[\w-]*)/(?P<name>\w[\w.-]*)(@[\w./-]+)?")
_FILE_ENDING = re.compile(r"\.[a-z][a-z0-9]*$", re.IGNORECASE)  # but not the end of a version, as in v1.5
CHECKPOINT_SUFFIXES = (".zip", ".pt", ".pth", ".onnx", ".keras", ".h5", ".d3", ".cleanrl_model")
# SavedModels, and what goes with a checkpoint: external data, and a VecNormalize with its settings.
_COMPANIONS = ("*.pb", "*.pbtxt", "*variables/*", "*.onnx[._]data", "*.pkl", "*.yml")


def is_hub_id(source: object) -> bool:
    """Whether `source` reads as owner/name[@revision], and not as a mistyped path."""
    match = _ID.fullmatch(source) if isinstance(source, str) else None
    return bool(match and not Path(match["owner"]).exists() and not _FILE_ENDING.search(match["name"]))


def download(hub_id: str) -> Path:
    """The folder in Hugging Face's cache that holds the repository's checkpoints."""
    folder = _fetch(hub_id, CONFIG_FILE)
    if not is_pretrained(folder):
        return _fetch(hub_id, *(f"*{suffix}" for suffix in CHECKPOINT_SUFFIXES), *_COMPANIONS)
    read_config(folder, hub_id)  # refuses another architecture before its weights are fetched
    folder = _fetch(hub_id, "model*.safetensors")
    return folder if any(folder.glob("model*.safetensors")) else _fetch(hub_id, "pytorch_model*.bin")


def _fetch(hub_id: str, *patterns: str) -> Path:
    missing = f"{hub_id} does not exist as a file or folder"
    try:
        from huggingface_hub import snapshot_download, utils
    except ImportError:
        raise InputError(
            f"{missing}. Check the path. If it is a Hugging Face id, first: pip install huggingface_hub"
        ) from None
    repository, _, revision = hub_id.partition("@")
    try:
        with _no_progress_bars(utils):
            folder = snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns))
    except Exception as error:
        raise InputError(
            f"{missing}, and could not be downloaded from the Hugging Face Hub ({first_line(error, 160)}). "
            "Check the path or id and the connection. A private model needs `hf auth login`."
        ) from error
    return Path(folder)


def _no_progress_bars(utils: Any) -> ExitStack:
    restore = ExitStack()
    if not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
        restore.callback(utils.enable_progress_bars)
    return restore
