"""Keeps other sites' web pages from using a server that has no key, and lets in those that the operator names.

A page can make a browser call any address. Its `Origin` gives it away, unless the page's own name has been pointed at
the server (DNS rebinding), and then its `Host` does.
"""

import ipaddress
import re
import socket
from collections.abc import Mapping

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from engine.errors import LaunchError
from engine.settings import HttpSettings
from server.http.responses import HttpError

Headers = Mapping[str, str]  # by names in lower case

# Nobody can register these, so no outsider can point one at the server. Nor a name without a dot.
_PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")
_NAME = r"(?:[a-z0-9_-]+(?:\.[a-z0-9_-]+)*\.?|\[[0-9a-f:.]+\])"
_ORIGIN = re.compile(rf"([a-z][a-z0-9+.-]*)://({_NAME})(?::(\d+))?/?")
_HOST = re.compile(rf"(?:https?://)?((?:\*?\.)?{_NAME})(?::\d+)?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


class Sites:
    def __init__(self, settings: HttpSettings) -> None:
        self._origins = frozenset(map(_allowed_origin, settings.allowed_origins or ()))
        hosts = set(map(_allowed_host, settings.allowed_hosts or ()))
        self._hosts = hosts | {"localhost", "127.0.0.1", settings.host.lower(), socket.gethostname().lower()}
        self._suffixes = (*_PRIVATE_SUFFIXES, *(each for each in hosts if each.startswith(".")))

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        if not self._origins:
            return app
        exposed = ["X-Request-Id", "Retry-After"]
        return CORSMiddleware(
            app, list(self._origins), allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )

    def check(self, headers: Headers) -> None:
        """For a request that has shown no key. Raises HttpError."""
        host = headers.get("host", "").lower()
        if not self._answers_to(name := host_name(host)):
            problem = f"without an API key, the server does not answer to the name {name[:256]!r}"
            raise HttpError(403, f"{problem}: start it with --allowed-hosts or --api-key", code="host_not_allowed")
        origin = headers.get("origin")
        if origin is None or not self._origins.isdisjoint(("*", origin)):
            return
        # Behind a proxy that rewrites Host, only the browser knows that the page is the server's own.
        if origin.partition("://")[2] != host and headers.get("sec-fetch-site") != "same-origin":
            problem = f"web pages from {origin[:256]!r} may not call this server"
            raise HttpError(403, f"{problem}: start it with --allowed-origins", code="origin_not_allowed")

    def _answers_to(self, name: str) -> bool:
        bare = name.removesuffix(".")
        if "." not in name or bare.endswith(self._suffixes) or not self._hosts.isdisjoint(("*", bare)):
            return True
        try:
            ipaddress.ip_address(name.strip("[]"))  # an address cannot be pointed elsewhere
        except ValueError:
            return False
        return True


def host_name(host: str) -> str:
    """A `Host` header without its port."""
    name = host if host.endswith("]") or ":" not in host else host.rpartition(":")[0]
    return name.lower()


def is_from_a_page(headers: Headers) -> bool:
    if "origin" in headers or "referer" in headers:
        return True
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] != "none"  # which is for an address that the user typed
    # Over plain HTTP beyond loopback, an image's request may have none of those. No page can hide these two.
    return headers.get("user-agent", "").startswith("Mozilla/") and "accept-language" in headers


def _allowed_origin(text: str) -> str:
    """As a browser sends it."""
    if text in ("*", "null"):
        return text
    if not (found := _ORIGIN.fullmatch(text.lower())):
        raise LaunchError(f"--allowed-origins takes * or origins such as https://example.com:8443, got {text!r}")
    scheme, name, port = found.groups()
    return f"{scheme}://{name}" + (f":{port}" if port not in (None, _DEFAULT_PORTS.get(scheme)) else "")


def _allowed_host(text: str) -> str:
    """A name, or a suffix that begins with a dot."""
    if text == "*":
        return text
    if not (found := _HOST.fullmatch(text.lower())):
        raise LaunchError(f"--allowed-hosts takes * or names such as llm.example.com and *.example.com, got {text!r}")
    return found[1].removeprefix("*").removesuffix(".")
