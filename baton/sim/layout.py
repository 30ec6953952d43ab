"""What a simulated fleet is made of, and what each thing that it does costs. All times are in seconds."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from engine.limits import Limits
from engine.settings import Role, Settings


class Batch(NamedTuple):
    """One rank's part of a step. The lists have an entry for each row, decoding rows first."""

    starts: list[int]  # positions whose KV the row already has
    lengths: list[int]  # positions that it computes: a chunk of a prompt, or one token and its drafts
    decoding: int  # how many of the rows decode
    outputs: int  # rows of logits
    draft_steps: int  # drafts to propose for each row, after the forward pass
    pooled_tokens: int  # planned by all the ranks that share the MLP, this one included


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


@dataclass(frozen=True)
class RouterCosts:
    """Of the router's one thread."""

    request: float = 0.0
    prompt_token: float = 0.0
    rank: float = 0.0  # for each request, and each decode rank that it could go to
    message: float = 0.0  # to or from a worker
    output: float = 0.0  # one step's tokens for one request: an event of its stream
    token: float = 0.0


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
    router: RouterCosts = RouterCosts()
    acceptance: float = 0.7  # the chance that a draft is accepted, if those before it were
    proposal: float = 1.0  # the chance that the drafter has anything to propose for a row
    vocab_size: int = 1 << 30
    seed: int = 0
