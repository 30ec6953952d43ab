"""A request on a worker: what lasts (the sequence), and what a retraction takes away (its block table)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import isnan

from engine.cache.pages import chain_next
from engine.request import Finish, Request, RequestOutput, RequestStats, Token
from engine.schedule.constraint import Constraint
from engine.schedule.plan import Outcome

_MOST_LOST_TRANSFERS = 2
_MOST_LOST_RESTORES = 3
_NO_STATS = RequestStats()
OnStart = Callable[[], object] | None  # called when a sequence first leaves the queue


class Sequence:
    def __init__(
        self,
        request: Request,
        context_length: int,
        chain_start: bytes,
        keeps_pages: bool,
        constraint: Constraint | None,
        on_start: OnStart,
    ) -> None:
        self.request = request
        self.params = request.params
        self.priority = request.arrival, request.id
        self.tokens = list(request.tokens)
        self.keeps_pages = keeps_pages  # it stays, with its pages, until it is aborted
        self.constraint = constraint
        self.on_start, self.has_started = on_start, False
        self.table: BlockTable | None = None
        self.tokens_computed = 0  # of its own token list, on any worker
        self.lost_transfers = 0  # its prefill worker was lost while computing them
        self.lost_restores = 0  # a tier did not bring the pages that it had listed
        self.vain_waits = 0  # it waited for others' KV pages, and their rolling pages did not come
        self.pages_on_offer = 0  # leading pages that the worker which asked for the rest can lend
        self.stats = RequestStats()
        self.scores: list[Token] = []
        new_tokens = self.params.max_new_tokens
        self.samples = new_tokens != 0
        self.limit = context_length if new_tokens is None else min(context_length, request.prompt_length + new_tokens)
        self._chain = [chain_start]

    @property
    def bootstrap_end(self) -> int:
        """Positions to compute before it decodes, or ends. The last token is an input only for sampling the next."""
        return len(self.tokens) if self.samples else len(self.tokens) - 1

    @property
    def first_output(self) -> int:
        """The first position whose logits are needed. Pages hold none, so no hit or transfer may reach it."""
        scoring = self.params.score_from is not None and len(self.tokens) == self.request.prompt_length
        return (self.params.score_from if scoring and self.params.score_from else len(self.tokens)) - 1

    @property
    def first_routed(self) -> int | None:
        """The first position whose experts it has yet to report, if it asks. The prompt's go with the first token."""
        if self.params.experts_from is None or len(self.tokens) == self.request.prompt_length:
            return self.params.experts_from
        return len(self.tokens) - 1

    @property
    def may_fetch(self) -> bool:
        """A request that kills prefill workers must not go round them all."""
        return not self.request.alone and self.lost_transfers < _MOST_LOST_TRANSFERS

    @property
    def may_restore(self) -> bool:
        return not self.request.alone and self.lost_restores < _MOST_LOST_RESTORES

    def rename_pages(self, chain_start: bytes) -> None:
        self._chain = [chain_start]

    def page_names(self, start: int, end: int, page_size: int) -> list[bytes]:
        for index in range(len(self._chain) - 1, end):
            self._chain.append(chain_next(self._chain[-1], self.tokens[index * page_size : (index + 1) * page_size]))
        return self._chain[start + 1 : end + 1]

    def take(self, outcome: Outcome, verified: bool) -> RequestOutput:
        """Append a step's tokens up to the first that ends the request, and report them."""
        request, tokens, stats, scores = self.request, self.tokens, self.stats, self.scores
        start, kept, finish = len(tokens), outcome.tokens, None if self.samples else Finish("length")
        if start == len(request.tokens):
            stats.cached_tokens = min(max(0, self.bootstrap_end - self.tokens_computed), request.prompt_length)
        for token in kept:
            if isnan(token.logprob):
                finish = NOT_FINITE
                break
            tokens.append(token.id)
            if token.id in self.params.stop_token_ids:
                finish = Finish("stop")
                break
            if len(tokens) >= self.limit:
                finish = Finish("length")
                break
        if finish:
            kept = kept[: len(tokens) - start]
        if verified:
            stats.verify_steps += 1
            stats.drafted_tokens += outcome.drafted
            stats.accepted_tokens += len(kept) - 1 if kept else 0
        if scores and any(isnan(score.logprob) for score in scores):
            kept, scores, finish = [], [], NOT_FINITE
        self.scores = []
        experts = self.table.experts.take_unreported(len(tokens) - 1) if self.table and self.table.experts else b""
        if stats == _NO_STATS:
            return RequestOutput(request.id, request.attempt, start, kept, scores, None, finish, experts)
        self.stats = RequestStats()
        return RequestOutput(request.id, request.attempt, start, kept, scores, stats, finish, experts)


NOT_FINITE = Finish("error", "no token can be chosen: the logits are not finite, or every token is banned")


class ExpertRows:
    """The experts of a block table's positions, each kept until it has been reported and its page is complete."""

    def __init__(self, first: int) -> None:
        self._next = first  # to report
        self._unreported: dict[int, bytes] = {}
        self._computed: dict[int, bytes] = {}

    def add_known(self, start: int, rows: Iterable[bytes]) -> None:
        self._unreported |= {position: row for position, row in enumerate(rows, start) if position >= self._next}

    def add_computed(self, start: int, rows: tuple[bytes, ...]) -> None:
        self.add_known(start, rows)
        self._computed.update(enumerate(rows, start))

    def take_unreported(self, end: int) -> bytes:
        positions, self._next = range(self._next, end), max(self._next, end)
        return b"".join(map(self._unreported.pop, positions))

    def take_computed(self, positions: range) -> bytes:
        """Empty unless it has them all."""
        rows = [self._computed.pop(position, b"") for position in positions]
        return b"".join(rows) if all(rows) else b""


@dataclass(eq=False, slots=True)
class BlockTable:
    """A sequence's row and pages. Results that come back for a block table that has ended are dropped."""

    seq: Sequence
    row: int
    pages: list[int]
    shared: int  # leading pages that others may hold too, or write for it
    found: int  # leading pages that were in the cache, or promised to it
    live: bool = True
    mixed: bool = False  # it kept its KV across a change of weights, so no name fits its pages
    sealed: int = 0  # leading pages that are complete
    planned: int = 0  # bootstrap positions that are there or on their way
    mapped: int = 0  # leading pages that are in the device's table
    decoding: bool = False  # a step has sampled for it, so its length is in the FutureMap
    in_flight: list[int] = field(default_factory=list)  # the most tokens that each uncommitted step can add
    drafts: int = 0  # the most that its last step stashed
    stored: list[int] | None = None  # how far each tier can fill its pages, once they have been asked
    experts: ExpertRows | None = None  # if its request asks for them
    # The rest is for models with rolling pages.
    rolling: dict[int, int] = field(default_factory=dict)  # those that it holds, by rising place in the chain
    rolling_end: int = 0  # places below this have been given a page, or need none
    rolling_mapped: int = 0
    slot: int = -1  # the one that holds its recurrent state
    stops: set[int] = field(default_factory=set)  # after so many pages, some request is likely to go on
