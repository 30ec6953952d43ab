"""What a stream has said, on any route, in a form that does not depend on how its tokens were grouped into events."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.soak.fault import Fault
from benchmarks.soak.traffic import Json


class Transcript:
    def __init__(self) -> None:
        self.columns: dict[tuple[int, str], list[Any]] = defaultdict(list)  # by choice and name
        self.seed: int | None = None
        self._events = 0
        self._ids: set[str] = set()

    def add(self, event: Json) -> None:
        """Raises Fault."""
        if event.get("error") or event.get("type") == "response.failed":
            raise Fault(f"a stream was lost: {event}")
        if event.get("sequence_number", self._events) != self._events:
            raise Fault(f"event {self._events} of a stream is numbered otherwise: {event}")
        self._events, self.seed = self._events + 1, event.get("seed", self.seed)
        self._ids |= {
            each["id"] for each in (event, event.get("meta_info", {}), event.get("response", {})) if "id" in each
        }
        read = _typed if "type" in event else _openai if "choices" in event else _native
        for choice, name, values in read(event):
            if values:
                self.columns[choice, name] += values
        if len(self._ids) > 1:
            raise Fault(f"a stream changed its id: {self._ids}")

    def check(self, undisturbed: "Transcript") -> None:
        for key in sorted(self.columns.keys() | undisturbed.columns.keys()):
            ours, theirs = self.columns.get(key, []), undisturbed.columns.get(key, [])
            if ours != theirs:
                at = next(at for at in range(len(ours) + 1) if ours[at : at + 1] != theirs[at : at + 1])
                raise Fault(f"choice {key[0]} differs in its {key[1]} at {at}: {ours[at:][:8]}, not {theirs[at:][:8]}")


_Columns = Iterator[tuple[int, str, Any]]


def _native(event: Json) -> _Columns:
    info = event["meta_info"]
    yield 0, "text", event["text"]
    yield 0, "tokens", event["output_ids"]
    yield 0, "logprobs", info["output_token_logprobs"]
    yield 0, "end", info["finish_reason"] and [info["finish_reason"], info["completion_tokens"]]


def _openai(event: Json) -> _Columns:
    yield 0, "usage", event.get("usage") and [event["usage"][name] for name in ("prompt_tokens", "completion_tokens")]
    for part in event["choices"]:
        index, logprobs = part["index"], part["logprobs"] or {}
        yield index, "text", part["delta"].get("content") if "delta" in part else part["text"]
        yield index, "tokens", part.get("token_ids")
        yield index, "logprobs", logprobs.get("content") or logprobs.get("token_logprobs")
        yield index, "end", part["finish_reason"] and [part["finish_reason"]]


def _typed(event: Json) -> _Columns:
    """Responses and Messages."""
    kind, usage = event["type"], event.get("response", event).get("usage")
    if kind == "response.output_text.delta":
        yield 0, "text", event["delta"]
    elif kind == "content_block_delta":
        yield 0, "text", event["delta"]["text"]
    elif kind != "ping":
        yield 0, "other events", [(kind, usage and usage["output_tokens"])]
