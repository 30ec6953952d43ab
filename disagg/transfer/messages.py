"""The messages of a KV transfer."""

import msgspec

from disagg.wire import Message

# From a decode worker to a prefill worker. Pages are numbered by their place in the token list.


class Fetch(Message):
    transfer: int
    tokens: list[int]  # to the end of the last page wanted, and one more
    cache_salt: str
    arrival: int
    first: int
    credit: int  # pages below this may be sent
    identity: str  # the digest of the one that must compute the pages
    request: str  # for the log


class Credit(Message):
    """Also sent unchanged, as a sign of life."""

    transfer: int
    credit: int


class Close(Message):
    transfer: int


class Lent(Message):
    """The answer to a `Borrow`. It is empty if the pages have gone."""

    loan: int
    first: int
    data: bytes = b""
    count: int = 0


ToPrefill = Fetch | Credit | Close | Lent

# From a prefill worker to a decode worker


class Pages(Message):
    """The pages' bytes follow in a second frame. With no pages it is a sign of life."""

    transfer: int
    first: int
    count: int = 0
    tokens_computed: int = 0  # since the previous message; the rest came from the cache


class NoSuchTransfer(Message, tag="NoSuchFill"):
    transfer: int


class Borrow(Message):
    """For pages before the transfer's first, which the decode worker has and the prefill worker lacks."""

    transfer: int
    loan: int
    first: int
    count: int


ToDecode = Pages | NoSuchTransfer | Borrow

to_prefill: msgspec.msgpack.Decoder[ToPrefill] = msgspec.msgpack.Decoder(ToPrefill)
to_decode: msgspec.msgpack.Decoder[ToDecode] = msgspec.msgpack.Decoder(ToDecode)
