"""The addresses that the commands listen on and dial."""

import errno
import os
import resource
import socket
from contextlib import suppress
from pathlib import Path

from engine.errors import LaunchError
from engine.settings import FleetSettings, flag_of

BACKLOG = 4096  # trainers open hundreds of connections at once


def raise_file_limit() -> None:
    """The usual soft limit, 1,024 files, is fewer than the streams that may be open."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(f"port {port} is in use on {host}; choose another with --port") from None
        raise LaunchError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from None


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def checked_endpoint(settings: FleetSettings, name: str) -> str:
    """The worker endpoint in this setting, if only the fleet can use it: by its key, or by its folder."""
    endpoint, flag = getattr(settings, name) or "", flag_of(name)
    scheme, _, address = endpoint.partition("://")
    host, _, port = address.rpartition(":")
    if scheme == "ipc" and address and not address.startswith("@"):  # an abstract socket has no folder
        path = Path(address).expanduser().resolve()
        _require_private(path.parent, f"{flag} {endpoint}")
        return f"ipc://{path}"
    if scheme != "tcp" or not host or not (port.isascii() and port.isdecimal()) or not 0 < int(port) < 65536:
        got = f", got {endpoint}" if endpoint else ""
        raise LaunchError(f"{flag} must be given as ipc://PATH or tcp://HOST:PORT{got}")
    if not settings.cluster_key:
        raise LaunchError(f"{flag} {endpoint} needs --cluster-key or --cluster-key-file, the same on every host")
    return f"tcp://{'0.0.0.0' if host == '*' else host}:{port}"


def _require_private(folder: Path, source: str) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = [each.stat() for each in (folder, *folder.parents)]
    except OSError as error:
        raise LaunchError(f"{source}: cannot use the folder {folder}: {error.strerror}") from None
    if not any(each.st_uid == os.getuid() and not each.st_mode & 0o077 for each in found):
        raise LaunchError(f"{source} is in a folder that other users can enter; name a new one, or `chmod 700` yours")
