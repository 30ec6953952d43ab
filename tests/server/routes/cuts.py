"""Reads streams with their ids, and says what each adds up to, whichever way its tokens were grouped."""

import json
from typing import Any, NamedTuple

_ROWS = ("output_token_logprobs", "output_top_logprobs", "input_token_logprobs", "input_top_logprobs")


class Sent(NamedTuple):
    id: str
    data: Any


def sent_in(content):
    """The whole events in a stream, each of which must have an id."""
    found = []
    for frame in content.decode().split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        found.append(Sent(fields["id"], fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"])))
    return found


def total(path, sent, incremental=True):
    events = [each.data for each in sent]
    if path in ("/v1/responses", "/v1/messages"):
        return _typed(events)
    assert events.index("[DONE]") == len(events) - 1
    return _native(events[:-1], incremental) if path == "/generate" else _chunks(events[:-1])


def _add(sum, more):
    """Texts and lists are joined, and any other value must come once."""
    for name, value in more.items():
        if name == "tool_calls":
            for call in value:
                _add(sum.setdefault(call["index"], {}), {key: call[key] for key in call.keys() - {"index"}})
        elif isinstance(value, dict):
            _add(sum.setdefault(name, {}), value)
        elif isinstance(value, str | list):
            sum[name] = sum.get(name, value[:0]) + value
        elif value is not None:
            assert name not in sum
            sum[name] = value


def _chunks(events):
    choices = {}
    for event in events:
        for entry in map(dict, event["choices"]):
            choice = choices.setdefault((entry.pop("index"), event["seed"], entry.pop("seed", None)), {})
            assert "finish_reason" not in choice
            _add(choice, entry)
    usages = [event["usage"] for event in events if not event["choices"]]
    return {(event["id"], event["created"]) for event in events}, choices, usages


def _native(events, incremental):
    choices = {}
    for event in events:
        info = event["meta_info"]
        choice = choices.setdefault((event.get("index"), info["id"], info["seed"], info["cached_tokens"]), {})
        assert "finish_reason" not in choice
        if not incremental:
            assert len(event["output_ids"]) > len(choice.get("output_ids", ())) or info["finish_reason"]
            choice.clear()
        _add(choice, {"text": event["text"], "output_ids": event["output_ids"]})
        _add(choice, {name: info.get(name) for name in (*_ROWS, "finish_reason")})
        assert info["completion_tokens"] == len(choice["output_ids"])
    return choices


def _typed(events):
    """With each run of deltas joined."""
    joined = []
    for number, event in enumerate(json.loads(json.dumps(events))):
        assert event.pop("sequence_number", number) == number
        event.get("response", {}).pop("completed_at", None)
        delta, text = event.get("delta"), ""
        if isinstance(delta, str):
            text = event.pop("delta")
        elif event["type"] == "content_block_delta":
            text = delta.pop(next(name for name in delta if name != "type"))
        if joined and joined[-1][0] == event and delta is not None and event["type"] != "message_delta":
            joined[-1][1] += text
        else:
            joined.append([event, text])
    return joined
