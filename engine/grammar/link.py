"""What a worker and its compile processes say to each other: one length-prefixed MessagePack value each way."""

import socket
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")


class Answer(Struct):
    text: str = ""  # a grammar as xgrammar reads it, or in the first answer the serialized vocabulary
    cpu_seconds: float = 0.0  # that the grammar's compile took
    silent_ids: list[int] = []  # with the vocabulary: the tokens that no grammar allows
    refusal: str = ""


def send(link: socket.socket, value: Struct) -> None:
    data = msgspec.msgpack.encode(value)
    link.sendall(len(data).to_bytes(8, "little") + data)


def receive(link: socket.socket, shape: type[T], check: Callable[[], None] = lambda: None) -> T:
    """Raises EOFError if the other end is gone. `check` runs whenever the socket's timeout passes, and may raise."""
    size = int.from_bytes(_read(link, 8, check), "little")
    return msgspec.msgpack.decode(_read(link, size, check), type=shape)


def _read(link: socket.socket, size: int, check: Callable[[], None]) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        try:
            count = link.recv_into(rest)
        except TimeoutError:
            check()
            continue
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
