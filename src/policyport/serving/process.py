"""What every server needs from its operating system: a port, and word of when to stop."""

import signal
import socket
from collections.abc import Callable

from policyport.contract.errors import as_input_error

GRACE_SECONDS = 20  # for requests that are under way when the server is told to stop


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
