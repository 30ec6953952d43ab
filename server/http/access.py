"""Who may call which route. A path without a role is an admin's, so none is left open by mistake."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence

from starlette.routing import BaseRoute, Match
from starlette.types import Scope

from engine.settings import HttpSettings
from server.http.responses import HttpError
from server.http.route import Role, Route
from server.http.sites import Headers, Sites, host_name, is_from_a_page

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Access:
    def __init__(self, settings: HttpSettings, sites: Sites, routes: Sequence[BaseRoute]) -> None:
        self._sites, self._routes = sites, routes
        ours = [route for route in routes if isinstance(route, Route)]
        self._roles = {route.path_format: route.role for route in ours}
        if mixed := [route.path for route in ours if route.role != self._roles[route.path_format]]:
            raise ValueError(f"the routes at {mixed[0]} must have one role")
        self._patterns = [route for route in ours if route.param_convertors]
        self._client_key = _digest(settings.api_key)
        self._admin_key = _digest(settings.admin_api_key or settings.api_key)
        self._trusts_network = settings.allow_unauthenticated_admin
        self._on_loopback = is_loopback(settings.host)

    def role_of(self, path: str) -> Role:
        return self._roles.get(self.pattern_of(path), Role.ADMIN)

    def pattern_of(self, path: str) -> str:
        """The path as its route declares it, or nothing if it has none."""
        if path in self._roles:
            return path
        return next((each.path_format for each in self._patterns if each.path_regex.match(path)), "")

    def check(self, scope: Scope, role: Role) -> bytes:
        """Gives the digest of the caller's key, or nothing if it showed none of ours. Raises HttpError."""
        if role == Role.OPEN:
            return b""
        # The first of a name counts. Starlette's class would search the list at each look.
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}
        self._check(scope, role, headers, given := self._key_of(headers))
        return given

    def _key_of(self, headers: Headers) -> bytes:
        """Anthropic's clients may send two keys, of which only one is for us."""
        if not self._admin_key:  # then there is no key at all
            return b""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        bearer, other = _digest(key.strip()) if scheme.lower() == "bearer" else b"", _digest(headers.get("x-api-key"))
        ours = self._admin_key, self._client_key
        return next((each for each in ours if _matches(bearer, each) or _matches(other, each)), b"")

    def _check(self, scope: Scope, role: Role, headers: Headers, given: bytes) -> None:
        has_client_key, has_admin_key = _matches(given, self._client_key), _matches(given, self._admin_key)
        if has_admin_key:
            return
        if self._client_key and not has_client_key:
            raise _unauthorized("a valid API key")
        # A mistyped path gets its 404.
        if role != Role.ADMIN or all(route.matches(dict(scope))[0] == Match.NONE for route in self._routes):
            if not has_client_key:
                self._sites.check(headers)
            return
        if has_client_key:
            raise HttpError(403, "this route needs the admin key, not the API key", code="admin_key_required")
        if self._admin_key:
            raise _unauthorized("the admin key")
        self._check_keyless_admin(headers, scope["http_version"])

    def _check_keyless_admin(self, headers: Headers, http_version: str) -> None:
        if is_from_a_page(headers):
            raise _admin_is_off("for web pages: start the server with --admin-api-key")
        # A proxy, or a name that was pointed at 127.0.0.1, brings callers from elsewhere.
        name = host_name(headers.get("host", "localhost"))
        # A bare `proxy_pass` in nginx adds no header, but speaks HTTP/1.0.
        is_proxied = http_version == "1.0" or any(each in headers for each in _PROXY_HEADERS)
        is_local = self._on_loopback and is_loopback(name) and not is_proxied
        if not is_local and not self._trusts_network:
            raise _admin_is_off(
                "beyond loopback: start the server with --admin-api-key,"
                " or on a trusted network with --allow-unauthenticated-admin"
            )
        self._sites.check(headers)


def _digest(key: str | None) -> bytes:
    """Digests are compared, so that the time taken does not give away a key's length either."""
    return hashlib.sha256(key.encode()).digest() if key else b""


def _matches(given: bytes, key: bytes) -> bool:
    return bool(key) and hmac.compare_digest(given, key)


def _unauthorized(what: str) -> HttpError:
    message = f"this route needs {what}, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`"
    return HttpError(401, message, code="invalid_api_key")


def _admin_is_off(where: str) -> HttpError:
    return HttpError(403, f"without a key, admin routes are off {where}", code="admin_disabled")
