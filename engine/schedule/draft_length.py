"""How many drafts to propose."""

from engine.schedule.plan import Plan, Result


class DraftLength:
    """Always the same number."""

    def __init__(self, steps: int = 0) -> None:
        self._steps = steps

    def choose(self, rows: int) -> int:
        return self._steps

    def observe(self, plan: Plan, result: Result) -> None:
        pass
