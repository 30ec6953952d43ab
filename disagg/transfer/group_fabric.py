"""The fabric of a tensor-parallel group: each rank reads its own part of a page, from the peer's rank of its number."""

from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from disagg.transfer.fabric import Fabric, PoolPages, Unreadable
from disagg.transfer.messages import Offer

Answer = Callable[[bytes], bytes]
AskAll = Callable[[bytes, Answer], list[bytes]]  # every rank's answer; the function gives the leader's


class _MakeOffer(Struct, tag=True):
    pages: PoolPages


class _Read(Struct, tag=True):
    peer: str
    offers: list[Offer]  # for each rank
    pages: PoolPages


class _Revoke(Struct, tag=True):
    pass


class _Close(Struct, tag=True):
    pass


class _Forget(Struct, tag=True):
    peer: str


_Question = _MakeOffer | _Read | _Revoke | _Close | _Forget
_questions: msgspec.msgpack.Decoder[_Question] = msgspec.msgpack.Decoder(_Question)


class GroupFabric:
    """The leader's. Each call returns only when every rank has made it."""

    def __init__(self, own: Fabric, ranks: int, ask_all: AskAll) -> None:
        self.ranks, self._answer, self._ask_all = ranks, partial(answer, own, 0), ask_all

    def offer(self, pages: PoolPages) -> Offer:
        own, *others = (msgspec.msgpack.decode(each, type=Offer) for each in self._ask(_MakeOffer(pages)))
        return replace(own, followers=others)

    def read(self, peer: str, offer: Offer, pages: PoolPages) -> None:
        if len(offers := [replace(offer, followers=[]), *offer.followers]) != self.ranks:
            raise Unreadable("it has another number of ranks")
        if error := next(filter(None, self._ask(_Read(peer, offers, pages))), None):
            raise Unreadable(error.decode())

    def revoke(self) -> None:
        self._ask(_Revoke())

    def close(self) -> None:
        self._ask(_Close())

    def forget(self, peer: str) -> None:
        self._ask(_Forget(peer))

    def _ask(self, question: _Question) -> list[bytes]:
        return self._ask_all(msgspec.msgpack.encode(question), self._answer)


def answer(fabric: Fabric, rank: int, question: bytes) -> bytes:
    match _questions.decode(question):
        case _MakeOffer(pages):
            return msgspec.msgpack.encode(fabric.offer(pages))
        case _Read(peer, offers, pages):
            try:
                fabric.read(peer, offers[rank], pages)
            except Unreadable as error:
                return f"{error}, on rank {rank}".encode()
        case _Revoke():
            fabric.revoke()
        case _Close():
            fabric.close()
        case _Forget(peer):
            fabric.forget(peer)
    return b""
