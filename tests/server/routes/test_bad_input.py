"""A bad request gets a 4xx that names the cause, before any stream starts, and disturbs no other request."""

import json
from typing import Any

import pytest

from server.limits import MAX_BODY_BYTES, MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, MAX_JSON_STRINGS, MAX_JSON_VALUES
from server.routes.chat import ChatRequest
from server.routes.completions import CompletionRequest
from server.routes.generate import GenerateRequest, NativeSampling
from server.routes.responses.request import ResponsesRequest
from server.routes.tokens import DetokenizeRequest, TokenizeRequest
from tests.fleet import Fleet
from tests.server.streams import open_stream

NAN = float("nan")
CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
GOOD: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "stream": True},
    TEXT: {"prompt": "Hi", "stream": True},
    NATIVE: {"text": "Hi", "stream": True},
    "/v1/responses": {"input": "Hi", "stream": True},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


def user(content: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}]}


# The route, what is changed in a good request, the field that the error names, and a part of its message.
REFUSED: list[tuple[str, dict[str, Any], str, str]] = [
    (TEXT, {"prompt": [5] * 9000}, "prompt", "9000 tokens, but the context length"),  # past the model's context
    (TEXT, {"prompt": [5] * 5000}, "prompt", "5000 tokens, but the context length"),  # only past the pool
    (TEXT, {"prompt": "word " * 1_000_000}, "prompt", "context length"),
    (CHAT, user("word " * 5000), "messages", "context length"),
    (NATIVE, {"text": ["Hi", "word " * 5000]}, "text", "context length"),
    (TEXT, {"prompt": ""}, "prompt", "empty"),
    (TEXT, {"prompt": []}, "prompt", "empty"),
    (TEXT, {"prompt": [[5], []]}, "prompt", "empty"),
    (NATIVE, {"text": ""}, "text", "empty"),
    (NATIVE, {"text": None, "input_ids": []}, "input_ids", "empty"),
    (NATIVE, {"text": None}, "text", "required"),
    (NATIVE, {"input_ids": [5]}, "text", "both"),
    (CHAT, {"messages": []}, "messages", "at least one"),
    (TEXT, {"prompt": [5, 49152]}, "prompt", "49152, outside the vocabulary"),
    (NATIVE, {"text": None, "input_ids": [-1]}, "input_ids", "-1, outside the vocabulary"),
    (CHAT, {"input_ids": [10**30]}, "input_ids", "outside the vocabulary"),
    (TEXT, {"stop_token_ids": [49152]}, "stop_token_ids", "outside the vocabulary"),
    (TEXT, {"logit_bias": {"49152": 1}}, "logit_bias", "outside the vocabulary"),
    ("/detokenize", {"tokens": [2**40]}, "tokens", "outside the vocabulary"),
    (TEXT, {"temperature": NAN}, "temperature", "finite"),
    (NATIVE, {"sampling_params": {"top_p": float("inf")}}, "sampling_params.top_p", "finite"),
    (CHAT, {"logit_bias": {"5": NAN}}, "logit_bias.5", "finite"),
    (CHAT, {"temperature": -1}, "temperature", "between"),
    (TEXT, {"top_p": 1.5}, "top_p", "between"),
    (TEXT, {"top_k": -2}, "top_k", "-1"),
    (TEXT, {"max_tokens": -1}, "max_tokens", "between"),
    (CHAT, {"max_completion_tokens": 10**30}, "max_completion_tokens", "between"),
    (TEXT, {"min_tokens": 20}, "min_tokens", "more than"),
    (TEXT, {"logprobs": 1000}, "logprobs", "between"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (NATIVE, {"sampling_params": {"sampling_seed": 2**64}}, "sampling_seed", "between"),
    (NATIVE, {"return_logprob": True, "logprob_start_len": 9}, "logprob_start_len", "within the prompt"),
    (TEXT, {"n": 0}, "n", "1"),
    (CHAT, {"n": 9}, "n", "the limit is 8"),
    (TEXT, {"prompt": ["Hi"] * 9}, "prompt", "the limit is 8"),
    ("/tokenize", {"prompt": ["Hi", "1" * (2**19 + 1)]}, "prompt", "the limit is 524288"),
    ("/tokenize", user("1" * 2**19) | {"prompt": None}, "messages", "the limit is 524288"),
    (TEXT, {"prompt": "1" * (2**19 + 1)}, "prompt", "524289 characters"),
    (TEXT, {"stop": ["a"] * 65}, "stop", "limit"),
    (TEXT, {"stop": "a" * 2000}, "stop", "limit"),
    (NATIVE, {"rid": ["a", "b"]}, "rid", "2 entries for 1 prompts"),
    (NATIVE, {"lora_path": "a", "sampling_params": {"lora_path": "b"}}, "sampling_params.lora_path", "two different"),
    (NATIVE, {"extra_key": "a", "sampling_params": {"extra_key": "b"}}, "sampling_params.extra_key", "two different"),
    (NATIVE, {"priority": 1, "sampling_params": {"priority": 2}}, "sampling_params.priority", "two different"),
    (NATIVE, {"text": ["Hi", "Ho"], "rid": ["a", "a"]}, "rid", "in use"),
    (TEXT, {"max_tokens": "5"}, "max_tokens", "integer"),
    (TEXT, {"prompt": [5, 1.5]}, "prompt[1]", "integer"),
    (TEXT, {"logit_bias": {"word": 1}}, "logit_bias", "token ids"),
    (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role", "'user'"),
    (CHAT, user(None), "messages[0].content", "required"),
    (CHAT, user([{"type": "image_url", "image_url": {"url": "a"}}]), "messages[0].content[0].image_url", "supported"),
    (TEXT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "not supported"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type", "json_object"),
    (TEXT, {"best_of": 2}, "best_of", "not supported"),
    (CHAT, {"best_of": 3, "n": 2}, "best_of", "unless it equals n"),
    (CHAT, {"web_search_options": {}}, "web_search_options", "not supported"),
    (CHAT, {"reasoning_effort": "some"}, "reasoning_effort", "'low'"),
    (TEXT, {"temprature": 1}, "temprature", "did you mean temperature?"),
    (TEXT, {"temprature": 0}, "temprature", "did you mean temperature?"),
    (CHAT, {"Temperatrue": 0.0}, "Temperatrue", "did you mean temperature?"),
    (TEXT, {"maxTokens": 0}, "maxTokens", "did you mean max_tokens?"),
    (NATIVE, {"sampling_params": {"sampling_sead": 0}}, "sampling_params.sampling_sead", "did you mean sampling_seed?"),
    (TEXT, {"max-tokens ": 0}, "max-tokens ", "did you mean max_tokens?"),
    (CHAT, {"sampling_params": {"temperature": 0}}, "sampling_params", "not supported"),
    (CHAT, {"extra_body": {"options": {"seed": 0}}}, "extra_body", "the seed in it would be lost"),
    (CHAT, {"response_format": {"type": "text", "temperature": 0}}, "response_format.temperature", "not supported"),
    (CHAT, {"random_seed": 0}, "random_seed", "not supported"),
    (NATIVE, {"temperature": 0}, "temperature", "not supported"),
    (NATIVE, {"sampling_params": {"seed": 0}}, "sampling_params.seed", "not supported"),
    (CHAT, {"sampling_seed": 0}, "sampling_seed", "not supported"),
    (NATIVE, {"sampling_params": [{"stop_regex": "a+"}]}, "sampling_params[0].stop_regex", "not supported"),
]

MALFORMED = [b"", b'{"prompt": "Hi"', b"[1]", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b"[" * 100_000]


def send(fleet: Fleet, path: str, body: bytes | dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The status and the error. Unlike the HTTP client, json.dumps writes a NaN."""
    response = fleet.http.post(fleet.url + path, content=body if isinstance(body, bytes) else json.dumps(body))
    return response.status_code, response.json()["error"] if response.is_error else {}


@pytest.mark.parametrize(
    ("path", "change", "field", "cause"), REFUSED, ids=[f"{field}: {cause}" for _, _, field, cause in REFUSED]
)
def test_a_refusal_names_the_field(fleet: Fleet, path: str, change: dict[str, Any], field: str, cause: str) -> None:
    status, error = send(fleet, path, GOOD[path] | change)
    assert (status, error.get("param"), error.get("type")) == (400, field, "invalid_request_error")
    assert error["message"].startswith(field) and cause in error["message"]


@pytest.mark.parametrize("path", GOOD)
def test_malformed_json(fleet: Fleet, path: str) -> None:
    for body in MALFORMED:
        status, error = send(fleet, path, body)
        assert status == 400 and "JSON" in error["message"], body[:30]


def test_a_huge_body_and_a_wrong_route(fleet: Fleet) -> None:
    assert send(fleet, TEXT, b" " * (MAX_BODY_BYTES + 1))[0] == 413
    assert fleet.http.post(fleet.url + TEXT, content=iter([b" " * MAX_BODY_BYTES, b" "])).status_code == 413  # chunked
    assert send(fleet, "/v2/completions", {})[0] == 404
    assert send(fleet, "/health", {})[0] == 405
    for path, methods in (("/flush_cache", "GET, POST"), ("/pull_weights", "GET, POST"), ("/v1/models/a/b", "GET")):
        assert fleet.http.put(fleet.url + path).headers["Allow"] == methods


def test_json_may_nest_as_deep_as_the_limit(fleet: Fleet) -> None:
    def nested(depth: int) -> bytes:
        return b'{"prompt": "Hi", "unknown": %b0%b' % (b'{"a":' * (depth - 1), b"}" * depth)

    assert send(fleet, "/tokenize", nested(MAX_JSON_DEPTH))[0] == 200
    status, error = send(fleet, "/tokenize", nested(MAX_JSON_DEPTH + 1))
    assert status == 400 and f"limit of {MAX_JSON_DEPTH} levels" in error["message"]


def test_too_many_json_values_are_refused_but_text_that_looks_like_them_is_not(fleet: Fleet) -> None:
    for item, count in ((b"1,", MAX_JSON_VALUES), (b"[],", MAX_JSON_CONTAINERS), (b'"\\\\",', MAX_JSON_STRINGS)):
        status, error = send(fleet, TEXT, b'{"prompt": [%b1]}' % (item * count))
        assert status == 413 and f"more than {count}" in error["message"]
    assert send(fleet, TEXT, {"prompt": "Hi\\", "max_tokens": 0, "user": '"[,' * MAX_JSON_VALUES})[0] == 200


def test_fields_that_ask_for_nothing_are_accepted(fleet: Fleet) -> None:
    off = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "best_of": 1, "lora_path": None}
    nulls = dict.fromkeys(ChatRequest.model_fields)
    assert send(fleet, CHAT, nulls | off | user("Hi") | {"user": "me", "max_tokens": 1.0, "top_k": 10**9})[0] == 200
    empty = {"reasoning_effort": "", "tool_choice": {}, "sampling_logprobs_mode": "", "response_format": {"type": ""}}
    more = {"web_search_options": None, "best_of": 2, "n": 2, "max_tokens": 1}
    assert send(fleet, CHAT, user("Hi") | empty | more)[0] == 200
    sampling = {"max_new_tokens": 0, "regex": "", "top_k": -1, "custom_params": {"return_top_p_token_ids": False}}
    assert send(fleet, NATIVE, {"text": "Hi", "image_data": [], "sampling_params": sampling})[0] == 200


@pytest.mark.slow
def test_no_value_in_any_field_gives_a_500(fleet: Fleet) -> None:
    values = [-1, 10**400, 1e308, NAN, True, "", "\0", [], [[]], [None], [-1], [[10**30]], {"": []}, [{}]]
    # A request that passes every other check is refused for this one, so that none of them runs on a worker.
    guard = {"presence_penalty": 9}
    for value in values:
        requests = [(NATIVE, {"sampling_params": {name: value} | guard}) for name in NativeSampling.model_fields]
        for path, shape, base in (
            (CHAT, ChatRequest, guard),
            (TEXT, CompletionRequest, guard),
            ("/v1/responses", ResponsesRequest, guard),
            (NATIVE, GenerateRequest, {"sampling_params": guard}),
            ("/tokenize", TokenizeRequest, {}),
            ("/detokenize", DetokenizeRequest, {}),
        ):
            requests += [(path, base | {name: value}) for name in shape.model_fields if name not in base]
        for path, change in requests:
            assert send(fleet, path, GOOD[path] | change)[0] < 500, (path, change)


def test_a_running_stream_is_undisturbed(fleet: Fleet) -> None:
    sampling = {"sampling_seed": 1, "ignore_eos": True, "max_new_tokens": None}
    steps_before = fleet.metric("baton_steps_total")
    with open_stream(fleet, NATIVE, text="Once", sampling_params=sampling, return_logprob=True) as events:
        next(events)
        for path, change, _, _ in REFUSED:
            assert send(fleet, path, GOOD[path] | change)[0] == 400
        for body in MALFORMED:
            assert send(fleet, NATIVE, body)[0] == 400
        # Read past all that was generated meanwhile: the steps since the start bound the stream's length.
        length = fleet.metric("baton_steps_total") - steps_before
        event = next(event for event in events if len(event["output_ids"]) > length)
    count = len(event["output_ids"])
    alone = fleet.generate(text="Once", sampling_params=sampling | {"max_new_tokens": count}, return_logprob=True)
    assert event["meta_info"]["output_token_logprobs"] == alone["meta_info"]["output_token_logprobs"]


def test_overload_is_a_429_that_leaves_nothing_behind(fleet: Fleet) -> None:
    endless = {"n": 7, "ignore_eos": True, "max_new_tokens": None}
    with open_stream(fleet, NATIVE, text="Once", sampling_params=endless):
        response = fleet.post(TEXT, GOOD[TEXT] | {"n": 2, "max_tokens": 3000, "ignore_eos": True})
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert send(fleet, TEXT, {"prompt": "Hi", "max_tokens": 1})[0] == 200  # it holds no place
    fleet.wait_until(lambda: not any(worker["pages_in_use"] for worker in fleet.workers()))
