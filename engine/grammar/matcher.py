"""One request's place in its grammar."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.grammar.errors import GrammarError
from engine.grammar.native import library

# CPU time. Most masks take microseconds, but an ambiguous grammar's grow with the reply, and stall the batch.
MASK_SECONDS = 0.5


@dataclass(frozen=True)
class Vocabulary:
    native: Any
    size: int
    end_ids: frozenset[int]
    silent_ids: frozenset[int]  # have no text, and xgrammar would log each one that it is offered


class Matcher:
    def __init__(self, compiled: Any, vocabulary: Vocabulary) -> None:
        self._native = library().GrammarMatcher(compiled, None, False, -1, None)
        self._vocabulary = vocabulary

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

    def _fill_row(self, masks: np.ndarray, row: int) -> None:
        started = time.thread_time()
        self._native.fill_next_token_bitmask(masks, row, False)
        if time.thread_time() - started > MASK_SECONDS:
            raise GrammarError(f"the grammar is too ambiguous: one token's mask took over {MASK_SECONDS:g} s")

    def _accept(self, token: int) -> bool:
        return token not in self._vocabulary.silent_ids and self._native.accept_token(int(token), False)
