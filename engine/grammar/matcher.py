"""One request's place in its grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.grammar.budget import MASK_SECONDS, TOKEN_SECONDS, Budget
from engine.grammar.errors import GrammarError
from engine.grammar.native import library


@dataclass(frozen=True)
class Vocabulary:
    native: Any
    size: int
    end_ids: frozenset[int]
    silent_ids: frozenset[int]  # have no text, and xgrammar would log each one that it is offered


class Matcher:
    def __init__(self, compiled: Any, vocabulary: Vocabulary, budget: Budget) -> None:
        self._native = library().GrammarMatcher(compiled, None, False, -1, None)
        self._vocabulary = vocabulary
        self._budget = budget

    def advance(self, tokens: Sequence[int]) -> None:
        """Consume committed output tokens, each once."""
        for token in tokens:
            if not self._accept(token):
                raise GrammarError(f"the grammar does not allow token {token} here")

    def fill(self, masks: np.ndarray, drafts: Sequence[int]) -> None:
        """Set row i of `masks` to the tokens allowed after the first i drafts, a bit for each.

        Verification stops at a draft that is not allowed or that ends the reply, so later rows are left as they are.
        """
        self._fill_row(masks, 0)
        walked = 0
        for draft in drafts:
            if draft in self._vocabulary.end_ids or not self._accept(draft):
                break
            walked += 1
            self._fill_row(masks, walked)
        if walked:
            self._native.rollback(walked)
        if used := self._vocabulary.size % 32:  # xgrammar may set the last word's spare bits
            masks[:, -1] &= (1 << used) - 1
        if not masks[0].any():  # a later row may be empty, since its drafts may never be sampled
            raise GrammarError("the grammar has a dead end, where it allows no token")

    def _fill_row(self, masks: np.ndarray, row: int) -> None:
        self._budget.run(MASK_SECONDS, self._native.fill_next_token_bitmask, masks, row, False)

    def _accept(self, token: int) -> bool:
        if token in self._vocabulary.silent_ids:
            return False
        return self._budget.run(TOKEN_SECONDS, self._native.accept_token, int(token), False)
