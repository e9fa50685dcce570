"""The policy server, and what both kinds of it need: their models' names, a port, and a signal to stop.

`app` routes a request, `bodies` reads it within the limits, `open_inference` or `tf_serving` turns it into
arrays, and a `Model` acts on them. `local` runs the app in this process, where `episodes` can keep a client's
state, and `on_ray` runs it as Ray Serve replicas.
"""

import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from policyport.bundle.reading import bundle_folder, check_model_name
from policyport.contract.errors import InputError, as_input_error
from policyport.extras import require
from policyport.files.reading import PathLike

GRACE_SECONDS = 20  # for requests that are under way when the server is told to stop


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


def listen(host: str, port: int) -> socket.socket:
    with as_input_error(f"Cannot listen on {url(host, port)}", "Choose another --port or --host."):
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def on_stop_signal(stop: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: stop())
