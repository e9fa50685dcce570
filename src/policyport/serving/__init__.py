"""The policy server.

`app` routes a request, `bodies` reads it within the limits, `open_inference` or `tf_serving` turns it into
arrays, and a `Model` acts on them. `local` runs the app in this process, where `episodes` can keep a client's
state, and `on_ray` runs it as Ray Serve replicas.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from policyport.bundle.reading import bundle_folder, check_model_name
from policyport.contract.errors import InputError
from policyport.extras import require
from policyport.files.reading import PathLike


def named_folders(bundles: Sequence[PathLike]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for folder in map(bundle_folder, bundles):
        name = check_model_name(folder.name, "Rename the bundle's folder.")
        if folders.setdefault(name, folder) != folder:
            raise InputError(
                f"{folders[name]} and {folder} would both be served as {name!r}. "
                "Rename one, or serve it through a link with another name."
            )
    return folders


def require_libraries() -> None:
    for module in ("starlette", "uvicorn", "orjson", "pydantic_core", "prometheus_client"):
        require(module, "serve")
