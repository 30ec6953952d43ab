"""A request, for a reader on asyncio."""

import asyncio

from disagg.routing.fleet import Fleet
from disagg.routing.record import Submission
from engine.request import Finish


class Stream:
    """One request's record, as it grows. Each reader keeps its own cursor, so a slow one delays nobody."""

    def __init__(self, fleet: Fleet, submission: Submission) -> None:
        """Submits it. Raises what `Fleet.submit` does."""
        self._fleet, self._changed = fleet, asyncio.Event()
        changed = self._changed.set  # a callback that held the stream would leave each reply to the garbage collector
        self._record = record = fleet.submit(submission, lambda _: changed())
        self.id, self.tokens, self.scores = record.id, record.tokens, record.scores
        self.stats, self.versions = record.stats, record.versions

    @property
    def finish(self) -> Finish | None:
        return self._record.finish

    @property
    def scored_by(self) -> str | None:
        return self._record.scored_by

    @property
    def failovers(self) -> int:
        return self._record.failovers

    @property
    def weight_version(self) -> str:
        """The fleet's, now."""
        return self._fleet.weight_version

    async def accepted(self) -> None:
        """Wait until a worker has taken the request, or it has finished."""
        while not (self._record.is_accepted or self.finish):
            await self._change()

    async def wait(self, seen: int) -> None:
        """Wait until there are more than `seen` tokens, or it has finished."""
        while len(self.tokens) <= seen and not self.finish:
            await self._change()

    def close(self) -> None:
        self._fleet.close(self._record)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
