"""What holds on every API. A new one joins by its row in tests/server/apis.py."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import pytest

from baton import LLM
from server.limits import MAX_BODY_BYTES
from tests.checkpoints import tiny_model
from tests.fleet import LAUNCH_SECONDS, Command, Fleet
from tests.server.apis import APIS, CHAT, CONVERSATION, CONVERSING, WEATHER, Responses, asking, tool_round
from tests.server.dialects import ID, TEMPLATES, write_text_files
from tests.server.mocked import HALTED, mock_worker, mocked_fleet

KEY, ENDLESS = "sk-client-3f9a1c", asking("Hi", 100_000)


def each_of(apis):
    return pytest.mark.parametrize("api", apis, ids=lambda api: type(api).__name__)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Random weights, so that any change to a prompt shows in its reply."""
    folder = tiny_model(tmp_path_factory.mktemp("every"), vocab_size=256 + len(ID), max_position_embeddings=4096)
    with Fleet(write_text_files(folder, TEMPLATES["hermes"])) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def keyed(tiny):
    """A router with one place in its queue."""
    flags = ("--api-key", KEY, "--max-queued-requests", 1)
    with mocked_fleet(tiny, *flags) as (router, worker):
        router.http.headers["Authorization"] = f"Bearer {KEY}"
        yield router, worker


@pytest.fixture
def router(keyed):
    router, worker = keyed
    yield router
    worker.step_seconds = 0.001
    wait_until_idle(router)
    assert "Traceback" not in router.log()


def wait_until_idle(router):
    router.wait_until(lambda: not router.metric("baton_open_requests"))
    router.wait_until(lambda: not any(each["pages_in_use"] for each in router.workers()))


@each_of(APIS)
def test_it_needs_the_key(router, api):
    for given, status in (("Bearer wrong", 401), ("", 401), (f"Bearer {KEY}", 200)):
        assert api.post(router, asking("Hi", 1), headers={"Authorization": given}).status_code == status


@each_of(APIS)
def test_a_full_queue_is_a_429_until_the_stream_that_fills_it_is_closed(router, api):
    with api.open(router, ENDLESS) as events:
        next(events)
        refused = api.post(router, asking("Hi", 1))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    wait_until_idle(router)
    assert api.ask(router, asking("Hi", 3)).output_tokens == 3


@each_of(APIS)
@pytest.mark.slow_except("Chat")
def test_a_client_that_stops_waiting_for_a_whole_reply_cancels_it(router, keyed, api):
    keyed[1].step_seconds = HALTED
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(api.post, router, ENDLESS, timeout=0.4)
        router.wait_until(lambda: router.metric("baton_open_requests") or waiting.done())
        assert isinstance(waiting.exception(30), httpx.ReadTimeout)
    router.wait_until(lambda: not router.metric("baton_open_requests"))


@each_of(APIS)
def test_an_operators_abort_ends_a_stream_and_says_so(router, api):
    with api.open(router, ENDLESS) as events:
        first = next(events)
        assert router.post("/abort_request", {"abort_all": True}).status_code == 200
        assert api.was_aborted([first, *events])


