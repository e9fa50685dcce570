"""Serving from this one process."""

import threading
from collections.abc import Mapping
from pathlib import Path

import uvicorn

from policyport.serving.app import build_app
from policyport.serving.connections import LimitedConnection
from policyport.serving.episodes import Episodes
from policyport.serving.issued_states import IssuedStates
from policyport.serving.metrics import Metrics
from policyport.serving.model import Model
from policyport.serving.process import GRACE_SECONDS, listen, on_stop_signal, url
from policyport.serving.reloading import POLL_SECONDS, Reloader

_IDLE_SECONDS = 90  # longer than load balancers keep a connection, so that they close it and we do not


class LocalServer:
    def __init__(self, folders: Mapping[str, Path], host: str, port: int, target: str) -> None:
        models: dict[str, Model] = {}

        def adopt(name: str, folder: Path) -> None:
            models[name] = Model(name, folder, target)

        metrics = Metrics(models)
        self._reloader = Reloader(folders, target, adopt, metrics)
        self._listener = listen(host, port)
        self.url = url(host, self._listener.getsockname()[1])
        config = uvicorn.Config(
            build_app(models, metrics, IssuedStates().advance, episodes=Episodes()),
            http=LimitedConnection,
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._stopped = threading.Event()
        # uvicorn raises the signal again once it has stopped, which by default would end in a failure status.
        on_stop_signal(lambda: setattr(self._server, "should_exit", True))

    def run(self) -> None:
        watcher = threading.Thread(target=self._watch, name="reloader")
        watcher.start()
        try:
            self._server.run([self._listener])
        finally:
            self._stopped.set()
            watcher.join()

    def _watch(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            self._reloader.poll()
