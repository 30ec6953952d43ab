"""The messages between routers and workers, and the frame of every message.

A frame is a protocol version, then MessagePack: nothing is unpickled.

Releases of one PROTOCOL_VERSION share a fleet during an upgrade. Without raising it, a release may add:

- a field with a default, if the other side can do without it: an earlier release ignores it, and never sends it;
- a kind of message, on the same terms: an earlier release counts it as dropped, and keeps its session;
- a field of `SamplingParams` or `Grammar`, or a kind of grammar: an earlier worker fails the request that uses it,
  rather than give another reply;
- a counter or a histogram.

Anything else raises it: to remove or rename a field, to change its type or meaning, or to add to another `Literal`.
"""

from collections import Counter
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from disagg.staging import Staging, staging_of
from engine.identity import Identity
from engine.machine.memory import MemoryTag
from engine.request import Request, RequestOutput
from engine.settings import Role
from engine.weights.drafter_tensors import DrafterTensors

PROTOCOL_VERSION = 3  #: Messages between processes (the first byte of each)
_REFUSAL, _MISMATCH = 0, 255  # in place of a version: the rest is text, which every release can read

HEARTBEAT_SECONDS = 0.25
HOW_TO_START_AFRESH = "to discard the saved state and serve --model-path, launch the router with --fresh"

# A message with a number beyond these is garbage. Its reader would add to it, and be unable to send or show the sum.
Count = Annotated[int, Meta(ge=0, le=2**32)]
Serial = Annotated[int, Meta(ge=0, le=2**62)]  # only grows, and may be the time of day in nanoseconds
Figure = Annotated[float, Meta(ge=-(2.0**62), le=2.0**62)]  # so not NaN

_ON_THE_WIRE = {"info": "seat", "applied": "standing", "outputs": "bursts", "transfer": "fill"}


class Message(Struct, tag=True, omit_defaults=True, rename=_ON_THE_WIRE):
    pass


# Control is state, not commands: the router says what it wants, and each rank says where it stands.


class Weights(Struct, frozen=True, omit_defaults=True):
    """By default, those that the fleet was launched with."""

    version: str = "default"  # the user's label, on which nothing depends
    file: str | None = None  # the id of the staged copy
    digest: str = ""
    staged_at: Serial = 0
    labelled_at: Serial = 0

    def is_newer_than(self, other: "Weights") -> bool:
        return (self.staged_at, self.labelled_at) > (other.staged_at, other.labelled_at)


class State(Struct, frozen=True, omit_defaults=True):
    serial: Serial  # grows with each change, whichever router makes it
    weights: Weights = Weights()
    paused: bool = False
    flushes: Serial = 0
    ticket: str | None = field(default=None, name="staging")
    drained: tuple[str, ...] = ()  # workers' ids
    roles: dict[str, Role] = {}  # of the workers that were given one since their launch
    retractions: Serial = 0  # at each, every router takes back its running requests
    aborts: Serial = 0  # or ends them
    released: tuple[MemoryTag, ...] = ()  # nothing is served, and no memory comes back, until it is empty
    adapters: dict[str, str] = {}  # by name, the id of each one's content, which is that of its file too

    @property
    def staging(self) -> Staging | None:
        return staging_of(self.ticket) if self.ticket else None

    @property
    def staged_file(self) -> str | None:
        return staging.file if (staging := self.staging) else None

    @property
    def files(self) -> set[str]:
        """All that it names."""
        return set(filter(None, (self.weights.file, self.staged_file, *self.adapters.values())))


class Prepared(Struct, frozen=True):
    """The verdict on what was staged."""

    ticket: str = field(name="file")
    digest: str = ""
    error: str = ""

    @property
    def file(self) -> str | None:
        return staging_of(self.ticket).file


class AppliedState(Struct, frozen=True, omit_defaults=True):
    serial: Serial = 0  # of the state that it is in
    weights: Weights = Weights()
    prepared: Prepared | None = None
    heard: State | None = None  # the one that it follows, unless this router has just said the same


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
    host: str = ""
    release: str = ""


class Loading(Message):
    info: RankInfo
    progress: Figure


class Stats(Struct):
    running: Count = 0
    queued: Count = 0
    pages_in_use: Count = 0
    pages_cached: Count = 0
    pages_total: Count = 0
    counters: dict[str, Figure] = {}
    rolling_pages_in_use: Count = 0
    rolling_pages_cached: Count = 0
    rolling_pages_total: Count = 0
    backlog: Count = 0  # pages that it has yet to compute for other ranks


