"""Deadlines for loops whose steps cannot be cut short."""

from collections.abc import Callable

Clock = Callable[[], float]


class Deadline:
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
