"""The CPU time that one request's grammar may take from its batch. An ambiguous grammar's masks grow with the reply."""

from collections.abc import Callable
from time import thread_time
from typing import TypeVar

import numpy as np

from engine.grammar.errors import GrammarError
from engine.grammar.libraries import Parser

T = TypeVar("T")

CALL_SECONDS = 0.05  #: CPU time to match a grammar, for each mask or token
RESERVE_SECONDS = 2.0  #: How far a request's matching may fall behind that
TOO_SLOW = "it is too slow to match, as an ambiguous grammar is"


class Budget:
    def __init__(self) -> None:
        self.left = RESERVE_SECONDS

    def spend(self, seconds: float) -> None:
        """What a call leaves of its own time refills the reserve, and no more."""
        self.left = min(self.left + CALL_SECONDS - seconds, RESERVE_SECONDS)
        if self.left <= 0:
            raise GrammarError(TOO_SLOW)


class TimedParser:
    """For llguidance, whose own limits end any one call soon enough."""

    def __init__(self, start: Callable[[], Parser], budget: Budget) -> None:
        self._parser, self._budget = start(), budget

    def accept(self, token: int) -> bool:
        return self._run(lambda: self._parser.accept(token))

    def rollback(self, count: int) -> None:
        self._run(lambda: self._parser.rollback(count))

    def mask(self) -> np.ndarray:
        return self._run(self._parser.mask)

    def _run(self, call: Callable[[], T]) -> T:
        started = thread_time()
        result = call()
        self._budget.spend(thread_time() - started)
        return result
