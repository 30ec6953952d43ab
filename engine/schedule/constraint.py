"""A sequence's grammar: a matcher that follows its committed tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from engine.grammar.errors import GrammarError, MatcherLostError
from engine.request import Finish, Request

GIVE_BACK = Finish("error", "its matcher was lost")  # the router is asked to place the request again


class Matcher(Protocol):
    def advance(self, tokens: Sequence[int]) -> None: ...

    def fill(self, masks: np.ndarray, drafts: Sequence[int]) -> None: ...


class Constraint:
    def __init__(self, matcher: Matcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._words = -(-vocab_size // 32)
        self._consumed = 0

    def catch_up(self, tokens: list[int], prompt_length: int, most: int | None = None) -> bool:
        """Whether it has seen them all."""
        start = prompt_length + self._consumed
        fresh = tokens[start : most and start + most]
        self._consumed += len(fresh)
        self._matcher.advance(fresh)
        return start + len(fresh) >= len(tokens)

    def masks(self, tokens: list[int], prompt_length: int, drafts: list[int]) -> bytes:
        """A bit for each token that may come next, and again after each draft."""
        self.catch_up(tokens, prompt_length)
        masks = np.zeros((1 + len(drafts), self._words), np.int32)
        self._matcher.fill(masks, drafts)
        return masks.tobytes()


def finish_for(error: Exception, request: Request, length: int, field: str = "") -> Finish:
    """Clients retry an error, and a refusal would only come again."""
    if isinstance(error, MatcherLostError) and (length > len(request.tokens) or not request.attempt):  # or it may loop
        return GIVE_BACK
    if isinstance(error, GrammarError):
        return Finish("refused", str(error), field)
    return Finish("error", f"the grammar failed: {error}")
