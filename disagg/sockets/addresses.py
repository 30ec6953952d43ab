"""From an endpoint's text to an address, and what is already there."""

import errno
import glob
import logging
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq

log = logging.getLogger(__name__)

_RETRY_SECONDS, _GREETING_SECONDS = 1.0, 0.5
_BINDING_SECONDS = 1.0  # a socket's file appears a moment before it listens


def host_and_port(endpoint: str) -> tuple[str, str]:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), port


def tcp_endpoint(address: str, port: str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def bindable(endpoint: str, own_host: str | None) -> str:
    """ZMQ binds to addresses, not names."""
    host, port = host_and_port(endpoint)
    address = _resolve(host)[1][0] if port != "*" else _resolve(own_host)[1][0] if own_host else facing(host)
    return tcp_endpoint(address, port)


def _resolve(host: str) -> tuple[int, Any]:
    found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, *_, address = min(found, key=lambda each: each[0])  # IPv4 first, as a dialer resolves a name
    return family, address


def facing(host: str) -> str:
    """Our address on the way to a host. This waits, since a container has no name until it starts."""
    has_warned = False
    while True:
        try:
            family, address = _resolve(host)
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # sends nothing: it only looks up the route
                return probe.getsockname()[0]
        except OSError as error:
            if not has_warned:
                log.warning("cannot reach %s (%s); still trying", host, error.strerror)
            has_warned = True
            time.sleep(_RETRY_SECONDS)


def refuse_if_taken(endpoint: str) -> None:
    """ZMQ would replace the socket file of a listener that is still alive."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.connect(endpoint.removeprefix("ipc://"))
        raise zmq.ZMQError(zmq.EADDRINUSE)


def remove_socket_file(endpoint: str) -> None:
    """ZMQ leaves it behind."""
    with suppress(OSError):
        if endpoint.startswith("ipc://") and (path := Path(endpoint.removeprefix("ipc://"))).is_socket():
            path.unlink()


def sweep_socket_files(prefix: str) -> None:
    """Those of `ipc://` endpoints that begin so, and whose processes were killed."""
    for path in glob.glob(glob.escape(prefix.removeprefix("ipc://")) + "*"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe, suppress(OSError):
            is_new = time.time() - Path(path).stat().st_mtime < _BINDING_SECONDS
            if not is_new and probe.connect_ex(path) == errno.ECONNREFUSED:
                remove_socket_file(f"ipc://{path}")


def greets(host: str, port: int) -> bool:
    """Whether ZMQ answers there. A port forwarder with nothing behind it fails handshakes just as a wrong key does."""
    with suppress(OSError), socket.create_connection((host, port), _GREETING_SECONDS) as probe:
        return probe.recv(1) == b"\xff"
    return False
