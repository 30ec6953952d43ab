"""Checks replies against the types of the `openai` package, which by itself validates nothing."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
_ENDS = {"response.completed", "response.incomplete", "response.failed"}


def checked(response):
    Response.model_validate_json(json.dumps(response), strict=True)
    return response


def checked_stream(events):
    """The response that it ends with. Items must come one at a time, and their deltas must add up to them."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert [event for event in events if event["type"] in _ENDS] == events[-1:]
    done, open_id, text = [], None, ""
    for event in events:
        _EVENT.validate_json(json.dumps(event), strict=True)
        assert event.get("output_index", len(done)) == len(done) and event.get("item_id", open_id) == open_id
        if event["type"] == "response.output_item.added":
            assert open_id is None
            open_id, text = event["item"]["id"], ""
        elif event["type"] == "response.output_item.done":
            done.append(item := event["item"])
            whole = item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
            assert item["id"] == open_id and (whole == text or item["type"] == "tool_search_call")
            open_id = None
        text += event.get("delta", "")
    response = events[-1]["response"]
    assert response["output"] == done or (response["status"] == "failed" and response["output"][:-1] == done)
    return response
