"""The positions whose KV a drafter lacks. It rests in every step that drafts nothing, and makes up for that later.

Its KV follows from the tokens and what the target has left in the pages, so it is the same whenever it is written.
"""

import sys

from engine.limits import Limits
from engine.schedule.plan import Plan, Work
from engine.schedule.prefix_cache import PrefixCache
from engine.schedule.sequence import BlockTable

_CURRENT = sys.maxsize  # the drafter was there in the row's latest step, wherever that ended
_LONE_CHUNKS = 16  # in a step that no other row waits for; they take about as long as one chunk of the target
_MOST_PER_NEW_TOKEN = 64  # positions; beyond that, what is left of a reply cannot repay a drafter's pass over them


class Backlog:
    def __init__(self, limits: Limits, cache: PrefixCache) -> None:
        self._limits, self._cache = limits, cache

    def size(self, tables: list[BlockTable]) -> int:
        """How many positions the drafter must compute before it can draft for these."""
        return sum([self._missing(table) or 0 for table in tables if table.followed != _CURRENT])

    def plan(self, plan: Plan, tables: list[BlockTable]) -> None:
        """Adds a step's worth of it to a plan that drafts. Only rows that are then up to date get drafts."""
        ready, is_wanted, chunk = set(), False, self._limits.step_tokens
        room = chunk * (_LONE_CHUNKS if len(tables) == 1 else 1)
        for table, work in zip(tables, plan.work, strict=True) if plan.draft_steps else ():
            # A decode may start earlier. What lies past its start is then overwritten by this step or a later one.
            start = len(table.seq.tokens) - 1 + sum(table.in_flight[:-1]) if work.start is None else work.start
            is_worth_it = table.followed == _CURRENT or self._missing(table) is not None
            while is_worth_it and (length := min(start - table.followed, room, chunk)) > 0:
                plan.backlog.append(Work(table.row, table.followed, length, 0, False))
                self._cache.follow(table, table.followed + length)
                room -= length
            if table.followed >= start:
                ready.add(table)
                is_wanted |= is_worth_it
        if not is_wanted:
            plan.draft_steps = 0
        for table, work in zip(tables, plan.work, strict=True):
            if is_wanted and table in ready:
                table.followed = _CURRENT if work.start is None or work.samples else work.start + work.length
            else:
                earliest_start = len(table.seq.tokens) - 1 if work.start is None else work.start
                table.followed, table.drafts = min(table.followed, earliest_start), 0

    def _missing(self, table: BlockTable) -> int | None:
        """None if they are not worth computing, as on a prefill worker, whose requests have no reply."""
        seq = table.seq
        self._cache.skip_followed(table)
        missing, to_draft = len(seq.tokens) - table.followed, seq.limit - len(seq.tokens) - 1
        return max(missing, 0) if seq.samples and missing <= _MOST_PER_NEW_TOKEN * to_draft else None
