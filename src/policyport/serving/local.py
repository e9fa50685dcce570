"""Serving from this one process, with limits on its connections and on how long one may stall."""

import asyncio
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from policyport.runtime.hardware import ONE_CORE, Hardware
from policyport.serving import GRACE_SECONDS, listen, on_stop_signal, url
from policyport.serving.app import build_app
from policyport.serving.episodes import Episodes
from policyport.serving.issued_states import IssuedStates
from policyport.serving.metrics import Metrics
from policyport.serving.model import Model
from policyport.serving.reloading import POLL_SECONDS, Reloader

MAX_CONNECTIONS = 1000
STALL_SECONDS = 30.0
_IDLE_SECONDS = 90  # longer than load balancers keep a connection, so that they close it and we do not
_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\n"
    b"Retry-After: 1\r\nConnection: close\r\n\r\n"
    b'{"error": "The server has its limit of connections open. Try again."}'
)


class LimitedConnection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """Limits connections. uvicorn accepts any number, and waits for ever for headers or for a reader."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            transport.write(_FULL)
            transport.close()
        self._start_clock()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            self._start_clock()  # for headers, or for the rest of a body that was refused
        else:
            self._stop_clock()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_clock()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        super().connection_lost(exc)

    def _start_clock(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(STALL_SECONDS, self.transport.abort)

    def _stop_clock(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None


class LocalServer:
    def __init__(
        self, folders: Mapping[str, Path], host: str, port: int, target: str, hardware: Hardware = ONE_CORE
    ) -> None:
        models: dict[str, Model] = {}

        def adopt(name: str, folder: Path) -> None:
            models[name] = Model(name, folder, target, hardware)

        metrics = Metrics(models)
        self._reloader = Reloader(folders, target, adopt, metrics)
        self.provider_shares = {name: model.provider_share for name, model in models.items()}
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
        """Answer until SIGINT or SIGTERM, then finish the requests that are under way."""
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
