"""How a response lies in etcd. No I/O.

    responses/index/D/OWNER/ID/turn        what a sweep reads: a size, and the id of the turn before
    responses/index/D/OWNER/ID/response    a size. It is gone once the response is deleted, though its turn may stay.
    responses/data/OWNER/ID/PART/NUMBER    the pieces of each part: `input`, `output` and `response`

D is a digit of the id, by which the index is read in parts. A part is a version byte, and then MessagePack in zlib.
"""

import hashlib
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

import msgspec
from msgspec import Struct

from disagg.etcd import Entry
from server.limits import MAX_STORED_BYTES
from server.store.interface import StoreError

T = TypeVar("T")

RESPONSES_VERSION = 1  #: Stored responses in etcd
# etcd takes 1.5 MiB in a request, and its gateway may give no more than 4 MiB in a reply.
FIRST_PIECE_BYTES = 32 << 10  # so that those of many parts can be read at once
PIECE_BYTES, PIECES_AT_ONCE = 512 << 10, 6
SHARDS = [f"responses/index/{digit:x}/" for digit in range(16)]

_ID = re.compile(r"resp_[0-9a-f]{32}")


class Place(Struct, frozen=True):
    owner: str
    id: str

    @classmethod
    def of(cls, caller: bytes, id: str) -> "Place | None":
        """None for an id that no router made, which must not become part of a key."""
        return cls(hashlib.sha256(b"owner" + caller).hexdigest()[:16], id) if _ID.fullmatch(id) else None

    def index(self, name: str = "") -> str:
        return f"responses/index/{self.id[-1:]}/{self.owner}/{self.id}/{name}"

    def data(self, part: str = "") -> str:
        return f"responses/data/{self.owner}/{self.id}/{part}{part and '/'}"

    def piece(self, part: str, number: int) -> str:
        return f"{self.data(part)}{number:04}"

    def other(self, id: str) -> "Place":
        return Place(self.owner, id)


class Note(Struct):
    """A value of the index, as JSON."""

    version: int
    size: int
    before: str = ""


class Input(Struct):
    earlier: list[str]  # the ids of the nearest turns before it, so that a conversation takes few round trips
    items: list[bytes]


def pieces_of(place: Place, part: str, value: object) -> dict[str, bytes]:
    data = bytes([RESPONSES_VERSION]) + zlib.compress(msgspec.msgpack.encode(value), 1)
    bounds = pairwise([0, *range(FIRST_PIECE_BYTES, len(data), PIECE_BYTES), len(data)])
    return {place.piece(part, number): data[start:end] for number, (start, end) in enumerate(bounds)}


def joined(entries: Mapping[str, Entry], place: Place, part: str, type: type[T]) -> T | None:
    """None unless it is whole: its router may have died while writing it."""
    pieces: list[bytes] = []
    while entry := entries.get(place.piece(part, len(pieces))):
        pieces.append(entry.value)
    if not (data := b"".join(pieces)):
        return None
    if data[0] != RESPONSES_VERSION:
        raise StoreError(f"{place.id} has format {data[0]}, and this release reads only {RESPONSES_VERSION}")
    with suppress(zlib.error, ValueError, RecursionError):
        text = (stream := zlib.decompressobj()).decompress(data[1:], MAX_STORED_BYTES)
        if len(text) < MAX_STORED_BYTES:
            return msgspec.msgpack.decode(text, type=type) if stream.eof else None
    raise StoreError(f"{place.id} is damaged")
