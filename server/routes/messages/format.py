"""Words a reply as Anthropic's message of blocks, whole or as the events that build it."""

from collections.abc import Iterator
from typing import Any

import msgspec

from server.generation.choice import Choice, Delta, usage_of
from server.http.responses import AnthropicHttpError, HttpError
from server.protocol.events import Arguments, CallStarted, End, Event, Reasoning, Text
from server.routes.format import TypedFormat

_SIGNATURE = "unsigned"  # nothing checks it, but clients leave a thinking block without one out of their history
# The client may send a paused turn back as it is, and the model goes on from there.
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "abort": "pause_turn"}


class MessagesFormat(TypedFormat):
    heartbeat = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model_name: str, id: str, eager_tools: frozenset[str]) -> None:
        self._header = {"id": id, "type": "message", "role": "assistant", "model": model_name}
        self._eager_tools = eager_tools
        self._blocks: list[dict[str, Any]] = []
        self._open: dict[str, Any] = {}  # the last of them, until it is closed
        self._pieces: list[str] = []  # of its text, thinking or input
        self._has_started = False

    def whole(self, deltas: list[Delta]) -> Any:
        (delta,) = deltas
        *_, ending, _ = self.events(delta)
        return {**self._header, "content": self._blocks, **ending["delta"], "usage": ending["usage"]}

    def events(self, delta: Delta) -> Iterator[dict[str, Any]]:
        if not self._has_started:  # not sooner, since how much was cached is known only with the first token
            self._has_started = True
            usage = _usage(delta.choice) | {"output_tokens": 0}
            message = {**self._header, "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": {**message, "content": []}}
        for event in delta.events:
            yield from self._events_of(event, delta.choice)

    def failure_events(self, error: HttpError) -> list[Any]:
        return [AnthropicHttpError(error.status, str(error)).envelope()]

    def _events_of(self, event: Event, choice: Choice) -> Iterator[dict[str, Any]]:
        if isinstance(event, Text | Reasoning):
            kind = "text" if isinstance(event, Text) else "thinking"
            if self._open.get("type") != kind:
                yield from self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._pieces.append(event.text)
            yield self._delta(f"{kind}_delta", **{kind: event.text})
        elif isinstance(event, CallStarted):
            yield from self._begin({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
        elif isinstance(event, Arguments):
            self._pieces.append(event.text)
            # Other input is held until it is known to be JSON. Meanwhile, empty deltas keep a client from timing out.
            is_eager = self._open["name"] in self._eager_tools
            yield self._delta("input_json_delta", partial_json=event.text if is_eager else "")
        else:
            yield from self._close()
            yield {"type": "message_delta", "delta": _ending(event, choice), "usage": _usage(choice)}
            yield {"type": "message_stop"}

    def _begin(self, block: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield from self._close()
        self._open = block.copy()
        self._blocks.append(self._open)
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _close(self) -> Iterator[dict[str, Any]]:
        if not (block := self._open):
            return
        text, self._open, self._pieces = "".join(self._pieces), {}, []
        if block["type"] != "tool_use":
            block[block["type"]] = text
        else:
            block["input"] = _input(text)
            if block["name"] not in self._eager_tools:
                yield self._delta("input_json_delta", partial_json=msgspec.json.encode(block["input"]).decode())
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            yield self._delta("signature_delta", signature=_SIGNATURE)
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _delta(self, kind: str, **fields: str) -> dict[str, Any]:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": {"type": kind, **fields}}


def _input(arguments: str) -> dict[str, Any]:
    """It must be an object. A broken one is kept whole, where no tool can take it for a call with fewer arguments."""
    try:
        return msgspec.json.decode(arguments, type=dict)
    except (msgspec.DecodeError, RecursionError):
        return {"INVALID_JSON": arguments}


def _ending(end: End, choice: Choice) -> dict[str, Any]:
    if end.reason == "stop" and isinstance(end.matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": end.matched}
    is_full = end.reason == "length" and len(choice.tokens) != choice.req.params.max_new_tokens
    reason = "model_context_window_exceeded" if is_full else _STOP_REASONS[end.reason]
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(choice: Choice) -> dict[str, Any]:
    """The three counts of input add up to the prompt."""
    usage = usage_of([choice])
    fields: dict[str, Any] = {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
    if usage.reasoning_tokens is not None and choice.finish is not None:
        fields["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return fields
