"""The router's record of one request. A token exists once it has been appended here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from disagg.routing.membership import Member
from engine.request import Finish, Request, RequestOutput, RequestStats, SamplingParams, Token

CRASHES_BEFORE_ISOLATION = 2
CRASHES_BEFORE_FAILURE = 4


OnChange = Callable[["Record"], object]  # hears of a request's acceptance, of each output, and of its end


class Submission(NamedTuple):
    """A request as a client gives it."""

    id: str
    prompt: list[int]
    params: SamplingParams
    cache_salt: str = ""
    resumed: Sequence[int] = ()  # output tokens that it goes on from
    trace: str = ""  # joins its name in every process's log
    aliases: Sequence[str] = ()  # the ids of its batch, and of its prompt's samples, which abort it too
    priority: int = 0  # lower is sooner


class Record:
    def __init__(self, id: str, request: Request, aliases: Sequence[str], on_change: OnChange, number: int = 0) -> None:
        self.id, self.aliases, self.on_change = id, aliases, on_change
        self.number = number  # in the order of arrival, whatever its priority
        self.request = request  # of the current attempt
        self.tokens: list[Token] = []
        self.position = len(request.tokens)  # of its next token
        self.scores: list[Token] = []
        self.experts = bytearray()  # a row for each position but the last, from the first that it asked for
        self.scored_by: str | None = None  # the label of the weights
        self.versions: list[tuple[str, int]] = []  # each label of the weights, and the index of its first token
        self.stats = RequestStats()
        self.finish: Finish | None = None
        self.failovers = 0
        self.served_by: list[str] = []  # the workers that it was sent to, in order
        self.queue_seconds = 0.0  # on the first of them
        self.crashes = 0  # of workers that held it, since its last token
        self._lost: tuple[Member, ...] = ()  # the ranks that the last of those crashes took
        self.is_accepted = False
        self.worker: Member | None = None
        self.page_names: list[bytes] = []  # as far as they have been needed; the list may be shared, so never changed
        self.named_under = ""  # the identity in those names
        self._given = request.tokens  # the prompt, and any tokens that it resumes from

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= CRASHES_BEFORE_ISOLATION

    def blame(self, lost: Member) -> None:
        """A worker's ranks die one after another, so a request that is passed along them has met one crash."""
        if self._lost and all(each.info.worker == lost.info.worker and each.id != lost.id for each in self._lost):
            self._lost += (lost,)
        else:
            self.crashes, self._lost = self.crashes + 1, (lost,)

    def all_tokens(self) -> list[int]:
        return self._given + [token.id for token in self.tokens]

    def next_attempt(self) -> None:
        """From here, whatever the last worker still sends is dropped."""
        request = self.request
        self.request = replace(request, tokens=self.all_tokens(), attempt=request.attempt + 1, alone=self.is_suspect)

    def append(self, output: RequestOutput, version: str) -> None:
        if output.stats:
            is_late = self.tokens and output.stats.cached_tokens  # only its first bootstrap's hits count
            self.stats.add(replace(output.stats, cached_tokens=0) if is_late else output.stats)
        if output.tokens:
            self.crashes, self._lost = 0, ()
            if not self.versions or self.versions[-1][0] != version:
                self.versions.append((version, len(self.tokens)))
        if output.scores:
            self.scores += output.scores
            self.scored_by = version
        if output.experts:
            self.experts += output.experts
        self.is_accepted = True
        self.tokens += output.tokens
        self.position += len(output.tokens)
