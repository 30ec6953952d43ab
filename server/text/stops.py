"""Finds stop strings in text that is still arriving, in one pass over it (Aho and Corasick's automaton)."""

from array import array
from collections.abc import Iterable


class StopStrings:
    """A state is a beginning of a stop string. Its number is its length times the number of strings, plus the index of
    the first string that has it. Each text keeps its own state, from 0 on, so a request's choices share one of these.

    The states of each length are added when a text first gets that far. So a character adds at most one for each
    string, and long strings that the model never writes cost nothing.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(dict.fromkeys(stops), key=len, reverse=True)  # a state's first string is its longest
        self._width = len(self._stops)
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._forks: dict[tuple[int, str], int] = {}  # the moves that leave a state's first string
        self._fallbacks = array("i", [0]) * self._width  # for each state, the longest other state that it ends with
        self._endings = array("i", [-1]) * self._width  # and the longest string that it ends with, if any
        self._tips = [0] * self._width  # each string's longest state so far
        self._grow()

    def scan(self, state: int, text: str) -> tuple[int, tuple[int, str] | None]:
        """The state after `text`, and the match that begins first, with its start: negative if before `text`."""
        if not state and self._initials.isdisjoint(text):
            return 0, None
        first = None
        for end, character in enumerate(text, 1):
            state = self._next(state, character)
            if state + self._width >= len(self._fallbacks):
                self._grow()
            if (ending := self._endings[state]) >= 0:
                match = end - len(self._stops[ending]), self._stops[ending]
                first = min(first or match, match)
        while state and len(self._stops[state % self._width]) == self.length(state):  # no text can add to it
            state = self._fallbacks[state]
        return state, first

    def length(self, state: int) -> int:
        """How many of the last characters may yet turn out to begin a stop string."""
        return state // self._width

    def _next(self, state: int, character: str) -> int:
        while not (moved := self._move(state, character)) and state:
            state = self._fallbacks[state]
        return moved

    def _move(self, state: int, character: str) -> int:
        length, index = divmod(state, self._width)
        if self._stops[index].startswith(character, length):
            return state + self._width
        return self._forks.get((state, character), 0)

    def _grow(self) -> None:
        base = len(self._fallbacks)
        length = self.length(base)
        self._fallbacks.extend([0] * self._width)
        self._endings.extend([-1] * self._width)
        for index, stop in enumerate(self._stops):
            if len(stop) < length:
                break
            parent, character = self._tips[index], stop[length - 1]
            state = self._move(parent, character) or self._forks.setdefault((parent, character), base + index)
            if parent and state == base + index:
                self._fallbacks[state] = self._next(self._fallbacks[parent], character)
                self._endings[state] = self._endings[self._fallbacks[state]]
            if len(stop) == length:
                self._endings[state] = index
            self._tips[index] = state
