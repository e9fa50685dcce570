"""Which policy a bundle holds, and which checkpoint it came from."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from policyport.bundle.reading import is_bundle
from policyport.files.reading import sha256
from policyport.targets.base import PolicyGraph


def with_id(policy: PolicyGraph) -> PolicyGraph:
    """Name the policy by its signature, its controller's settings, and its graph's ops and weights."""
    manifest = policy.manifest
    described = [manifest.signature.to_json(), manifest.controller and manifest.controller.to_json()]
    digest = hashlib.sha256(json.dumps(described).encode())
    places: dict[ir.Value | None, int] = {value: at for at, value in enumerate(policy.onnx.graph.inputs)}
    for node in policy.onnx.graph.all_nodes():
        attributes = [x for x in node.attributes.values() if x.type is not ir.AttributeType.GRAPH]
        tensors = [x.value for x in attributes if x.type is ir.AttributeType.TENSOR]
        tensors += [x.const_value for x in node.inputs if x and x.const_value is not None and x not in places]
        wiring = [places.setdefault(value, len(places)) for value in (*node.inputs, *node.outputs)]
        plain = sorted((x.name, str(x.value)) for x in attributes if x.type is not ir.AttributeType.TENSOR)
        digest.update(repr((node.op_type, wiring, plain)).encode())
        for tensor in tensors:
            digest.update(np.ascontiguousarray(tensor.numpy()).tobytes())
    # The letters keep a spreadsheet from taking it for a number.
    return replace(policy, manifest=replace(manifest, id=f"pp-{digest.hexdigest()[:16]}"))


def checkpoint_sha256(source: Path, file_name: str) -> str:
    """Hash a file, or the one in a folder that was read. Any other folder gets the hash of all its files."""
    if source.is_file():
        return sha256(source)
    files = sorted(_files_in(source))
    if len(read := [path for path in files if path.name == file_name]) == 1:
        return sha256(read[0])
    listing = "".join(f"{sha256(path)}  {path.relative_to(source).as_posix()}\n" for path in files)
    return hashlib.sha256(listing.encode(errors="replace")).hexdigest()


def _files_in(folder: Path) -> Iterator[Path]:
    """Leave out what is hidden, and earlier exports."""
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not is_bundle(path):
            yield from _files_in(path)
