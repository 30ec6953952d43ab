"""What a simulated fleet is made of, and what each thing that it does costs. All times are in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Protocol

from msgspec import Meta, Struct

from engine.limits import Limits
from engine.settings import Role, Settings

Seconds = Annotated[float, Meta(ge=0, le=1e6)]


class Batch(NamedTuple):
    """One rank's part of a step. The lists have an entry for each row, decoding rows first."""

    starts: list[int]  # positions whose KV the row already has
    lengths: list[int]  # positions that it computes: a chunk of a prompt, or one token and its drafts
    decoding: int  # how many of the rows decode
    outputs: int  # rows of logits
    draft_steps: int  # drafts to propose for each row, after the forward pass
    pooled_tokens: int  # planned by all the ranks that share the MLP, this one included
    drafter_rests: bool = False  # it skips this step's positions
    lags: Sequence[int] = ()  # positions that it skipped earlier and now makes up; empty if no row has any


class Costs(Protocol):
    def forward(self, batch: Batch) -> float:
        """Device time from the start of a step until its tokens are sampled."""

    def draft(self, batch: Batch) -> float:
        """Device time of the drafter afterwards. Asked only if there is one, and then even for no drafts."""

    def host(self, batch: Batch) -> float:
        """Host time of one turn of the loop: sockets, plan, vote, launch and commit."""

    def copy(self, size: int) -> float:
        """Host time to take `size` bytes of pages out of the pool, or to put them in."""


@dataclass(frozen=True)
class FlatCosts:
    """For when the times matter little."""

    step: float = 0.01
    token: float = 0.0
    turn: float = 0.0

    def forward(self, batch: Batch) -> float:
        return self.step + self.token * sum(batch.lengths)

    def draft(self, batch: Batch) -> float:
        return self.step / 10 * batch.draft_steps

    def host(self, batch: Batch) -> float:
        return self.turn

    def copy(self, size: int) -> float:
        return 0.0


@dataclass(frozen=True)
class Link:
    """A rank's network port. Pages queue for it, in each direction apart."""

    latency: float = 1e-4
    bandwidth: float = 1e10  # bytes a second


class RouterCosts(Struct, frozen=True, forbid_unknown_fields=True):
    """Of a router's one thread. A cost model holds them under these names."""

    per_request: Seconds
    per_request_and_rank: Seconds  # placement looks at every decode rank
    per_prompt_token: Seconds
    per_message: Seconds  # to or from a worker
    per_message_and_prefill_worker: Seconds
    per_burst: Seconds  # one step's tokens for one request: an event of its stream


@dataclass(frozen=True)
class Workers:
    """Workers that are alike. Tensor parallelism is a matter of `costs`, since only the leader plans."""

    role: Role
    count: int
    limits: Limits  # of each rank
    costs: Costs = FlatCosts()
    dp_size: int = 1
    dp_attention: bool = False
    link: Link = Link()
    shares_core: bool = False  # host and device take turns on one core, so overlap hides nothing


@dataclass(frozen=True)
class Layout:
    workers: tuple[Workers, ...]
    settings: Settings = field(default_factory=Settings)  # for overlap, caching, draft length, queues and timeouts
    page_bytes: int = 1 << 20
    router: RouterCosts = RouterCosts(0, 0, 0, 0, 0, 0)
    acceptance: float = 0.7  # the chance that a draft is accepted, if those before it were
    proposal: float = 1.0  # the chance that the drafter has anything to propose for a row
    drafts_by_floor: bool = False  # as NGRAM does; a simulated draft has no chance of its own, so predictions do not
    vocab_size: int = 1 << 30
    seed: int = 0
    rolling_page_bytes: int = 0
    routers: int = 1
    lease_seconds: float = 10.0  # in the store that several share

    @property
    def nominal_bytes(self) -> tuple[int, int]:
        return self.page_bytes, self.rolling_page_bytes
