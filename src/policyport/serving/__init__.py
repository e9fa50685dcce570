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


class Server(Protocol):
    """A server whose models are loaded and whose port is open."""

    url: str

    def run(self) -> None:
        """Answer until SIGINT or SIGTERM, then finish the requests that are under way."""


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


def start_local(bundles: Sequence[PathLike], host: str, port: int, target: str) -> Server:
    _require_libraries()
    from policyport.serving.local import LocalServer

    return LocalServer(named_folders(bundles), host, port, target)


def start_on_ray(
    bundles: Sequence[PathLike], host: str, port: int, target: str, address: str | None, replicas: int
) -> Server:
    _require_libraries()
    from policyport.serving.on_ray import RayServer

    return RayServer(named_folders(bundles), host, port, target, address, replicas)


def _require_libraries() -> None:
    for module in ("starlette", "uvicorn", "orjson", "pydantic_core", "prometheus_client"):
        require(module, "serve")
