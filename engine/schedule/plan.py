"""What the scheduler asks of a step, and what it gets back. Both are plain data."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from engine.request import SamplingParams, Token

_LENGTH, _MASKED = attrgetter("length"), attrgetter("masked")


class Binding(NamedTuple):
    """A request takes over a row."""

    row: int
    tokens: list[int]
    prompt_length: int
    params: SamplingParams
    state: tuple[int, int] | None = None  # for a recurrent model: its slot, and the position that it starts from
    salt: str = ""  # a drafter may share what it learns among rows with the same


class Mapping(NamedTuple):
    """Pages are added to a row's table, from `offset` on."""

    row: int
    offset: int
    pages: list[int]


class Work(Struct, frozen=True, array_like=True, gc=False):
    """A run of positions that one row computes."""

    row: int
    start: int | None  # None: where the row's previous step ended, which only the FutureMap knows
    length: int  # at most this, if `start` is None
    outputs: int  # how many of the last positions need logits
    samples: bool
    top_logprobs: int = 0
    masked: bool = False  # a grammar decides what it may sample


@dataclass
class Plan:
    work: list[Work] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    mappings: list[Mapping] = field(default_factory=list)
    rolling_mappings: list[Mapping] = field(default_factory=list)  # -1 where a boundary gets no snapshot
    draft_steps: int = 0  # drafts to propose for the next step
    draft_floor: float = 0.0  # the least chance of being accepted that makes one worth verifying
    drafter_rests: bool = False  # it skips this step's positions, which become a later step's `lags`
    lags: list[int] = field(default_factory=list)  # for each of `work`, or empty
    adapters: list[str] = field(default_factory=list)  # for each of `work`, its adapter's id or ""; empty if none has
    rank_adapters: bool = False  # some rank that voted has an adapter
    rank_tokens: list[int] = field(default_factory=list)  # `tokens` of each rank that voted

    @property
    def tokens(self) -> int:
        return sum(map(_LENGTH, self.work))

    @property
    def masked(self) -> bool:
        return any(map(_MASKED, self.work))


# By the index of a `Work`: for each token that it may sample, a bit for each allowed token id, in 32-bit words.
Masks = dict[int, bytes]


class Outcome(Struct, frozen=True, gc=False):
    """What came of one `Work`."""

    tokens: list[Token]  # the accepted drafts, then one more
    scores: list[Token]  # of prompt tokens
    drafted: int
    experts: tuple[bytes, ...] = ()  # if its request asks: a row for each position, but for the drafts that failed


@dataclass
class Result:
    outcomes: list[Outcome]
    seconds: float = 0.0  # of device time: this forward pass and the drafting that came before it
