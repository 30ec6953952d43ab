"""How a route words its reply."""

from collections.abc import Iterable
from typing import Any

from server.generation.choice import Choice, Delta
from server.http.responses import HttpError, encode_json

_EXPERTS_PER_UNIT = 64  # of work: so many take about as long as one logprob
_FRAME = b"data: %b\n\n"
# No blank line follows it: once OpenAI's and Anthropic's clients have seen an id, they take one for an empty event.
COMMENT = b": keep-alive\n"


class Format:
    """Each serves one request. Given the same deltas it must say the same, since a resumed stream is worded again."""

    echoes = False  # a choice's text begins with its prompt's
    trailer: tuple[bytes, ...] = (_FRAME % b"[DONE]",)  # after a stream's last event
    heartbeat = b""  # an event or COMMENT, sent now and then for clients that would give up during a long prefill

    def whole(self, deltas: list[Delta]) -> Any:
        raise NotImplementedError

    def note(self, choice: Choice) -> None:
        """An unstreamed reply's chance to word tokens as they come, so that `whole` never stalls the router."""

    async def conclude(self) -> None:
        """Do what must be done before the client sees the reply complete. Raises HttpError."""

    def opening_events(self, choices: list[Choice]) -> list[Any]:
        return []

    def event(self, delta: Delta) -> Any:
        raise NotImplementedError

    def closing_events(self, choices: list[Choice]) -> list[Any]:
        return []

    def failure_events(self, error: HttpError) -> list[Any]:
        """In place of the closing ones."""
        return [error.envelope()]

    def renumber(self, count: int) -> None:
        """The client has so many events. A replay makes more or fewer, as it groups the tokens in its own way."""

    def disown(self) -> None:
        """What it has worded so far is of a replay that failed, so its failure must show none of that."""

    def frame(self, event: Any) -> bytes:
        return _FRAME % encode_json(event)

    def frames(self, events: Iterable[Any]) -> list[bytes]:
        return list(map(self.frame, events))

    def framed(self, delta: Delta) -> list[bytes]:
        return [self.frame(self.event(delta))]

    def size(self, delta: Delta) -> int:
        """Of the work of wording it."""
        req, rows = delta.choice.req, len(delta.tokens) + len(delta.choice.scores)
        experts = len(delta.choice.record.experts) // _EXPERTS_PER_UNIT
        return rows * max(1, req.logprobs_per_token) + len(req.prompt) * self.echoes + experts


class TypedFormat(Format):
    """A delta makes any number of events, and each is named after its `type`."""

    trailer = ()

    def events(self, delta: Delta) -> Iterable[dict[str, Any]]:
        raise NotImplementedError

    def frame(self, event: Any) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event))

    def framed(self, delta: Delta) -> list[bytes]:
        return self.frames(self.events(delta))
