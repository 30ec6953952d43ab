"""The CPU time that one grammar may take from the worker's loop, over all its requests."""

from collections.abc import Callable
from time import thread_time
from typing import Any, TypeVar

from engine.grammar.errors import GrammarError

RESERVE_SECONDS = 1.0
# What each call adds to the reserve. A schema's masks take a hundredth of this, but an ambiguous grammar's grow with
# the reply. Tokens earn too, since a replay accepts thousands without a mask.
MASK_SECONDS = 0.003
TOKEN_SECONDS = 0.0005

T = TypeVar("T")


class Budget:
    """A leaky bucket that stays empty once it has run dry."""

    def __init__(self) -> None:
        self._left = RESERVE_SECONDS

    def check(self) -> None:
        if self._left < 0:
            raise GrammarError("the grammar is too slow to match, as an ambiguous one is, and has used up its CPU time")

    def run(self, allowance: float, call: Callable[..., T], *arguments: Any) -> T:
        self.check()
        started = thread_time()
        result = call(*arguments)
        self._left = min(self._left + allowance - (thread_time() - started), RESERVE_SECONDS)
        self.check()
        return result
