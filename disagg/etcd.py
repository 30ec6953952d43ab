"""A small client of etcd's v3 API, through its JSON gateway. A request goes to one member after another."""

import asyncio
import json
import logging
import re
import ssl
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import aiohttp

from engine.errors import LaunchError

log = logging.getLogger(__name__)

_ATTEMPT_SECONDS = 2.0  # a member that takes longer may be frozen
_REQUEST_SECONDS = 7.0  # enough to pass over a frozen leader, and for the election of the next
_PAUSE_SECONDS = 0.05
_FORM = "etcd://[USER@]HOST:PORT[,HOST:PORT][/PREFIX], or etcds:// for TLS"
_OPTIONS = ("cacert", "cert", "key", "password_file", "lease")
_REFUSALS = {3, 5, 7, 8, 9, 11, 16}  # gRPC's codes for a request that no member would take
_NEWS = re.compile(rb'"events":\s*\[\s*\{|"compact_revision":\s*"[1-9]')  # a watch has events, or has missed some
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old")

Json = dict[str, Any]


class EtcdError(Exception):
    def __init__(self, message: str, may_have_applied: bool = False, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.may_have_applied, self.is_refusal = may_have_applied, is_refusal


@dataclass(frozen=True)
class Address:
    members: tuple[str, ...]  # their URLs
    prefix: str  # of all this fleet's keys
    lease_seconds: int = 10
    tls: ssl.SSLContext | None = None
    user: str = ""
    password: str = field(default="", repr=False)

    @classmethod
    def parse(cls, url: str) -> "Address":
        """Of `--state-store`. Raises LaunchError, which never repeats the URL, as that might hold a password."""
        try:
            return cls._parse(url)
        except (ValueError, OSError) as error:
            raise LaunchError(f"cannot use --state-store: {error}") from None

    @classmethod
    def _parse(cls, url: str) -> "Address":
        scheme, _, rest = url.partition("://")
        rest, _, query = rest.partition("?")
        user, _, rest = rest.rpartition("@")
        hosts, _, path = rest.partition("/")
        options, has_tls = dict(parse_qsl(query, keep_blank_values=True)), scheme == "etcds"
        if ":" in user or bool(user) != ("password_file" in options):
            raise ValueError("a user's password goes in a file, as in etcd://USER@HOST:PORT?password_file=PATH")
        if scheme not in ("etcd", "etcds") or not all(map(_is_host_and_port, hosts.split(","))):
            raise ValueError(f"its form is {_FORM}")
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ValueError(f"it has no option {unknown[0]!r}, only {', '.join(_OPTIONS)}")
        if not has_tls and options.keys() & {"cacert", "cert", "key"}:
            raise ValueError("certificates need etcds://")
        if not (lease := options.get("lease", str(cls.lease_seconds))).isdecimal() or not 2 <= int(lease) <= 3600:
            raise ValueError("its lease must be 2 to 3600 seconds")
        tls = _tls_of(options) if has_tls else None
        password = Path(options["password_file"]).expanduser().read_text("utf-8-sig").rstrip("\r\n") if user else ""
        members = tuple(f"{'https' if has_tls else 'http'}://{host}" for host in hosts.split(","))
        return cls(members, f"/{unquote(path).strip('/') or 'baton'}/", int(lease), tls, unquote(user), password)

    def __str__(self) -> str:
        return f"etcd at {','.join(member.partition('://')[2] for member in self.members)}{self.prefix[:-1]}"


class Entry(NamedTuple):
    value: bytes
    revision: int  # of its last change


class Outcome(NamedTuple):
    succeeded: bool  # the conditions held
    revision: int  # the store's
    entries: dict[str, Entry]  # that it read
    was_repeated: bool  # so an attempt that got no answer may have applied before this one


class Etcd:
    """Keys are relative to the fleet's prefix. Its coroutines raise EtcdError, and belong to one event loop."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._member, self._token = 0, ""
        self._session: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> "Etcd":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    # Parts of a transaction

    def has_value(self, key: str, value: bytes) -> Json:
        return self._span(key) | {"target": "VALUE", "result": "EQUAL", "value": _text(value)}

    def has_revision(self, key: str, revision: int) -> Json:
        """0 is that of a key that does not exist."""
        return self._span(key) | {"target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}

    def putting(self, key: str, value: bytes, lease: int = 0) -> Json:
        return {"request_put": self._span(key) | {"value": _text(value), "lease": str(lease)}}

    def deleting(self, key: str) -> Json:
        """A key that ends in a slash stands for all that start with it, here and below."""
        return {"request_delete_range": self._span(key)}

    def reading(self, key: str, **options: object) -> Json:
        """The options are those of etcd's RangeRequest."""
        return {"request_range": self._span(key) | options}

    # Requests

    async def transact(
        self, conditions: Sequence[Json], then: Sequence[Json], otherwise: Sequence[Json] = ()
    ) -> Outcome:
        """Linearizable. It may be applied twice, unless its conditions prevent that."""
        reply, was_repeated = await self._ask("kv/txn", {"compare": conditions, "success": then, "failure": otherwise})
        found = (pair for each in reply.get("responses", ()) for pair in each.get("response_range", {}).get("kvs", ()))
        entries = {
            self._name(pair["key"]): Entry(b64decode(pair.get("value", "")), int(pair["mod_revision"]))
            for pair in found
        }
        return Outcome(reply.get("succeeded", False), int(reply["header"]["revision"]), entries, was_repeated)

    async def get(self, key: str) -> bytes | None:
        entry = (await self.transact([], [self.reading(key)])).entries.get(key)
        return entry.value if entry else None

    async def put(self, key: str, value: bytes, lease: int = 0) -> None:
        await self.transact([], [self.putting(key, value, lease)])

    async def grant(self, seconds: int) -> int:
        """Gives a lease, whose keys go when it ends."""
        reply, _ = await self._ask("lease/grant", {"TTL": str(seconds)})
        return int(reply["ID"])

    async def keep_alive(self, lease: int) -> bool:
        """False if it has ended."""
        reply, _ = await self._ask("lease/keepalive", {"ID": str(lease)})
        return int(reply.get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        await self._ask("lease/revoke", {"ID": str(lease)})

    async def trim_history(self, above_bytes: int, kept_revisions: int) -> None:
        """Only if more bytes are in use: it is the whole cluster's, and others' watches may need it. Never raises."""
        try:
            status, _ = await self._ask("maintenance/status", {})
            revision = int(status["header"]["revision"]) - kept_revisions
            if int(status.get("dbSizeInUse", 0)) > above_bytes and revision > 0:
                await self._ask("kv/compaction", {"revision": str(revision)})
        except EtcdError as error:
            if error.is_refusal and "compacted" not in str(error):  # somebody else was first
                log.warning("cannot compact etcd's history, so give it an auto-compaction-retention: %s", error)

    async def bytes_in_use(self) -> int:
        """Of one member's database, history included."""
        reply, _ = await self._ask("maintenance/status", {})
        return int(reply.get("dbSizeInUse", 0))

    async def await_change(self, key: str, revision: int, seconds: float) -> None:
        """Until a change after that revision, or for so long. Only a hint to read again, and so it never raises."""
        body = {"create_request": self._span(key) | {"start_revision": str(revision + 1)}}
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                with suppress(aiohttp.ClientError, OSError):
                    async with self._post(self._member, "watch", body) as response:
                        tail = b""
                        async for chunk in response.content.iter_any():
                            if _NEWS.search(tail := tail[-32:] + chunk):
                                return
                await asyncio.sleep(seconds)

    async def _ask(self, path: str, body: Json) -> tuple[Json, bool]:
        """Gives the reply, and whether an earlier attempt may have applied."""
        loop, count = asyncio.get_running_loop(), len(self.address.members)
        spent, may_have_applied, closed = 0.0, False, set[int]()
        while True:
            member, is_sent, began = self._member, False, loop.time()
            try:
                async with asyncio.timeout(_ATTEMPT_SECONDS):
                    if self.address.user and not self._token:
                        login = {"name": self.address.user, "password": self.address.password}
                        self._token = (await self._exchange(member, "auth/authenticate", login))["token"]
                    is_sent = True
                    return await self._exchange(member, path, body), may_have_applied
            except _Declined as error:
                why = str(error)
                if self.address.user and any(words in why for words in _STALE_TOKEN):
                    self._token = ""
                elif error.code in _REFUSALS:
                    raise EtcdError(f"{self.address} refused: {why}", may_have_applied, is_refusal=True) from None
                elif "no leader" not in why:
                    may_have_applied |= is_sent
            except aiohttp.ClientConnectorError as error:
                why = str(error)
                closed.add(member)
            except (aiohttp.ClientError, OSError, ValueError) as error:  # a timeout too
                why = str(error) or f"nothing came in {_ATTEMPT_SECONDS:g} s"
                may_have_applied |= is_sent
            self._member = (member + 1) % count if self._member == member else self._member
            spent += min(loop.time() - began, _ATTEMPT_SECONDS) + _PAUSE_SECONDS  # this process may have been frozen
            if len(closed) == count or spent > _REQUEST_SECONDS:
                raise EtcdError(f"{self.address} does not answer ({why})", may_have_applied)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _exchange(self, member: int, path: str, body: Json) -> Json:
        async with self._post(member, path, body) as response:
            text = await response.read()
        reply = json.loads(text.partition(b"\n")[0]) if text.startswith(b"{") else {}
        if isinstance(error := reply.get("error"), dict):  # as a stream words it
            raise _Declined(error.get("message", ""), error.get("code", error.get("grpc_code")))
        if response.status != 200 and "code" in reply:
            raise _Declined(reply.get("message", ""), reply["code"])
        if "header" not in (reply := reply.get("result", reply)):
            raise ValueError(f"the reply is not etcd's: HTTP {response.status} {text[:120]!r}")
        return reply

    def _post(self, member: int, path: str, body: Json) -> Any:
        self._session = self._session or aiohttp.ClientSession()
        headers = {"Grpc-Metadata-Hasleader": "true"}  # a member that is cut off then says so at once
        if self._token and path != "auth/authenticate":
            headers["Authorization"] = self._token
        url = f"{self.address.members[member]}/v3/{path}"
        return self._session.post(url, json=body, headers=headers, ssl=self.address.tls or True, allow_redirects=False)

    def _span(self, key: str) -> Json:
        whole = (self.address.prefix + key).encode()
        return {"key": _text(whole)} | ({"range_end": _text(whole[:-1] + b"0")} if whole.endswith(b"/") else {})

    def _name(self, key: str) -> str:
        return b64decode(key).decode(errors="replace").removeprefix(self.address.prefix)


class _Declined(Exception):
    def __init__(self, message: str, code: int | None) -> None:
        super().__init__(message)
        self.code = code


def _tls_of(options: dict[str, str]) -> ssl.SSLContext:
    if "key" in options and "cert" not in options:
        raise ValueError("its key needs a cert")
    files = {name: str(Path(options[name]).expanduser()) for name in ("cacert", "cert", "key") if name in options}
    reading = "cacert"
    try:
        tls = ssl.create_default_context(cafile=files.get("cacert"))
        if "cert" in files:
            reading = "cert and unencrypted key"
            tls.load_cert_chain(files["cert"], files.get("key"), password="")
    except OSError as error:  # which names no file
        raise ValueError(f"cannot read its {reading} as PEM: {error}") from None
    return tls


def _is_host_and_port(text: str) -> bool:
    with suppress(ValueError):
        return bool((parts := urlsplit(f"//{text}")).hostname and parts.port and parts.netloc == text)
    return False


def _text(data: bytes) -> str:
    return b64encode(data).decode()
