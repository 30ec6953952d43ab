"""The messages of a KV transfer."""

from typing import Annotated

import msgspec

from disagg.wire import Count, Message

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
    readers: int = 0  # ranks that can each read their part of a page. A sender of as many may offer the pages.
    adapter: str = ""  # `identity` covers it, so an earlier release refuses the fetch


class Credit(Message):
    """Also sent unchanged, as a sign of life."""

    transfer: int
    credit: int
    received: int = 0  # pages below this, if they were offered, have been read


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


class Offer(msgspec.Struct, frozen=True):
    """Where to read pages in the sender's pools. The lists have the KV pages, then the rolling pages."""

    agent: bytes  # how the fabric reaches those pools
    gpu: Annotated[int, msgspec.Meta(ge=0, le=1 << 16)] | None
    page_bytes: tuple[int, int]  # of the two kinds
    addresses: list[Annotated[int, msgspec.Meta(ge=0)]]
    checksums: list[int]
    followers: list["Offer"] = []  # under tensor parallelism, the other ranks' parts
    agent_checksum: int = 0  # none from an earlier release


class Pages(Message):
    """Without an offer, the pages' bytes follow in a second frame. With no pages it is a sign of life."""

    transfer: int
    first: int
    count: int = 0
    tokens_computed: Count = 0  # since the previous message; the rest came from the cache
    offer: Offer | None = None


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
