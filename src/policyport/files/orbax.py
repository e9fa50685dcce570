"""Reading a tree of arrays from an Orbax checkpoint folder, with TensorStore and no JAX."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_TENSOR_ELEMENTS
from policyport.extras import require
from policyport.files.reading import check_file, read_json

METADATA = "_METADATA"
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


def read_tree(folder: Path) -> dict[str, Any]:
    """Give nested dicts of numpy arrays. A sequence is a dict by its indices as text, in their order."""
    tensorstore, metadata = require("tensorstore", "orbax"), read_json(folder / METADATA)
    for file in folder.rglob("*"):
        if file.is_file() and file.stat().st_size:
            check_file(file)  # any of them may be a Git LFS pointer
    tree: dict[str, Any] = {}
    for entry in metadata["tree_metadata"].values():
        if entry["value_metadata"]["value_type"] not in _ARRAYS:
            continue
        keys = [str(part["key"]) for part in entry["key_metadata"]]
        array = tensorstore.open(_spec(folder, ".".join(keys), metadata), read=True).result()
        if math.prod(array.shape) > MAX_TENSOR_ELEMENTS:
            raise InputError(f"An array in {folder} is over the limit of {MAX_TENSOR_ELEMENTS:,} elements.")
        parent = functools.reduce(lambda node, key: node.setdefault(key, {}), keys[:-1], tree)
        parent[keys[-1]] = array.read().result()
    return dict(sorted(tree.items()))


def _spec(folder: Path, name: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    files = {"driver": "file", "path": f"{folder.absolute().as_posix()}/"}
    is_database = metadata.get("use_ocdbt", (folder / "manifest.ocdbt").exists())
    return {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": {"driver": "ocdbt", "base": files} if is_database else files,
        "path": name,  # TensorStore refuses one that leaves the folder
        # A chunk that was lost would otherwise read as zeros.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value", False),
    }