class Others(Struct, frozen=True, omit_defaults=True):
    """What a rank that has several routers tells each about the rest."""

    routers: Count = 0  # that have taken it in
    requests: Count = 0  # theirs on this rank
    arrivals: Serial = 0  # the highest count of any, so that all number their requests as one router would
    granted: int = 0  # the ticket of this router's `Claim`, once its turn has come
    is_claimed: bool = False  # by one of the rest


CancelScope = Literal["id", "running", "all"]


class Cancel(Struct, frozen=True):
    """An abort that was made through one router, on its way to the others."""

    router: str
    number: int
    scope: CancelScope
    id: str = ""


class Register(Message):
    session: int  # grows each time the worker starts afresh
    info: RankInfo
    identity: Identity  # as it was launched; `applied` has any weights that it has taken since
    tokenizer: str  # a digest of its file, which must be the router's
    vocab_size: Count
    context_length: Count  # the longest request that it can hold
    stats: Stats
    kv_endpoint: str | None = None  # where a prefill worker takes fetches
    tensor_shapes: dict[str, tuple[int, ...]] = {}
    applied: AppliedState = AppliedState()
    drafter_tensors: DrafterTensors | None = None
    others: Others | None = None
    cached: list[bytes] = []  # the names of its pages
    takes_adapters: bool = False


class Report(Message):
    session: int
    stats: Stats
    progress: int | None  # kernels and masks finished, if a step is in flight
    outputs: list[RequestOutput] = []
    applied: AppliedState = AppliedState()  # which is what computed the outputs
    observations: list[tuple[str, Figure]] = []  # for histograms
    number: int = 0  # from 1 in each session
    queued: list[tuple[str, Figure]] = []  # requests that have left the queue, and their seconds in it
    others: Others | None = None
    cached: list[list[bytes]] = []  # for requests of other routers that began or ended, the names of their pages
    cancels: list[Cancel] = []
    returned: list[tuple[str, int]] = []  # requests, and their attempts, that another router's claim has turned out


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
    arrivals: Serial = 0  # the router's count


class Abort(Command):
    id: str


class Heartbeat(Command):
    """The fleet's state, repeated whether or not it has changed."""

    prefill_endpoints: list[str]
    state: State
    router: str = ""  # differs for each process
    prefill_backlogs: list[Count] = []  # for each of those endpoints, as last reported


class Claim(Command):
    """Asks a rank to turn other routers' requests out, so that a suspect can run alone."""

    ticket: int  # 0 withdraws it


class Relay(Command):
    """For the rank to report to every router, the sender too."""

    cancel: Cancel


class _RequestHead(Struct):
    id: str
    tokens: list[int]
    attempt: int = 0


class _Envelope(Struct):
    session: int
    number: int
    request: _RequestHead | None = None


class Unknown(Command):
    """Stands for a command of a later release. It is never sent."""

    request: _RequestHead | None


class Rejoin(Message):
    """The router does not know this session: drop everything and register again."""

    session: int


ToWorker = Submit | Abort | Heartbeat | Claim | Relay | Rejoin | ReadWeights | WeightBytes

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


class Mismatch(Refused):
    """It differs from workers that are serving."""


T = TypeVar("T")
to_router: msgspec.msgpack.Decoder[ToRouter] = msgspec.msgpack.Decoder(ToRouter)
to_worker: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
to_rank = msgspec.msgpack.Decoder(Wake)
_envelope = msgspec.msgpack.Decoder(_Envelope)


def encode(message: Message | Refused) -> bytes:
    if isinstance(message, Refused):
        return bytes([_MISMATCH if isinstance(message, Mismatch) else _REFUSAL]) + str(message).encode()
    return bytes([PROTOCOL_VERSION]) + msgspec.msgpack.encode(message)


def decode(frame: bytes, expected: msgspec.msgpack.Decoder[T]) -> T:
    """Raises Garbage; or Refused, if the frame is the router's refusal."""
    if not frame:
        raise Garbage("empty frame")
    if frame[0] in (_REFUSAL, _MISMATCH) and expected is to_worker:
        raise (Refused if frame[0] == _REFUSAL else Mismatch)(frame[1:].decode(errors="replace"))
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


def read_from_router(frame: bytes, counters: Counter[str]) -> ToWorker | Unknown | None:
    """A command that cannot be read still has its number, or the next would seem to follow one that was lost."""
    if message := read(frame, to_worker, counters):
        return message
    envelope = read(frame, _envelope, Counter())
    return Unknown(envelope.request, session=envelope.session, number=envelope.number) if envelope else None
