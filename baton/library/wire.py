"""The messages between a caller's process and its host. Each is MessagePack, after its length."""

import struct

from msgspec import Struct, msgpack

from baton.library.reply import Reply

LAUNCH = 0  # the number of the call that starts the model
LENGTH = struct.Struct("<Q")


class Generate(Struct, tag=True):
    """What the user gave is JSON, so that it is checked exactly as a request's body is."""

    is_chat: bool
    inputs: list[str]
    options: str
    is_streamed: bool


class Update(Struct, tag=True):
    path: str
    version: str | None
    is_checkpoint: bool  # or else it has only tensors, and perhaps not all


class Memory(Struct, tag=True):
    releases: bool  # or else it resumes
    tags: list[str]


class Adapter(Struct, tag=True):
    name: str
    path: str | None  # None unloads it


Work = Generate | Update | Memory | Adapter


class Order(Struct):
    call: int
    work: Work | None  # None cancels it


class Loading(Struct, tag=True):
    fraction: float


class Ready(Struct, tag=True):
    scratch: str  # a folder that ends with the host


class Pieces(Struct, tag=True):
    replies: list[Reply]


class Done(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    kind: str  # the name of a class in `errors`
    message: str


News = Loading | Ready | Pieces | Done | Failed


class Report(Struct):
    call: int
    news: News


decode_order, decode_report = msgpack.Decoder(Order).decode, msgpack.Decoder(Report).decode


def frame(message: Order | Report) -> bytes:
    data = msgpack.encode(message)
    return LENGTH.pack(len(data)) + data