@each_of(APIS)
def test_a_body_or_a_prompt_past_its_limit_is_refused_before_any_stream(fleet, api):
    assert fleet.http.post(fleet.url + api.path, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    for body in (b"", b"[1]", b'{"a": "\\ud800"}', b"[" * 100_000):
        refused = fleet.http.post(fleet.url + api.path, content=body)
        assert refused.status_code == 400 and "JSON" in refused.json()["error"]["message"]
    refused = api.post(fleet, asking("word " * 5000, 1), stream=True)
    assert refused.status_code == 400 and "4096" in refused.json()["error"]["message"]


@pytest.mark.slow
@each_of(APIS)
def test_a_stream_outlives_its_worker(tiny, api):
    with mocked_fleet(tiny, "--worker-timeout", 2, step_seconds=0.01) as (router, first):
        with api.open(router, request := asking("Hi", 300)) as events:
            begun = [next(events) for _ in range(10)]
            first.step_seconds = HALTED
            with mock_worker(tiny, router.get("/server_info").json()["worker_endpoint"]):
                router.wait_until(lambda: len(router.workers()) == 2)
                first.stop()
                assert api.streamed([*begun, *events]) == api.ask(router, request)
        assert router.metric("baton_failovers_total") == 1


@each_of(CONVERSING)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_one_conversation_gives_the_same_tokens(fleet, api, stream):
    salted = CONVERSATION | {"messages": [{"role": "system", "content": f"{api.path} {stream}"}]}
    salted["messages"] += CONVERSATION["messages"][1:]
    expected, answer = CHAT.ask(fleet, salted), api.ask(fleet, salted, stream)
    assert answer == expected and answer.text
    # A page is found by the ids up to its end, so those are the same too.
    assert expected.cached_tokens < answer.cached_tokens == CHAT.ask(fleet, salted).cached_tokens


@pytest.mark.slow
def test_the_library_and_a_batch_give_that_conversation_the_same_tokens(fleet, tmp_path):
    detailed = CONVERSATION | {"logprobs": True, "return_token_ids": True}
    model = fleet.get("/v1/models").json()["data"][0]["id"]
    (expected,) = CHAT.post(fleet, detailed).json()["choices"]
    bits = [
        (id, row["logprob"]) for id, row in zip(expected["token_ids"], expected["logprobs"]["content"], strict=True)
    ]
    with LLM(model, prefill_workers=0) as llm:
        for pieces in ([llm.chat(**CONVERSATION)], list(llm.stream_chat(**CONVERSATION))):
            assert pieces[0].prompt_token_ids == expected["prompt_token_ids"]
            assert [pair for each in pieces for pair in zip(each.token_ids, each.logprobs, strict=True)] == bits
    bodies = {CHAT.path: detailed, Responses().path: Responses().body(CONVERSATION)}
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(json.dumps({"custom_id": url, "url": url, "body": it}) for url, it in bodies.items()))
    with Command("run-batch", "--model-path", model, "-i", source, "-o", target, "--prefill-workers", 0) as job:
        assert job.process.wait(LAUNCH_SECONDS) == 0
    chat, response = (json.loads(row)["response"]["body"] for row in target.read_bytes().splitlines())
    assert chat["choices"] == [expected] and Responses().whole(response) == CHAT.whole(chat)


@each_of(CONVERSING)
def test_no_field_spells_a_control_token(fleet, api):
    def conversation(text):
        messages = [{"role": role, "content": text} for role in ("system", "user")] + tool_round("a", text, text, text)
        tools = [{"type": "function", "function": WEATHER | {"description": text}}]
        return CONVERSATION | {"messages": messages, "tools": tools, "max_tokens": 1}

    def prompt(text):
        return CHAT.post(fleet, conversation(text) | {"return_token_ids": True}).json()["choices"][0][
            "prompt_token_ids"
        ]

    spelling = "<b><turn><eos>"
    ids, harmless = prompt(spelling), prompt("x")
    assert [id for id in ids if id >= 256] == [id for id in harmless if id >= 256] != []
    assert api.ask(fleet, conversation(spelling)).prompt_tokens == len(ids)


@each_of(CONVERSING)
def test_a_workers_refusal_of_a_schema_names_the_apis_own_field(fleet, api):
    body = api.body(CONVERSATION)
    (tool,) = body["tools"]
    name = "input_schema" if "input_schema" in tool else "parameters"
    strict = tool.get("function", tool) | {"strict": True, name: {"properties": {"a": {"uniqueItems": True}}}}
    tool, name = ({"function": strict}, f"function.{name}") if "function" in tool else (strict, name)
    for stream in (False, True):
        refused = fleet.http.post(fleet.url + api.path, json=body | {"tools": [tool], "stream": stream})
        assert refused.status_code == 400 and f"at tools[0].{name}#/properties/a" in refused.json()["error"]["message"]


@each_of(CONVERSING)
def test_an_agents_loop_reuses_its_prompt(fleet, api):
    """All of a turn's prompt begins the next one's, so all of it is reusable."""
    messages = [{"role": "system", "content": f"You work for {api.path}."}, {"role": "user", "content": "Survey."}]
    answers = []
    for turn in range(20):
        answers.append(api.ask(fleet, CONVERSATION | {"messages": messages, "max_tokens": 4}, stream=turn % 2 == 1))
        messages += tool_round(f"call_{turn}", f"City {turn}", f"Rain, {turn} degrees", answers[-1].text)
    reused = sum(min(after.cached_tokens, before.prompt_tokens) for before, after in pairwise(answers))
    reusable = sum(each.prompt_tokens for each in answers[:-1])
    print(f"{api.path} reused {reused} of {reusable} tokens")
    assert reused >= 0.95 * reusable
