"""The messages between routers and workers, and the frame of every message.

A frame is a protocol version, then MessagePack: nothing is unpickled.
"""

from collections import Counter
from typing import TypeVar

import msgspec
from msgspec import Struct

from engine.identity import Identity
from engine.request import Request, RequestOutput
from engine.settings import Role
from engine.weights.drafter_tensors import DrafterTensors

PROTOCOL_VERSION = 2  #: Messages between processes (the first byte of each)
_REFUSAL = 0  # in place of a version: the rest is text, which every release can read

HEARTBEAT_SECONDS = 0.25
HOW_TO_START_AFRESH = "to discard the saved state and serve --model-path, launch the router with --fresh"


_ON_THE_WIRE = {"info": "seat", "applied": "standing", "outputs": "bursts", "transfer": "fill"}


class Message(Struct, tag=True, omit_defaults=True, rename=_ON_THE_WIRE):
    pass


# Control is state, not commands: the router says what it wants, and each rank says where it stands.


class Weights(Struct, frozen=True, omit_defaults=True):
    """By default, those that the fleet was launched with."""

    version: str = "default"  # the user's label, on which nothing depends
    file: str | None = None  # the id of the staged copy
    digest: str = ""
    staged_at: int = 0
    labelled_at: int = 0

    def is_newer_than(self, other: "Weights") -> bool:
        return (self.staged_at, self.labelled_at) > (other.staged_at, other.labelled_at)


class State(Struct, frozen=True, omit_defaults=True):
    serial: int  # differs after each change, and between routers
    weights: Weights = Weights()
    paused: bool = False
    flushes: int = 0
    staging: str | None = None  # a file to fetch and examine, but not yet to load


class Prepared(Struct, frozen=True):
    """What came of fetching and examining a file."""

    file: str
    digest: str = ""
    error: str = ""


class AppliedState(Struct, frozen=True, omit_defaults=True):
    serial: int = 0  # of the state that it is in
    weights: Weights = Weights()
    prepared: Prepared | None = None


# Between a worker and the router, which passes them on if its own host lacks the file


class ReadWeights(Message):
    file: str
    offset: int
    asker: str = ""


class WeightBytes(Message):
    file: str
    offset: int
    file_size: int
    data: bytes
    asker: str = ""


# From a worker to the router


class RankInfo(Struct, frozen=True):
    """Who is speaking: one rank of a worker, for itself and for any tensor-parallel followers."""

    worker: str
    worker_pid: int
    role: Role
    rank: int
    pids: tuple[int, ...]  # its own, then those of its followers, which are the next ranks
    voters: int = 1  # the worker's ranks, if they vote on every step


class Loading(Message):
    info: RankInfo
    progress: float


class Stats(Struct):
    running: int = 0
    queued: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0
    pages_total: int = 0
    counters: dict[str, float] = {}
    rolling_pages_in_use: int = 0
    rolling_pages_cached: int = 0
    rolling_pages_total: int = 0


class Register(Message):
    session: int  # grows each time the worker starts afresh
    info: RankInfo
    identity: Identity  # as it was launched; `applied` has any weights that it has taken since
    tokenizer: str  # a digest of its file, which must be the router's
    vocab_size: int
    context_length: int  # the longest request that it can hold
    stats: Stats
    kv_endpoint: str | None = None  # where a prefill worker takes fetches
    tensor_shapes: dict[str, tuple[int, ...]] = {}
    applied: AppliedState = AppliedState()
    drafter_tensors: DrafterTensors | None = None


class Report(Message):
    session: int
    stats: Stats
    progress: int | None  # kernels and masks finished, if a step is in flight
    outputs: list[RequestOutput] = []
    applied: AppliedState = AppliedState()
    observations: list[tuple[str, float]] = []  # for histograms
    number: int = 0  # from 1 in each session


class Leaving(Message):
    """The worker was told to stop, so its end is no crash."""


ToRouter = Loading | Register | Report | Leaving | ReadWeights | WeightBytes

# From the router to a worker


class Command(Message, kw_only=True):
    """Numbered within a session, as reports are, since a connection that breaks and mends loses messages unseen."""

    session: int = 0
    number: int = 0


class Submit(Command):
    request: Request


class Abort(Command):
    id: str


class Heartbeat(Command):
    """The fleet's state, repeated whether or not it has changed."""

    prefill_endpoints: list[str]
    state: State


class Rejoin(Message):
    """The router does not know this session: drop everything and register again."""

    session: int


ToWorker = Submit | Abort | Heartbeat | Rejoin | ReadWeights | WeightBytes

# From a data-parallel rank to the others


class Wake(Message, tag="Ring"):
    votes: int  # how many the group had held when this rank woke


class Garbage(Exception):
    """A frame that is not one of the expected messages."""


class OtherVersion(Garbage):
    def __init__(self, version: int) -> None:
        super().__init__(f"protocol version is {version}, but the fleet's is {PROTOCOL_VERSION}")


class Refused(Exception):
    """The router will not have this worker."""


T = TypeVar("T")
to_router: msgspec.msgpack.Decoder[ToRouter] = msgspec.msgpack.Decoder(ToRouter)
to_worker: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
to_rank = msgspec.msgpack.Decoder(Wake)


def encode(message: Message | Refused) -> bytes:
    if isinstance(message, Refused):
        return bytes([_REFUSAL]) + str(message).encode()
    return bytes([PROTOCOL_VERSION]) + msgspec.msgpack.encode(message)


def decode(frame: bytes, expected: msgspec.msgpack.Decoder[T]) -> T:
    """Raises Garbage; or Refused, if the frame is the router's refusal."""
    if not frame:
        raise Garbage("empty frame")
    if frame[0] == _REFUSAL and expected is to_worker:
        raise Refused(frame[1:].decode(errors="replace"))
    if frame[0] != PROTOCOL_VERSION:
        raise OtherVersion(frame[0])
    try:
        return expected.decode(memoryview(frame)[1:])
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Garbage(str(error)) from None


def read(frame: bytes, expected: msgspec.msgpack.Decoder[T], counters: Counter[str]) -> T | None:
    """As `decode`, but garbage is counted and dropped."""
    try:
        return decode(frame, expected)
    except Garbage:
        counters["dropped_messages"] += 1
        return None
