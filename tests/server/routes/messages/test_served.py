"""The Messages routes of a real server."""

import re

import pytest

from server.limits import MAX_HEADER_BYTES
from tests.fleet import SMALL_MODEL
from tests.server.apis import CONVERSATION, Messages, asking, events_in
from tests.server.routes.messages import claude_code
from tests.server.routes.messages.replies import ASK, TOOL, built

API, COUNT = Messages(), "/v1/messages/count_tokens"


def counted(fleet, conversation):
    body = {name: value for name, value in API.body(conversation).items() if name not in ("max_tokens", "temperature")}
    return fleet.post(COUNT, body).json()["input_tokens"]


@pytest.mark.parametrize("format", [None, {"type": "json_schema", "schema": {"type": "object"}}], ids=["text", "JSON"])
def test_the_count_is_that_of_the_prompt(fleet, format):
    conversation = CONVERSATION | {"max_tokens": 1, "output_config": {"format": format}}
    assert counted(fleet, conversation) == API.ask(fleet, conversation).prompt_tokens


def test_a_long_prompt_is_refused_in_the_words_that_make_claude_code_compact(fleet):
    error = API.post(fleet, long := asking("word " * 5000, 1), stream=True).json()["error"]
    message = f"prompt is too long: {counted(fleet, long)} tokens > 4095 maximum, in a context of 4096"
    assert error == {"type": "invalid_request_error", "message": message}
    for path in (API.path, COUNT):
        refused = fleet.post(path, {"messages": [ASK | {"content": "word " * 200_000}]})
        assert re.match(r"prompt is too long: messages has \d+ characters", refused.json()["error"]["message"])


def test_claudes_names_mean_the_served_model_and_a_slip_is_a_404(fleet):
    assert fleet.post(claude_code.PATH, claude_code.QUOTA_PROBE).json()["model"] == SMALL_MODEL
    for path in (API.path, COUNT):
        refused = fleet.post(path, {"model": SMALL_MODEL[:-1], "messages": [ASK]})
        assert (refused.status_code, refused.json()["error"]["type"]) == (404, "not_found_error")


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"text": ""}]}]}, "messages[0].content[0].type"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"tools": [TOOL, TOOL]}, "tools[1].name"),
        ({"tools": [TOOL | {"input_schema": {"type": "array"}}]}, "tools[0].input_schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "tool_choice.name"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "no"}}}}, "output_config.format"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_error_spells_its_field_as_anthropic_does(fleet, fields, field):
    refused = fleet.post(API.path, {"messages": [ASK], "max_tokens": 1, "stream": True} | fields)
    assert (refused.status_code, refused.json()["type"]) == (400, "error")
    assert refused.json()["error"]["message"].startswith(f"{field} ")


def test_the_connection_refuses_in_anthropics_envelope_too(fleet):
    refused = fleet.http.post(fleet.url + API.path, headers={"X-Long": "x" * MAX_HEADER_BYTES})
    assert (refused.status_code, refused.json()["type"]) == (431, "error")


@pytest.mark.slow
def test_claude_codes_turns_find_their_prefix_and_report_it_from_the_first_event(fleet):
    messages, before = claude_code.opening("Say hello."), 0
    for turn in range(3):
        body = claude_code.turn(messages) | {"temperature": 0, "stop_sequences": ["e"]}  # a short reply
        response = fleet.http.post(fleet.url + claude_code.PATH, json=body, headers=claude_code.HEADERS)
        events = list(events_in([response.content]))
        usage = built(events)["usage"]
        assert events[0]["message"]["usage"] == usage | {"output_tokens": 0}
        assert usage["cache_read_input_tokens"] >= 0.95 * before
        before = usage["input_tokens"] + usage["cache_read_input_tokens"]
        call = {"type": "tool_use", "id": f"toolu_{turn}", "name": "Read", "input": {"file_path": f"/{turn}"}}
        messages += claude_code.results([call], "1\tHello")
