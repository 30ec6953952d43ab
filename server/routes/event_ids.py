"""A streamed event's id, which holds all that another router needs to go on after that event.

A stream is a row of bursts: its opening events, those of each rise of a group's level, and its closing events. An id
says where its burst lies, and which event of it this is. It is a version's digit, and then in base64 the fields of
`EventId` and a checksum.
"""

import struct
from binascii import a2b_base64, b2a_base64
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from xxhash import xxh32_digest

from engine.errors import RequestError
from server.generation.progress import MAX_GROUPS

EVENT_ID_VERSION = 1  #: Ids of streamed events (their first character)
HEADER = "Last-Event-ID"
NONCE_BYTES, IDENTITY_BYTES = 12, 5
OPENING, CLOSING, ABORTED = range(0xFD, 0x100)  # any other burst has the index of its group

_LINE = b"id: %d" % EVENT_ID_VERSION
_CHECK_BYTES = 4


@cache
def _layout(groups: int) -> struct.Struct:
    return struct.Struct(f"<{NONCE_BYTES}sI{IDENTITY_BYTES}sBIIIQ{2 * groups}I")


_GROUPS_BY_SIZE = {_layout(groups).size + _CHECK_BYTES: groups for groups in range(1, MAX_GROUPS + 1)}


@dataclass(frozen=True)
class EventId:
    data: bytes  # the fields below, and their checksum
    nonce: bytes
    created: int
    identity: bytes  # the start of the digest of the fleet's, when the stream began
    burst: int
    start: int  # the level of the burst's group before it
    earlier: int  # events before the burst
    count: int  # events of the burst, up to and with this one
    digest: int  # of what had been said
    levels: tuple[int, ...]  # of each group, once the burst is over
    cached: tuple[int, ...]  # for each group, its first choice's cached tokens

    @classmethod
    def parse(cls, header: str) -> "EventId":
        """Raises RequestError."""
        with suppress(ValueError, KeyError):
            groups = _GROUPS_BY_SIZE[len(data := a2b_base64(header[1:]))]
            fields = _layout(groups).unpack_from(data)
            id = cls(data, *fields[:8], fields[8:-groups], fields[-groups:])  # type: ignore[call-arg]
            if id.line == f"id: {header}\n".encode():  # the decoder passes over much
                return id
        raise RequestError(HEADER, "is malformed: it must be the whole `id` of a streamed event")

    @property
    def line(self) -> bytes:
        return _LINE + b2a_base64(self.data)

    def belongs_to(self, fingerprint: int) -> bool:
        """To the request that has this fingerprint. A damaged id belongs to none."""
        return self.data[-_CHECK_BYTES:] == xxh32_digest(self.data[:-_CHECK_BYTES], fingerprint)


class IdWriter:
    """Gives one stream's events their ids."""

    def __init__(self, nonce: bytes, created: int, identity: bytes, fingerprint: int, groups: int) -> None:
        self.earlier = self.count = 0
        self.is_aborted = False  # then what follows is no function of the request
        self._nonce, self._created, self._identity, self._fingerprint = nonce, created, identity, fingerprint
        self._pack, self._groups = _layout(groups).pack, groups
        self._numbers = [0] * (2 * groups)  # the levels, and then the cached tokens
        self._burst, self._start = OPENING, 0

    def note_cached(self, group: int, tokens: int) -> None:
        self._numbers[self._groups + group] = tokens

    def begin(self, burst: int, level: int = 0) -> None:
        self._burst, self.earlier, self.count = burst, self.earlier + self.count, 0
        if level:
            self._start, self._numbers[burst] = self._numbers[burst], level

    def line(self, digest: int) -> bytes:
        """For the latest event that was counted."""
        data = self._pack(
            self._nonce,
            self._created,
            self._identity,
            ABORTED if self.is_aborted else self._burst,
            self._start,
            self.earlier,
            self.count,
            digest,
            *self._numbers,
        )
        return _LINE + b2a_base64(data + xxh32_digest(data, self._fingerprint))  # which ends the line
