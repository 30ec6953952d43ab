"""The addresses that the commands listen on and dial."""

import errno
import ipaddress
import socket

from engine.errors import LaunchError

BACKLOG = 4096  # trainers open hundreds of connections at once


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(f"port {port} is in use on {host}; choose another with --port") from None
        raise LaunchError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def local_endpoint(endpoint: str | None, flag: str) -> str:
    """Worker links are neither authenticated nor encrypted, so they must not leave this host."""
    scheme, _, address = (endpoint or "").partition("://")
    host, _, port = address.rpartition(":")
    if scheme == "ipc" and address:
        return f"ipc://{address}"
    if scheme != "tcp" or not port.isdecimal() or not 0 < int(port) < 65536:
        got = f", got {endpoint}" if endpoint else ""
        raise LaunchError(f"{flag} must be given as ipc://PATH or tcp://127.0.0.1:PORT{got}")
    host = "127.0.0.1" if host == "localhost" else host  # ZMQ binds to addresses, not names
    try:
        is_loopback = ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback:
        raise LaunchError(f"{flag} {endpoint} is not an IPv4 loopback address, and worker links are not encrypted")
    return f"tcp://{host}:{port}"
