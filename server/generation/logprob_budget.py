"""Bounds the logprobs in one reply, and in all. Most end long before their limit, so they are counted as they come."""

from engine.errors import RequestError
from server.errors import GenerationFailed
from server.generation.sampling import TokenizedRequest
from server.service import Service

_FULL_REPLIES = 8  # all open replies together may hold as many logprobs as this many of the largest
_SMALL_PART = 512  # a reply with less than this part of its limit goes on even then


class LogprobBudget:
    def __init__(self, service: Service, reqs: list[TokenizedRequest], field: str) -> None:
        """Refuses at once a request that is sure to pass the limit."""
        self._service, self._reqs, self._field = service, reqs, field
        self._limit = service.settings.admission.max_reply_logprobs
        self._seen = [0] * len(reqs)  # each one's tokens
        self._count = least = most = 0
        self._reported = 0  # to the count of all open replies
        for req in reqs:
            if width := req.logprobs_per_token:
                params, room = req.params, max(0, service.context_length - len(req.prompt))
                self._count += width * (len(req.prompt) - (params.score_from or len(req.prompt)))
                least += width * max(0, min(room, params.min_new_tokens) - len(req.resumed))
                most += width * (room if params.max_new_tokens is None else min(room, params.max_new_tokens))
        self._check(self._count + least)
        self._is_at_risk = self._count + most > self._limit
        # The record has each output token's own logprob whether or not it was asked for.
        self._takes_memory = bool(self._count) or any(req.logprobs_per_token > 1 for req in reqs)
        self.is_watched = self._takes_memory or self._is_at_risk

    def spend(self, index: int, tokens: int) -> None:
        """The record of this choice has this many tokens now."""
        self._count += (tokens - self._seen[index]) * self._reqs[index].logprobs_per_token
        self._seen[index] = tokens
        self._check(self._count)
        self.report()

    def report(self) -> None:
        """Add this reply's new logprobs to those of all, and end it if it is a large one and they are too many."""
        if not self._takes_memory or self._count == self._reported:
            return
        self._service.open_logprobs += self._count - self._reported
        self._reported = self._count
        if self._service.open_logprobs > _FULL_REPLIES * self._limit and self._count > self._limit // _SMALL_PART:
            problem = f"more than {_FULL_REPLIES} times --max-reply-logprobs ({self._limit})"
            raise GenerationFailed(f"open replies hold {problem}; retry later", self._field)

    def release(self) -> None:
        self._service.open_logprobs -= self._reported
        self._reported = 0

    def _check(self, count: int) -> None:
        if count > self._limit:
            problem = f"would put more than {self._limit} logprobs in one reply (--max-reply-logprobs)"
            raise RequestError(self._field, f"{problem}; ask for fewer tokens, alternatives or choices")
