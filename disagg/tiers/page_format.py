"""A stored page: a header that says what it is, a checksum of the header and the page, and then the page."""

import hashlib
import struct

import xxhash

from disagg.tiers.interface import Parts
from engine.schedule.tier_requests import PageKey

PAGE_FORMAT_VERSION = 1  #: A page in `--kv-store` (its bytes 8 and 9)
_MAGIC = b"BATON-KV"
_HEADER = struct.Struct("<8sHH32s16sQ")  # magic, version, whether it is a rolling page, identity, name, length
OVERHEAD = _HEADER.size + 16


class Damaged(Exception):
    """A record is not the page that was asked for."""


def store_key(key: PageKey, size: int, generation: int = 0) -> str:
    """The name covers the identity, the salt and the tokens. Other formats get other keys, and can share a store."""
    what = struct.pack("<HHQQ", PAGE_FORMAT_VERSION, key.rolling, size, generation)
    return hashlib.blake2b(what + key.name, digest_size=16).hexdigest()


def encode(identity: str, key: PageKey, page: memoryview) -> Parts:
    header = _header(identity, key, len(page))
    return header + _checksum(header, page), page


def decode(record: bytes, identity: str, key: PageKey, size: int) -> memoryview:
    """The page. Raises Damaged. No field of the record is believed: each is compared with what it must be."""
    if len(record) != OVERHEAD + size:
        raise Damaged("its length is wrong")
    header, page = _header(identity, key, size), memoryview(record)[OVERHEAD:]
    if not record.startswith(header):
        raise Damaged("its header is not that of this page, identity and format")
    if record[len(header) : OVERHEAD] != _checksum(header, page):
        raise Damaged("its checksum is wrong")
    return page


def _header(identity: str, key: PageKey, size: int) -> bytes:
    return _HEADER.pack(_MAGIC, PAGE_FORMAT_VERSION, key.rolling, identity.encode(), key.name, size)


def _checksum(header: bytes, page: memoryview) -> bytes:
    digest = xxhash.xxh3_128(header)
    digest.update(page)
    return digest.digest()
