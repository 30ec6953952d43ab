"""While it drafts nothing, a drafter rests, and computes its KV in one pass when a page is about to be complete.

A small batch's pass costs a reading of the drafter's weights, however few tokens it has.
"""

from engine.limits import MOST_DRAFT_LAG
from engine.schedule.plan import Plan, Work
from engine.schedule.sequence import BlockTable


class DraftLag:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._lags: dict[BlockTable, int] = {}  # a row's latest positions, all in its incomplete page

    def add_to(self, plan: Plan, tables: list[BlockTable]) -> None:
        if self._lags:
            self._lags = {table: lag for table, lag in self._lags.items() if table.live}
        may_rest = not plan.draft_steps and sum(self._lags.values()) + len(tables) <= MOST_DRAFT_LAG
        plan.drafter_rests = may_rest and all(map(self._can_wait, tables, plan.work))
        if plan.drafter_rests:
            self._lags |= {table: self._lags.get(table, 0) + 1 for table in tables}
        elif self._lags:
            plan.lags = [self._lags.pop(table, 0) for table in tables]

    def _can_wait(self, table: BlockTable, work: Work) -> bool:
        """With no drafts in flight, the host knows where the step ends."""
        end = len(table.seq.tokens) - 1 + len(table.in_flight)
        return work.start is None and max(table.in_flight) == 1 and end % self._page_size > 0
