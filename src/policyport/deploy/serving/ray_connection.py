"""Joining a Ray cluster, or starting a private one that talks to nothing outside this machine."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from urllib.parse import urlsplit

from policyport.contract.errors import as_input_error
from policyport.extras import require
from policyport.frontends.patches import Patch, patched

_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 2**28  # by default Ray takes a third of the memory; larger models spill to disk
_CONNECT_SECONDS = 10
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}


def import_ray(address: str | None) -> ModuleType:
    """Ray reads these settings when it is first imported, and hands them to the processes that it starts."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this works on Linux too. Without it Ray replaces 127.0.0.1 by the address that it
    # finds by probing a public one, and listens on every interface.
    one_machine = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    if address is None:
        os.environ[one_machine] = "0"
        # Ray runs its workers at a low priority, so any other busy process would starve the replicas.
        os.environ.setdefault("RAY_worker_niceness", "0")
        # Serve kills a proxy that needs more than a few seconds to answer, as one does on a busy machine.
        for check in ("READY", "HEALTH"):
            os.environ.setdefault(f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S", "120")
    elif is_loopback(_endpoint(address)[0]):
        os.environ.setdefault(one_machine, "0")
    require("ray.serve", "ray")
    return require("ray", "ray")


def is_loopback(host: str | None) -> bool:
    return host in (_LOOPBACK, "localhost", "::1")


def keep_grpc_on_loopback() -> None:
    """Each replica opens a gRPC port on every interface, whatever its node's address. Ray has no setting."""
    server = require("grpc.aio._server", "ray").Server
    add_port = server.add_insecure_port
    server.add_insecure_port = lambda self, address: add_port(self, address.replace("[::]", _LOOPBACK))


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
    """A new Ray in a temporary folder, which ends with the block. Gives its address."""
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
    """Ray's sockets lie some 70 characters below its folder, and a socket's path may have 103."""
    usual = tempfile.gettempdir()
    return usual if len(usual) <= 20 or os.name == "nt" else "/tmp"
