"""Bounds the logprobs in one reply, and in all. Most end long before their limit, so they are counted as they come."""

from collections.abc import Coroutine
from typing import Any

from server.generation.choice import Choice
from server.generation.sampling import TokenizedRequest
from server.protocol.responses import HttpError
from server.service import OpenLogprobs

_FULL_REPLIES = 8  # all open replies together may hold as many logprobs as this many of the largest
_SMALL_PART = 512  # a reply with less than this part of its limit goes on even then


class LogprobBudget:
    def __init__(self, reqs: list[TokenizedRequest], limit: int, context_length: int, field: str) -> None:
        """Refuses at once a request that is sure to pass the limit."""
        self._limit, self._field = limit, field
        self._count = least = most = 0
        self._reported = 0  # to the count of all open replies
        for req in reqs:
            if width := req.logprobs_per_token:
                params, room = req.params, max(0, context_length - len(req.prompt))
                self._count += width * (len(req.prompt) - (params.score_from or len(req.prompt)))
                least += width * max(0, min(room, params.min_new_tokens) - len(req.resumed))
                most += width * (room if params.max_new_tokens is None else min(room, params.max_new_tokens))
        self._check(self._count + least)
        self._is_at_risk = self._count + most > limit
        # The record has each output token's own logprob whether or not it was asked for.
        self._takes_memory = bool(self._count) or any(req.logprobs_per_token > 1 for req in reqs)

    def report(self, total: OpenLogprobs) -> None:
        """Add this reply's new logprobs to those of all, and end it if it is a large one and they are too many."""
        if not self._takes_memory or self._count == self._reported:
            return
        total.count += self._count - self._reported
        self._reported = self._count
        if total.count > _FULL_REPLIES * self._limit and self._count > self._limit // _SMALL_PART:
            problem = f"more than {_FULL_REPLIES} times --max-reply-logprobs ({self._limit})"
            raise HttpError(503, f"open replies hold {problem}; retry later", self._field, "generation_failed")

    def release(self, total: OpenLogprobs) -> None:
        total.count -= self._reported
        self._takes_memory = False  # a watcher may outlive the reply by a round

    def watchers(self, choices: list[Choice], total: OpenLogprobs) -> list[Coroutine[Any, Any, None]]:
        """They read the router's record, which grows however slowly the client reads."""
        return [self._watch(choice, total) for choice in choices] if self._is_at_risk or self._takes_memory else []

    async def _watch(self, choice: Choice, total: OpenLogprobs) -> None:
        stream, seen = choice.stream, 0
        while seen < len(stream.tokens) or not stream.finish:
            await stream.wait(seen)
            self._count += (len(stream.tokens) - seen) * choice.req.logprobs_per_token
            seen = len(stream.tokens)
            self._check(self._count)
            self.report(total)

    def _check(self, count: int) -> None:
        if count > self._limit:
            problem = f"would put more than {self._limit} logprobs in one reply (--max-reply-logprobs)"
            raise HttpError(400, f"{self._field} {problem}; ask for fewer tokens, alternatives or choices", self._field)
