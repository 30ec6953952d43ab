"""Keeps the engine's batch full from a supply of tasks, until the supply or the time runs out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from torch import Tensor

from baton.train.recorder import Recorder
from engine.assemble import Engine
from engine.errors import LaunchError
from engine.request import Request, RequestStats, SamplingParams

Clock = Callable[[], float]


class Deadline:
    """For a loop whose steps cannot be cut short."""

    def __init__(self, clock: Clock, at: float) -> None:
        self._clock, self._at = clock, at
        self._asked: float | None = None
        self._slowest = 0.0

    def allows_step(self) -> bool:
        """Ask once before each step. False when a step as slow as the recent ones would end late."""
        now = self._clock()
        if self._asked is not None:
            self._slowest = max(0.9 * self._slowest, now - self._asked)
        self._asked = now
        return now + self._slowest < self._at


@dataclass(frozen=True)
class Task:
    prompt: list[int]
    params: SamplingParams
    opener: str | None = None  # set if the model is finishing a user's message that begins so, and not replying


@dataclass
class Reply:
    task: Task
    tokens: list[int] = field(default_factory=list)
    stats: RequestStats = field(default_factory=RequestStats)
    states: Tensor | None = None  # recorded for every position but the last


def generate(
    engine: Engine,
    tasks: Iterator[Task],
    deadline: Deadline,
    on_step: Callable[[], object],
    recorder: Recorder | None = None,
) -> Iterator[Reply]:
    """Yields replies as they end, then those that the deadline cut short."""
    scheduler, arrivals = engine.scheduler, count()
    replies: dict[str, Reply] = {}

    def close(id: str, row: int | None) -> Reply:
        reply = replies.pop(id)
        if recorder and row is not None and len(reply.tokens) > 1 and not reply.stats.retractions:
            reply.states = recorder.states(row, len(reply.task.prompt) + len(reply.tokens) - 1)
        return reply

    def rows() -> dict[str, int]:
        return {table.seq.request.id: table.row for table in scheduler.running}

    try:
        while deadline.allows_step():
            for task in islice(tasks, _room(engine)):
                arrival = next(arrivals)
                replies[str(arrival)] = Reply(task)
                scheduler.add(Request(str(arrival), task.prompt, len(task.prompt), task.params, arrival))
            if not replies:
                return
            rows_before = rows()  # a request that ends gives its row up within the step
            engine.loop.step()
            if recorder:
                recorder.collect()
            for output in scheduler.take_outputs():
                replies[output.id].tokens += [token.id for token in output.tokens]
                replies[output.id].stats.add(output.stats or RequestStats())
                if output.finish and output.finish.reason == "error":
                    raise LaunchError(f"the model cannot generate: {output.finish.message}")
                if output.finish:
                    yield close(output.id, rows_before.get(output.id))
            on_step()
        last_rows = rows()
        for id in list(replies):
            yield close(id, last_rows.get(id))
    finally:
        for id in list(scheduler.seqs):
            scheduler.abort(id)


def _room(engine: Engine) -> int:
    """How many requests to add. A reply that is retracted is lost to training, so the pool is never overbooked."""
    limits, seqs = engine.limits, engine.scheduler.seqs.values()
    spare_pages = limits.pages - sum(limits.pages_for(seq.limit + limits.slack) + 1 for seq in seqs)
    room = min(limits.rows - len(seqs), spare_pages // (limits.pages_for(limits.row_length) + 1))
    if limits.rolling_pages:  # a row needs most before it decodes
        room = min(room, limits.rolling_pages // (2 * limits.rolling_per_row) - len(seqs))
    return max(room, 0 if seqs else 1)
