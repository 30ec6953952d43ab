"""Requests that were written for vLLM or SGLang."""

import json
import re

import pytest

from disagg import wire
from engine.errors import RequestError
from server.http.body import parse_body
from server.protocol import foreign
from server.routes.chat import ChatRequest
from server.routes.completions import CompletionRequest
from server.routes.generate import GenerateRequest
from server.routes.weights import DiskRequest
from tests.server.apis import APIS, asking
from tests.server.mocked import mocked_fleet
from tests.server.streams import all_events

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
SHAPES = {ChatRequest: {}, CompletionRequest: {"prompt": "a"}, GenerateRequest: {}}
ASK = asking("Count from one to ten.", 24)
COUNT = {"type": "object", "properties": {"n": {"enum": [3, 4]}}, "required": ["n"]}
CHOICES = ["C++ (new)", 'a|b\n"é" \\ $1.5/[x]', "#1 & ~2"]

# What a client that spells out its defaults sends.
VLLM_DEFAULTS = {
    "use_beam_search": False,
    "length_penalty": 1.0,
    "include_stop_str_in_output": False,
    "bad_words": [],
    "prompt_logprobs": None,
    "priority": 0,
    "routed_experts_prompt_start": 0,
    "mm_payload": "tensors",
    "include_reasoning": True,
    "spaces_between_special_tokens": True,
    "thinking_token_budget": -1,
}
LABELS = {"routing_key": "k", "session_id": "s", "no_logs": True, "custom_labels": {"a": "b"}, "stream_interval": 8}


def parsed(shape, fields):
    return parse_body(json.dumps(SHAPES.get(shape, {}) | fields).encode(), shape)


def answer(fleet, path, body):
    response = fleet.http.post(fleet.url + path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def said(fleet, **fields):
    return answer(fleet, CHAT, ASK | fields)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_refused_field_says_what_to_use_unless_it_asks_for_nothing(shape):
    assert not foreign.IGNORED & foreign.REFUSED.keys()
    for name in foreign.REFUSED.keys() - shape.model_fields.keys():
        row = foreign.REFUSED[name]
        for value in (None, False, [], *row.neutral):
            parsed(shape, {name: value})
        with pytest.raises(RequestError, match=f"^{name} is not supported: {re.escape(row.instead)}"):
            parsed(shape, {name: 2})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_beam_search": True}, "sample with n"),
        ({"prompt_logprobs": 0}, "use echo"),
        ({"thinking_token_budget": 0}, "reasoning_effort"),
        ({"structured_outputs": {"json": COUNT, "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"priority": 2**63}, "priority must"),
        ({"priority": "high"}, "priority must"),
    ],
)
def test_what_would_change_a_reply_is_refused(fields, message):
    with pytest.raises(RequestError, match=message):
        parsed(ChatRequest, fields)


@pytest.mark.parametrize("shape", SHAPES)
def test_other_servers_fields_may_be_zero(shape):
    parsed(shape, dict.fromkeys({"top_a", "min_tokens", "min_new_tokens", "mirostat"} - shape.model_fields.keys(), 0))


def test_only_a_request_that_generates_has_these_fields():
    parsed(DiskRequest, {"model_path": "m", "keep_pause": True})
    with pytest.raises(RequestError, match="session_id is not supported"):
        parsed(DiskRequest, {"model_path": "m", "session_id": "s"})


def test_defaults_labels_and_priority_change_no_reply(fleet):
    sampled = {"temperature": 1, "seed": 5, "max_tokens": 6}
    assert said(fleet, **sampled, **VLLM_DEFAULTS | LABELS | {"priority": -7}) == said(fleet, **sampled)
    native = {"text": "One,", "sampling_params": {"max_new_tokens": 2, "temperature": 0, "stream_interval": 2}}
    assert answer(fleet, NATIVE, native | LABELS)["text"] == answer(fleet, NATIVE, native)["text"]


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_each_kind_of_structured_output_is_enforced(fleet, is_old):
    def constrained(kind, value):
        return said(
            fleet, max_tokens=40, **{f"guided_{kind}": value} if is_old else {"structured_outputs": {kind: value}}
        )

    assert (
        json.loads(constrained("json", COUNT))
        == json.loads(constrained("json", json.dumps(COUNT)))
        in ({"n": 3}, {"n": 4})
    )
    assert re.fullmatch("x[0-9]{2}", constrained("regex", "x[0-9]{2}"))
    assert constrained("grammar", 'root ::= "up" | "down"') in ("up", "down")
    assert [constrained("choice", [each]) for each in CHOICES] == CHOICES
    assert constrained("choice", CHOICES) in CHOICES


@pytest.mark.slow
def test_the_other_spellings_of_a_constraint(fleet):
    assert said(fleet, max_tokens=2, structured_outputs={"json_object": True}).startswith("{")
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "<a>"}}
    assert said(fleet, structured_outputs={"structural_tag": json.dumps(tag)}) == "<a>"
    reply = answer(fleet, TEXT, {"prompt": "a", "json_schema": '{"const": "b"}', "request_id": "mine"})
    assert (reply["choices"][0]["text"], reply["id"]) == ('"b"', "cmpl-mine")
    both = fleet.http.post(fleet.url + CHAT, json=ASK | {"guided_regex": "a", "structured_outputs": {"regex": "b"}})
    assert both.json()["error"]["message"] == "guided_regex and structured_outputs.regex cannot both be given"


def test_the_stop_string_can_be_kept(fleet):
    fields = {"guided_regex": "one, two", "stop": ","}
    assert (said(fleet, **fields), said(fleet, **fields, include_stop_str_in_output=True)) == ("one", "one,")


@pytest.mark.slow
def test_an_extra_key_parts_the_cache_as_a_salt_does(fleet):
    prompt = list(range(700, 740))

    def is_cached(**fields):
        native = {"input_ids": [prompt], "sampling_params": {"max_new_tokens": 1}}
        return answer(fleet, NATIVE, native | fields)[0]["meta_info"]["cached_tokens"] > 0

    spaces = [{}, {"extra_key": "ab"}, {"cache_salt": ["ab"]}, {"cache_salt": "a", "extra_key": ["b"]}]
    assert [is_cached(**each) for each in spaces * 2] == [False] * 4 + [True] * 4
    for key, cached in (("ab", 32), ("c", 0)):
        usage = answer(fleet, TEXT, {"prompt": prompt, "max_tokens": 1, "extra_key": key})["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached


def test_generate_returns_the_prompts_ids(fleet):
    body = {"text": "One, two", "sampling_params": {"max_new_tokens": 2}, "return_prompt_token_ids": True}
    tokens = answer(fleet, "/tokenize", {"prompt": body["text"]})["tokens"]
    assert answer(fleet, NATIVE, body)["prompt_token_ids"] == tokens
    assert all_events(fleet, NATIVE, **body)[0]["prompt_token_ids"] == tokens


@pytest.mark.slow
def test_priority_reaches_the_worker_from_every_route(tiny, monkeypatch):
    places, decode = [], wire.decode

    def noting(frame, expected):
        if isinstance(message := decode(frame, expected), wire.Submit):
            places.append(message.request.arrival)
        return message

    monkeypatch.setattr(wire, "decode", noting)
    with mocked_fleet(tiny, "--priority-head-start", 100) as (router, _):
        for api in APIS:
            answer(router, api.path, api.body(asking("Hi", 1)) | {"priority": -3})
    assert places == [number - 200 for number in range(len(APIS))]
