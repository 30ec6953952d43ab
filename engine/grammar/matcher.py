"""One request's place in its grammar."""

from collections.abc import Sequence

import numpy as np

from engine.grammar.errors import GrammarError
from engine.grammar.libraries import Parser, allows


class Matcher:
    """A text is allowed if any of the parsers allows it. `text` and `ends` say which tokens count as either."""

    def __init__(self, parsers: list[Parser], text: np.ndarray, ends: np.ndarray, size: int) -> None:
        self._parsers, self._text, self._ends, self._size = parsers, text, ends, size

    def advance(self, tokens: Sequence[int]) -> None:
        """Consume committed output tokens, each once."""
        for token in map(int, tokens):
            ends = allows(self._ends, token)
            able = [
                each for each in self._parsers if (allows(each.mask(), self._size) if ends else self._take(each, token))
            ]
            if not able:
                raise GrammarError(f"the grammar does not allow token {token} here")
            self._parsers = [] if ends else able

    def fill(self, masks: np.ndarray, drafts: Sequence[int]) -> None:
        """Set in row i of `masks`, which are zero, a bit for each token allowed after the first i drafts.

        Verification stops at a draft that is not allowed or that ends the reply, so later rows stay empty.
        """
        for parser in self._parsers:
            self._add(masks[0], parser.mask())
            walked = 0
            while walked < len(drafts) and self._take(parser, int(drafts[walked])):
                walked += 1
                self._add(masks[walked], parser.mask())
            if walked:
                parser.rollback(walked)
        if not np.count_nonzero(masks[0]):  # a later row may be empty, since its drafts may never be sampled
            raise GrammarError("the grammar has a dead end, where it allows no token")

    def _add(self, row: np.ndarray, mask: np.ndarray) -> None:
        row |= mask[: len(row)] & self._text
        if allows(mask, self._size):
            row |= self._ends

    def _take(self, parser: Parser, token: int) -> bool:
        return allows(self._text, token) and parser.accept(token)
