"""Joining a Ray cluster, or starting a private one that talks to nothing outside this machine."""

import logging
import os
import pkgutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from policyport.contract.errors import InputError, as_input_error
from policyport.extras import require
from policyport.frontends.patches import Patch, patched

_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 2**28  # by default Ray takes a third of the memory; larger models spill to disk
_CONNECT_SECONDS = 10
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}
# Despite its name, this works on Linux too. Unless it is 0, Ray replaces 127.0.0.1 by the address that it
# finds by probing a public one, and listens on every interface.
_ONE_MACHINE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_GRPC_SERVER, _ADD_PORT = "grpc.aio._server:Server", ("add_insecure_port", "add_secure_port")
_TESTED_RAY = 'Serve without Ray, or install the release that was tested: pip install "ray[serve]==2.61.*"'


def import_ray(address: str | None) -> ModuleType:
    """Import Ray after making the settings that it reads then, and hands to the processes that it starts."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ[_ONE_MACHINE] = "0"
        # Ray runs its workers at a low priority, so any other busy process would starve the replicas.
        os.environ.setdefault("RAY_worker_niceness", "0")
        # Serve kills a proxy that needs more than a few seconds to answer, as one does on a busy machine.
        for check in ("READY", "HEALTH"):
            os.environ.setdefault(f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S", "120")
    elif is_loopback(_endpoint(address)[0]):
        os.environ.setdefault(_ONE_MACHINE, "0")
    require("ray.serve", "ray")
    return require("ray", "ray")


def is_loopback(host: str | None) -> bool:
    return host in (_LOOPBACK, "localhost", "::1")


def keep_grpc_on_loopback() -> None:
    """Patch gRPC, which in each replica would listen on every interface. Ray has no setting for that."""
    for method in _ADD_PORT:
        setattr(_private(_GRPC_SERVER), method, _on_loopback(_private(f"{_GRPC_SERVER}.{method}")))


def _on_loopback(add_port: Callable[..., int]) -> Callable[..., int]:
    def add_local_port(server: Any, address: str, *args: Any, **kwargs: Any) -> int:
        return add_port(server, f"{_LOOPBACK}:{address.rpartition(':')[2]}", *args, **kwargs)

    return add_local_port


def _private(name: str) -> Any:
    """Find a name that any release of Ray or gRPC may drop. Going on without it would open ports."""
    with as_input_error(f"This Ray cannot be kept on loopback, because {name} is gone", _TESTED_RAY):
        return pkgutil.resolve_name(name)


def _require_private_names() -> None:
    """Refuse, before any process starts, a Ray on which a patch or a setting would do nothing."""
    for method in _ADD_PORT:
        _private(f"{_GRPC_SERVER}.{method}")
    _private("ray._private.node:Node.start_api_server")
    if _private("ray._private.ray_constants:ENABLE_RAY_CLUSTER"):
        raise InputError(f"This Ray cannot be kept on loopback: it ignores {_ONE_MACHINE}=0. {_TESTED_RAY}")


def _endpoint(address: str) -> tuple[str | None, int | None]:
    with as_input_error(f"{address!r} is not a Ray address", "Give HOST:PORT, or auto."):
        parts = urlsplit(f"//{address.rpartition('://')[2]}")
        return parts.hostname, parts.port


@contextmanager
def joined(ray: ModuleType, address: str) -> Iterator[None]:
    with as_input_error(f"Cannot join the Ray cluster at {address}", "Check --ray-address."):
        host, port = _endpoint(address)
        if port is not None:  # Ray itself would go on trying for minutes
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
        ray.init(address, **_QUIET)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def started(ray: ModuleType) -> Iterator[str]:
    """Start a new Ray in a temporary folder, which ends with the block. Yield its address."""
    _require_private_names()
    with tempfile.TemporaryDirectory(prefix="ray-", dir=_short_temp(), ignore_cleanup_errors=True) as folder:
        try:
            # With the dashboard off, Ray still starts its server for the usage statistics alone, and that
            # asks cloud metadata addresses where it is running, also when the statistics are off.
            with (
                as_input_error("Cannot start a local Ray", "Serve without --ray, or pass --ray-address."),
                patched(Patch(ray._private.node.Node, "start_api_server", lambda *_, **__: None)),
            ):
                context = ray.init(
                    "local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _node_ip_address=_LOOPBACK,
                    _temp_dir=folder,
                    **_QUIET,
                )
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()


def _short_temp() -> str:
    # Ray's sockets lie some 70 characters below its folder, and a socket's path may have 103.
    usual = tempfile.gettempdir()
    return usual if len(usual) <= 20 or os.name == "nt" else "/tmp"
