"""Keeping the exporting machine's folders and user out of manifests and of what is made from a bundle."""

import getpass
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from policyport.bundle.reading import Bundle
from policyport.contract.errors import as_input_error
from policyport.contract.manifest import MANIFEST_FILE, Manifest
from policyport.contract.targets import ONNX
from policyport.files.paths import folder_spans, record_without_folders
from policyport.files.reading import read_json, sha256

# Callers go by these, so they stay as the policy has them.
_INTERFACE = ("signature", "observation_space", "action_space", "constant_outputs", "controller", "files")
_NAMES_A_PERSON = re.compile("user|author|owner|creat|export|host", re.IGNORECASE)
_SHORTEST = 8  # bytes. Fewer could turn up among the weights by chance.
_ONLY_NUMBERS = (".npz", ".bin")
_C_FILES = (".c", ".h")
_IN_A_COMMENT = re.compile(rb"(?<=/\*).*?(?=\*/)", re.DOTALL)


def manifest_without_folders(manifest: Manifest) -> Manifest:
    names = [x.name for x in fields(manifest) if x.name not in (*_INTERFACE, "training")]
    described = {name: record_without_folders(getattr(manifest, name)) for name in names}
    metadata = {key: x for key, x in described.pop("metadata").items() if not _names_the_user(key, x)}
    return replace(manifest, **described, metadata=metadata)


def _names_the_user(key: str, text: str) -> bool:
    with suppress(OSError, KeyError, ImportError):  # an account may have no name
        return bool(_NAMES_A_PERSON.search(key) and re.search(rf"\b{re.escape(getpass.getuser())}\b", text))
    return False


def folders_in(bundle: Bundle) -> tuple[str, ...]:
    """List the folders that a stored bundle's model files hold. All are made from these two files."""
    bundle.check(ONNX.path)
    described = {key: x for key, x in bundle.manifest.to_json().items() if key not in _INTERFACE}
    in_graph = _folders_in_graph(bundle.folder / ONNX.path, bundle.manifest.files[ONNX.path])
    return tuple(sorted(_folders(described) | in_graph, key=lambda folder: (-len(folder), folder)))


def overwrite_folders(file: Path, folders: Sequence[str]) -> None:
    """Write over each of `folders` in a copy of a bundle's file.

    No length changes, so a file of any format stays valid and keeps its weights, in lower precision too.
    In C only comments change: the folders come from the bundle, and must not alter code that was trusted.
    """
    if not folders or file.suffix in _ONLY_NUMBERS:
        return
    # Numbered, so that names that differed still do. A digest would confirm a guess at the user's name.
    covers = {
        spelling: f"dir{number}".encode().ljust(len(spelling), b"_")
        for number, folder in enumerate(folders)
        for spelling in _spellings(folder, file.suffix)
    }

    def overwritten(content: bytes) -> bytes:
        for spelling, cover in covers.items():
            content = content.replace(spelling, cover)
        return content

    if file.suffix in _C_FILES:
        file.write_bytes(_IN_A_COMMENT.sub(lambda found: overwritten(found[0]), file.read_bytes()))
    else:
        file.write_bytes(overwritten(file.read_bytes()))


@contextmanager
def free_of_folders(bundle: Bundle) -> Iterator[Bundle]:
    """Give `bundle` itself, or a temporary copy without its folders if it holds any."""
    if not (folders := folders_in(bundle)):
        yield bundle
        return
    bundle.check()
    with tempfile.TemporaryDirectory(prefix="policyport-") as scratch:
        copy, names = Path(scratch), [*bundle.manifest.files, MANIFEST_FILE]
        bundle.copy(names, copy)
        for name in names:
            overwrite_folders(copy / name, folders)
        manifest = Manifest.from_json(read_json(copy / MANIFEST_FILE))
        yield Bundle(copy, replace(manifest, files={name: sha256(copy / name) for name in manifest.files}))


@lru_cache(maxsize=1)
def _folders_in_graph(file: Path, checked_hash: str) -> frozenset[str]:
    with as_input_error(f"{file} is not an ONNX file", "Export the policy again."):
        model = onnx.load_model_from_string(file.read_bytes())
    return _folders([model.doc_string, model.graph])


def _folders(value: Any) -> frozenset[str]:
    return frozenset(text[start:stop] for text in set(_texts(value)) for start, stop in folder_spans(text))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, onnx.TensorProto):
        yield from _texts([value.name, value.doc_string, *value.metadata_props])
    elif isinstance(value, Message):
        yield from _texts([x if isinstance(x, (str, Message)) else list(x) for x in _text_fields(value)])
    elif isinstance(value, (dict, list, tuple)):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _texts(part)


def _text_fields(message: Message) -> list[Any]:
    return [x for field, x in message.ListFields() if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE)]


def _spellings(folder: str, suffix: str) -> list[bytes]:
    texts = [folder, json.dumps(folder)[1:-1], folder.lstrip("/")]
    if suffix == ".pb":  # TensorFlow takes only identifiers for names
        texts.append(re.sub(r"[^A-Za-z0-9]+", "_", folder).lstrip("_"))
    if suffix in _C_FILES:  # a comment holds the end of a long name, in ASCII
        texts += [re.sub(r"[^ -~]|[*?\\]", "_", folder[start:]) for start in range(len(folder))]
    is_path = re.compile(r"[/\\_]").search
    return [text.encode() for text in texts if len(text) >= _SHORTEST and is_path(text)]
