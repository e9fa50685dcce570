"""Serving as Ray Serve replicas. This process reads the bundles, and sends them on when they change."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from policyport.contract.errors import as_input_error
from policyport.runtime.hardware import Hardware
from policyport.serving import GRACE_SECONDS, listen, on_stop_signal, url
from policyport.serving.metrics import Metrics
from policyport.serving.ray_connection import import_ray, joined, started
from policyport.serving.reloading import POLL_SECONDS, Reloader

APPLICATION = "policyport"

_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_REQUESTS_PER_REPLICA = 64


class RayServer:
    def __init__(
        self,
        folders: Mapping[str, Path],
        host: str,
        port: int,
        target: str,
        address: str | None,
        replicas: int,
        hardware: Hardware,
    ) -> None:
        self._ray = ray = import_ray(address)
        from policyport.serving.replicas import BundleFiles, ModelStore

        self._bundles: dict[str, BundleFiles] = {}

        def adopt(name: str, folder: Path) -> None:
            self._bundles[name] = BundleFiles.read(name, folder, target, hardware)

        self._metrics, self._stopping = Metrics({}), False
        self._reloader = Reloader(folders, target, adopt, self._metrics)
        self.provider_shares = {name: files.provider_share for name, files in self._bundles.items()}
        if address is None or port == 0:  # Ray is slow to report a port that is taken
            with listen(host, port) as listener:
                port = listener.getsockname()[1]
        self.url = url(host, port)
        with ExitStack() as undo:
            undo.enter_context(started(ray) if address is None else joined(ray, address))
            with as_input_error("Ray Serve cannot run the policies", "See the manual's page on serving."):
                self._store = ray.remote(ModelStore).options(num_cpus=0, max_restarts=-1).remote()
                self._update_store()
                # A local Ray is ours alone, and more replicas than cores must not wait forever for one.
                self._deploy(host, port, replicas, 0 if address is None else hardware.threads, undo)
            self._undo = undo.pop_all()
        on_stop_signal(lambda: setattr(self, "_stopping", True))

    def run(self) -> None:
        with self._undo:
            while not self._stopping:
                time.sleep(POLL_SECONDS)
                self._reloader.poll()
                with suppress(self._ray.exceptions.RayError):  # the store is restarting
                    self._update_store()

    def _update_store(self) -> None:
        """Send whatever the store lacks, which after its restart is everything."""
        held = self._ray.get(self._store.report.remote("driver", self._metrics.collect()))
        for name, files in self._bundles.items():
            if held.get(name) != files.sha256:
                self._ray.get(self._store.put.remote(name, files))

    def _deploy(self, host: str, port: int, replicas: int, cores: int, undo: ExitStack) -> None:
        from ray import serve

        from policyport.serving.replicas import replica_app

        store, names = self._store, list(self._bundles)
        deployment = serve.deployment(
            serve.ingress(lambda: replica_app(store, names))(),
            name="policies",
            num_replicas=replicas,
            max_ongoing_requests=_REQUESTS_PER_REPLICA,
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=GRACE_SECONDS,
            ray_actor_options={"num_cpus": cores},
            logging_config=_LOGGING,
        )
        logging.getLogger("ray.serve").disabled = True  # it narrates each step on our terminal
        if not serve.status().proxies:  # else Serve is running already, with its own host and port
            undo.callback(lambda: serve.status().applications or serve.shutdown())
            serve.start(http_options={"host": host, "port": port}, logging_config=_LOGGING)
        undo.callback(serve.delete, APPLICATION)
        serve.run(deployment.bind(), name=APPLICATION, route_prefix="/")
