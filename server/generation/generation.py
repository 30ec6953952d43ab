"""The one mechanism under every API: submit a call's requests, tell what comes of them, and always let them go.

with closing(Generation(service, ticket, reqs)) as generation:
    await generation.start()
    async for delta in generation.stream():
        ...  # delta.events
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping

from disagg.routing.record import Record
from engine.errors import RequestError
from engine.request import Finish
from server.errors import GenerationFailed, spelled
from server.generation.admission import admit
from server.generation.choice import Choice, Delta, usage_of
from server.generation.logprob_budget import LogprobBudget
from server.generation.sampling import TokenizedRequest
from server.service import Service, Ticket
from server.turns import STREAMS_PER_ROUND

_TOOL_SCHEMA = re.compile(r"tools\[\d+\]\.function\.parameters(?=#)")  # as a grammar labels it


class Generation:
    """The router's records grow whatever their reader does, so a slow one delays nobody."""

    def __init__(
        self, service: Service, ticket: Ticket, reqs: list[TokenizedRequest], spelling: Mapping[str, str] = {}
    ) -> None:
        """`spelling` has the caller's names for fields, where they are not the engine's."""
        self.choices: list[Choice] = []
        self._service, self._ticket, self._reqs, self._spelling = service, ticket, reqs, spelling
        self._budget = LogprobBudget(service, reqs, spelling.get("logprobs", "logprobs"))
        self._changed: dict[int, None] = {}  # the choices to look at, in order
        self._waiter: asyncio.Future[None] | None = None  # cheaper than an Event, and there is one for each token
        self._is_woken = False
        self._failure: Exception | None = None
        self._only_ends = False

    async def start(self, is_repeat: bool = False) -> None:
        """A repeat may find its first run still open, if that has not yet noticed that its client has gone."""
        self._budget.report()
        with spelled(self._spelling):
            await admit(self._service, self._ticket, self._reqs, self.choices, self._on_change, is_repeat)

    async def accepted(self) -> None:
        """Until workers have taken every choice. Raises if they refuse one."""
        for choice in self.choices:
            while not (choice.record.is_accepted or choice.record.finish):
                self._waiter = asyncio.get_running_loop().create_future()
                await self._waiter
            _raise_if_failed(choice.req, choice.record.finish, self._spelling)

    async def stream(self, with_events: bool = True) -> AsyncIterator[Delta]:
        """Each delta has all that came for its choice since the one before."""
        async for choice in self.news():
            yield choice.advance(with_events=with_events)

    async def news(self) -> AsyncIterator[Choice]:
        """Each choice that has just read more, until all have read their ends."""
        unfinished, loop = len(self.choices), asyncio.get_running_loop()
        while unfinished:
            if not self._is_woken:
                self._waiter = loop.create_future()
                await self._waiter
            changed, self._changed, self._is_woken = self._changed, {}, False
            for count, index in enumerate(changed):
                if not count % STREAMS_PER_ROUND:
                    await self._service.turns.take(min(STREAMS_PER_ROUND, len(changed) - count))
                if self._failure:
                    raise self._failure
                if (choice := self.choices[index]).awaits_scores:
                    self._changed[index] = None
                elif choice.has_news:
                    self._read(choice)
                    unfinished -= choice.ending is not None
                    yield choice

    async def ended(self) -> AsyncIterator[Delta]:
        """Each choice whole, as it ends. That is cheaper than token by token, but leaves their latencies unmeasured."""
        self._only_ends = not any(req.text.stop or req.detokenizer for req in self._reqs)  # or their text may end them
        async for delta in self.stream(with_events=False):
            if delta.choice.finish is not None:
                yield delta.choice.whole()

    async def whole(self, on_progress: Callable[[Choice], object]) -> list[Delta]:
        """One delta for each choice. Parsing a text at once is cheaper than token by token."""
        async for choice in self.news():
            choice.advance(with_events=False)
            on_progress(choice)
        choices = self.choices
        size = sum(len(choice.tokens) for choice in choices if choice.req.parser)
        return await self._service.model.offload(size, lambda: [choice.whole() for choice in choices])

    def close(self) -> None:
        """Harmless to repeat."""
        choices, self.choices = self.choices, []  # records refer to this, and a cycle would wait for the collector
        for choice in choices:
            self._service.fleet.close(choice.record)
        if choices and (span := self._ticket.span):
            reasons = [each.finish.reason if each.finish else "abort" for each in choices]
            span.count(usage_of(choices), reasons, self._ticket.arrived, choices[0].req.adapter)
        self._budget.release()
        self._ticket.hold(0, 0)

    def _on_change(self, index: int, record: Record) -> None:
        if self._ticket.span:
            self._ticket.span.notice(record)
        if record.finish or not self._only_ends:
            self._changed[index], self._is_woken = None, True
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)
        if self._budget.is_watched:
            try:
                self._budget.spend(index, len(record.tokens))
            except (RequestError, GenerationFailed) as error:
                self._failure = self._failure or error
                asyncio.get_running_loop().call_soon(self._service.fleet.close, record)  # once the fleet has returned

    def _read(self, choice: Choice) -> None:
        start, metrics = choice.length, self._service.metrics
        choice.read()
        count = choice.length - start
        before, choice.elapsed = choice.elapsed, time.monotonic() - self._ticket.arrived
        metrics.generated_tokens += count
        if count and not start:
            metrics.latencies.first_token.observe(choice.elapsed)
        elif count:
            metrics.latencies.inter_token.observe((choice.elapsed - before) / count, count)
        if choice.ending is not None:
            metrics.latencies.request.observe(choice.elapsed)
            choice.ended_under = self._service.fleet.weight_version
            self._service.fleet.close(choice.record)
            _raise_if_failed(choice.req, choice.ending, self._spelling)


def _raise_if_failed(req: TokenizedRequest, finish: Finish | None, spelling: Mapping[str, str]) -> None:
    if finish is not None and finish.reason == "refused":
        problem = _TOOL_SCHEMA.sub(lambda found: spelling.get(found[0], found[0]), finish.message)
        raise RequestError(finish.field or req.grammar_field, f"is refused: {problem}")
    if finish is not None and finish.reason == "error":
        raise GenerationFailed(f"generation failed: {finish.message}")
