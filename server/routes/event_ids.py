"""A streamed event's id, which holds all that another router needs to go on after that event.

A stream is a row of bursts: its opening events, those of each rise of a group's level, and its closing events. An id
says where its burst lies, and which event of it this is. Its numbers are in hex:

    1 STEM . CACHED-CACHED . LEVEL-LEVEL . BURST . START . EARLIER . COUNT . DIGEST CHECK
"""

import re
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import dataclass

from xxhash import xxh32_intdigest

from engine.errors import RequestError
from server.generation.progress import MAX_GROUPS

HEADER = "Last-Event-ID"
NONCE_BYTES, IDENTITY_BYTES = 12, 5
OPENING, CLOSING, ABORTED = range(0xFD, 0x100)  # any other burst has the index of its group

_VERSION = b"1"
_STEM = struct.Struct(f"<{NONCE_BYTES}sI{IDENTITY_BYTES}s")
_NUMBER = rb"[0-9a-f]{1,8}"
_NUMBERS = rb"\.(%b(?:-%b){0,%d})" % (_NUMBER, _NUMBER, MAX_GROUPS - 1)
_ID = re.compile(
    _VERSION + rb"([\w-]{28})" + _NUMBERS * 2 + rb"\.(%b)" % _NUMBER * 4 + rb"\.([0-9a-f]{16})([0-9a-f]{8})"
)


@dataclass(frozen=True)
class EventId:
    text: bytes
    nonce: bytes
    created: int
    identity: bytes  # the start of the digest of the fleet's, when the stream began
    cached: list[int]  # for each group, its first choice's cached tokens
    levels: list[int]  # of each group, once the burst is over
    burst: int
    start: int  # the level of the burst's group before it
    earlier: int  # events before the burst
    count: int  # events of the burst, up to and with this one
    digest: int  # of what had been said

    @classmethod
    def parse(cls, header: str) -> "EventId":
        """Raises RequestError."""
        if not (found := _ID.fullmatch(text := header.encode("ascii", "replace"))):
            raise RequestError(HEADER, "is malformed: it must be the whole `id` of a streamed event")
        nonce, created, identity = _STEM.unpack(urlsafe_b64decode(found[1]))
        cached, levels = ([int(each, 16) for each in part.split(b"-")] for part in found.group(2, 3))
        numbers = (int(each, 16) for each in found.group(4, 5, 6, 7, 8))
        return cls(text, nonce, created, identity, cached, levels, *numbers)

    def belongs_to(self, fingerprint: int) -> bool:
        """To the request that has this fingerprint. A damaged id belongs to none."""
        return int(self.text[-8:], 16) == xxh32_intdigest(self.text[:-8], fingerprint)


class IdWriter:
    """Gives one stream's events their ids."""

    def __init__(self, nonce: bytes, created: int, identity: bytes, fingerprint: int, groups: int) -> None:
        self.earlier = self.count = 0
        self.is_aborted = False  # then what follows is no function of the request
        self._stem = _VERSION + urlsafe_b64encode(_STEM.pack(nonce, created, identity))
        self._fingerprint = fingerprint
        self._cached, self._levels = [b"0"] * groups, [b"0"] * groups
        self._burst, self._start = OPENING, 0
        self.note_cached(0, 0)

    def note_cached(self, group: int, tokens: int) -> None:
        self._cached[group] = b"%x" % tokens
        self._form = b"%b.%b." % (self._stem, b"-".join(self._cached)) + b"%b.%x.%x.%x.%x.%016x"

    def begin(self, burst: int, start: int = 0, level: int = 0) -> None:
        if level:
            self._levels[burst] = b"%x" % level
        self._burst, self._start, self.earlier, self.count = burst, start, self.earlier + self.count, 0

    def line(self, digest: int) -> bytes:
        """For the latest event that was counted."""
        burst = ABORTED if self.is_aborted else self._burst
        id = self._form % (b"-".join(self._levels), burst, self._start, self.earlier, self.count, digest)
        return b"id: %b%08x\n" % (id, xxh32_intdigest(id, self._fingerprint))
