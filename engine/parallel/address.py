"""The address at which a group meets. A parent process settles it without importing torch."""

import socket
from dataclasses import dataclass

from engine.errors import LaunchError


@dataclass(frozen=True)
class RendezvousAddress:
    host: str
    port: int
    spans_hosts: bool = False
    listener: int | None = None  # the descriptor of a socket at that address, for the rank that serves the store
    prefix: str = "baton"  # of its keys, in a store that outlives the group


def listen_for_ranks(host: str, port: int) -> socket.socket:
    """Bound here because torch would listen on every address of the host."""
    try:
        family, _, _, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0]
        )
        return socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise LaunchError(f"cannot listen for the other ranks on {host}:{port}: {error.strerror}") from None
