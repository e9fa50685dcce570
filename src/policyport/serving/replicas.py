"""What runs inside a Ray cluster: the replicas, and the actor from which they get their models."""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from prometheus_client import Metric
from ray import serve
from starlette.applications import Starlette
from starlette.exceptions import HTTPException

from policyport.bundle.reading import open_bundle
from policyport.contract.errors import first_line
from policyport.contract.manifest import MANIFEST_FILE, REPORT_FILE
from policyport.contract.targets import TARGETS
from policyport.runtime.hardware import Hardware, ProviderShare
from policyport.serving.app import build_app
from policyport.serving.issued_states import IssuedStates
from policyport.serving.metrics import Metrics, merged
from policyport.serving.model import Model
from policyport.serving.ray_connection import is_loopback, keep_grpc_on_loopback
from policyport.serving.reloading import POLL_SECONDS, log

_SILENT_SECONDS = 30  # after which a replica counts as gone
_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class BundleFiles:
    """The files of a bundle that one target needs, for machines that share no disk."""

    target: str
    hardware: Hardware
    provider_share: ProviderShare | None  # on the machine that read them
    sha256: str
    files: dict[str, bytes]

    @classmethod
    def read(cls, name: str, folder: Path, target: str, hardware: Hardware) -> BundleFiles:
        """Read a bundle's files. Refuse one that does not run here, before any replica sees it."""
        with open_bundle(folder) as bundle:  # held, so that what is loaded is what is read
            model = Model(name, folder, target, hardware)
            listed = bundle.files_under(TARGETS[target].path, REPORT_FILE)
            paths = (MANIFEST_FILE, *(path for path in listed if (bundle.folder / path).exists()))
            files = {path: (bundle.folder / path).read_bytes() for path in paths}
            return cls(target, hardware, model.provider_share, model.sha256, files)

    def load(self, name: str) -> Model:
        with tempfile.TemporaryDirectory(prefix="policyport-") as scratch:
            for path, content in self.files.items():
                Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, path).write_bytes(content)
            return Model(name, Path(scratch), self.target, self.hardware)


class ModelStore(IssuedStates):
    """Holds the newest bundles and everyone's metrics, and knows which policy gave out each state.

    Only a request to a policy with memory depends on it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._bundles: dict[str, BundleFiles] = {}
        self._reports: dict[str, tuple[float, list[Metric]]] = {}

    def put(self, name: str, files: BundleFiles) -> None:
        self._bundles[name] = files

    def get(self, name: str) -> BundleFiles:
        return self._bundles[name]

    def report(self, reporter: str, metrics: list[Metric]) -> dict[str, str]:
        """Take a process's metrics, and tell it the hash of each bundle."""
        now = time.monotonic()
        self._reports = {who: last for who, last in self._reports.items() if now - last[0] < _SILENT_SECONDS}
        self._reports[reporter] = (now, metrics)
        return {name: files.sha256 for name, files in self._bundles.items()}

    def metrics(self) -> dict[str, list[Metric]]:
        return {who: metrics for who, (_, metrics) in self._reports.items()}


class _Replica:
    def __init__(self, store: Any, names: list[str]) -> None:
        self._store, self._id = store, serve.get_replica_context().replica_id.unique_id
        self.models = {name: ray.get(store.get.remote(name)).load(name) for name in names}
        self.metrics = Metrics(self.models)
        self._tried = {name: model.sha256 for name, model in self.models.items()}

    def follow_store(self) -> None:
        while True:
            with suppress(ray.exceptions.RayError):  # the store is restarting, and the models still work
                self._update(ray.get(self._store.report.remote(self._id, self.metrics.collect())))
            time.sleep(POLL_SECONDS)

    def _update(self, newest: Mapping[str, str]) -> None:
        for name in [name for name, sha256 in newest.items() if sha256 != self._tried[name]]:
            files = ray.get(self._store.get.remote(name))
            self._tried[name] = files.sha256
            try:
                self.models[name] = files.load(name)
            except Exception as error:  # this machine may lack what the sender has
                log.warning("Still serving the earlier %s: %s", name, first_line(error))
                self.metrics.count_reload(name, "refused")

    def advance(self, name: str, policy: str, given: list[bytes], issued: list[bytes]) -> list[int]:
        """Ask the store: replicas switch at different times, and any may take an episode's next step."""
        try:
            return ray.get(self._store.advance.remote(name, policy, given, issued), timeout=_PATIENCE_SECONDS)
        except ray.exceptions.RayError as error:
            detail = "The server cannot tell just now which policy the state belongs to. Try again."
            raise HTTPException(503, detail, {"Retry-After": "1"}) from error

    def collect(self) -> list[Metric]:
        """Collect the metrics of all replicas, since a scrape reaches only one."""
        others = {}
        with suppress(ray.exceptions.RayError):
            self._store.report.remote(self._id, self.metrics.collect())  # so that no counter steps back
            others = ray.get(self._store.metrics.remote(), timeout=_PATIENCE_SECONDS)
        return merged(others or {self._id: self.metrics.collect()})


def replica_app(store: Any, names: list[str]) -> Starlette:
    if is_loopback(ray.util.get_node_ip_address()):
        keep_grpc_on_loopback()
    replica = _Replica(store, names)
    threading.Thread(target=replica.follow_store, name="reloader", daemon=True).start()
    return build_app(replica.models, replica.metrics, replica.advance, replica)
