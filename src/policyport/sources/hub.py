"""Checkpoints on the Hugging Face Hub. Only data is fetched, and never a repository's code."""

import glob
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from policyport.contract.errors import InputError, first_line
from policyport.sources.decision_transformer.folder import CONFIG_FILE, is_pretrained, read_config
from policyport.sources.lerobot import folder as lerobot

_ID = re.compile(r"(?P<owner>\w[\w-]*)/(?P<name>\w[\w.-]*)(@[\w./-]+)?")
_FILE_ENDING = re.compile(r"\.[a-z][a-z0-9]*$", re.IGNORECASE)  # but not the end of a version, as in v1.5
CHECKPOINT_SUFFIXES = (".zip", ".pt", ".pth", ".onnx", ".keras", ".h5", ".d3", ".cleanrl_model")
# SavedModels, and what goes with a checkpoint: a VecNormalize with its settings.
_COMPANIONS = ("*.pb", "*.pbtxt", "*variables/*", "*.pkl", "*.yml")


def is_hub_id(source: object) -> bool:
    """Say whether `source` reads as owner/name[@revision], and not as a mistyped path."""
    match = _ID.fullmatch(source) if isinstance(source, str) else None
    return bool(match and not Path(match["owner"]).exists() and not _FILE_ENDING.search(match["name"]))


def download(hub_id: str) -> Path:
    """Fetch a repository's checkpoints, and return their folder in Hugging Face's cache."""
    folder = _fetch(hub_id, CONFIG_FILE, f"checkpoints/*/{lerobot.SAVED}*/{CONFIG_FILE}")
    if saved := lerobot.find(folder):
        lerobot.read_config(saved, hub_id)  # refuses another type before its weights are fetched
        return _fetch(hub_id, *((saved.relative_to(folder) / name).as_posix() for name in lerobot.FILES))
    if not is_pretrained(folder):
        folder = _fetch(hub_id, *(f"*{suffix}" for suffix in CHECKPOINT_SUFFIXES), *_COMPANIONS)
        if data_files := set(_external_data(folder)):
            _fetch(hub_id, *map(glob.escape, data_files))
        return folder
    read_config(folder, hub_id)  # refuses another architecture before its weights are fetched
    folder = _fetch(hub_id, "model*.safetensors")
    return folder if any(folder.glob("model*.safetensors")) else _fetch(hub_id, "pytorch_model*.bin")


def _external_data(folder: Path) -> Iterator[str]:
    """Yield the paths in the repository at which its ONNX files say that their weights are."""
    for file in folder.rglob("*.onnx"):
        from policyport.frontends.onnx.reading import external_files

        with suppress(InputError):  # loading says what is wrong with the file
            for name in external_files(file):
                yield (file.parent.relative_to(folder) / name).as_posix()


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
        with ExitStack() as restore:
            if not utils.are_progress_bars_disabled():
                utils.disable_progress_bars()
                restore.callback(utils.enable_progress_bars)
            folder = snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns))
    except utils.RevisionNotFoundError as error:
        raise InputError(
            f"{repository} is on the Hugging Face Hub, but has no revision {revision or 'main'!r}. "
            "After the @, name one of its branches, tags or commits."
        ) from error
    except Exception as error:
        if isinstance(error, utils.HfHubHTTPError):  # the Hub answers alike for absent and private models
            fix = "Check the path or id. A private or gated model needs `hf auth login`."
        else:
            fix = "Check the path or id, and the connection. Offline, the cache must hold that revision."
        raise InputError(
            f"{missing}, and could not be downloaded from the Hugging Face Hub "
            f"({first_line(error, 160)}). {fix}"
        ) from error
    return Path(folder)
