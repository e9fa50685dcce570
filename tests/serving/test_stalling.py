"""Clients that stall or crowd in meet a limit, and hold nothing for long."""

import socket
import threading
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from policyport.serving import bodies, local
from tests.serving.servers import HOST

pytestmark = pytest.mark.xdist_group("deploy")
HEAD = b"POST /v1/models/lstm:predict HTTP/1.1\r\nHost: test\r\nContent-Length: 900000\r\n\r\n"


@pytest.fixture
def connect(bundles, monkeypatch):
    """Runs a server with small limits in this process, and gives a function that sends it some bytes."""
    monkeypatch.setattr(local, "on_stop_signal", lambda stop: stops.append(stop))
    monkeypatch.setattr(bodies, "BODY_SECONDS", 1.5)
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 300_000)
    monkeypatch.setattr(local, "STALL_SECONDS", 1.5)
    monkeypatch.setattr(local, "MAX_CONNECTIONS", 3)
    stops = []
    server = local.LocalServer({"lstm": bundles("lstm")}, HOST, 0, "onnx")
    (thread := threading.Thread(target=server.run)).start()
    with ExitStack() as sockets:

        def send(data):
            address = (HOST, int(server.url.rpartition(":")[2]))
            client = sockets.enter_context(socket.create_connection(address, timeout=20))
            client.sendall(data)
            return client

        yield send
    stops[0]()
    thread.join()


def _status(client):
    (response := HTTPResponse(client)).begin()
    return response.status


def test_of_two_stalled_uploads_one_finds_no_room_and_one_runs_out_of_time(connect):
    clients = [connect(HEAD + b" " * 200_000) for _ in range(2)]
    assert sorted(map(_status, clients)) == [408, 503]
    assert _status(connect(HEAD + b" " * 200_000)) == 408  # so both gave their room back


def test_connections_are_limited_and_silent_ones_are_closed(connect):
    silent = [connect(b"GET /v2 HTTP/1.1\r\n") for _ in range(3)]
    assert _status(connect(b"")) == 503
    assert [client.recv(1) for client in silent] == [b""] * 3
    assert _status(connect(b"GET /v2 HTTP/1.1\r\nHost: test\r\n\r\n")) == 200
