"""Requests that multiply their prompts or their logprobs are bounded, and ordinary ones are never refused."""

import asyncio
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from engine.request import SamplingParams
from server.generation.admission import admit
from server.generation.logprob_budget import LogprobBudget
from server.generation.sampling import TokenizedRequest
from server.http.route import offloaded
from server.limits import MAX_REQUEST_TOKENS
from server.routes.completions import CompletionFormat, CompletionRequest
from server.routes.format import Format
from server.service import Ticket
from server.text.detokenizer import TextOptions
from tests.server.dialects import served_model
from tests.server.mocked import HALTED, mocked_fleet
from tests.server.scripted import emit, respond, scripted_service
from tests.server.streams import all_events, open_stream

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
TOKENS, LOGPROBS = MAX_REQUEST_TOKENS + 1000, 60


@pytest.fixture(scope="module")
def mocked(tiny):
    with mocked_fleet(tiny, "--max-queued-tokens", TOKENS, "--max-reply-logprobs", LOGPROBS) as both:
        yield both


@pytest.fixture
def router(mocked):
    router, worker = mocked
    yield router
    worker.step_seconds = 0.001
    router.wait_until(lambda: not router.metric("baton_open_requests"))
    assert "Traceback" not in router.log()


def test_prompt_tokens_times_n_are_limited_in_a_request_and_in_all(router, mocked):
    length = MAX_REQUEST_TOKENS // 128
    error = router.post(TEXT, {"prompt": [5] * (length + 1), "n": 128}).json()["error"]
    assert error["param"] == "prompt" and f"the limit is {MAX_REQUEST_TOKENS}" in error["message"]
    mocked[1].step_seconds = HALTED
    with open_stream(router, TEXT, prompt=[5] * length, n=128):
        assert router.post(TEXT, {"prompt": [5] * 501, "n": 2}).status_code == 429
        with open_stream(router, TEXT, prompt=[5] * 500, n=2):
            assert router.metric("baton_open_requests") == 130
    mocked[1].step_seconds = 0.001
    router.wait_until(lambda: router.post(TEXT, {"prompt": [5] * 501, "n": 2}).status_code == 200)


def test_a_refusal_in_a_late_batch_leaves_nothing_running(router):
    sampling = {"max_new_tokens": None}
    response = router.post(NATIVE, {"input_ids": [[5] * 70_000] * 3, "rid": [*"aba"], "sampling_params": sampling})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "rid")
    assert router.metric("baton_open_requests") == 0


def asking(path, tokens, **more):
    """Two choices, with three logprobs for each token."""
    if path == NATIVE:
        sampling = {"n": 2, "max_new_tokens": tokens, **more}
        return {"input_ids": [5], "return_logprob": True, "top_logprobs_num": 2, "sampling_params": sampling}
    own = {"input_ids": [5], "logprobs": True, "top_logprobs": 2} if path == CHAT else {"prompt": [5], "logprobs": 2}
    return own | {"n": 2, "max_tokens": tokens, **more}


@pytest.mark.parametrize(("path", "field"), [(CHAT, "logprobs"), (TEXT, "logprobs"), (NATIVE, "return_logprob")])
def test_logprobs_are_counted_as_they_come(router, path, field):
    assert router.post(path, asking(path, 10)).status_code == 200
    response = router.post(path, asking(path, 11))
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    events = all_events(router, path, **asking(path, 10**6))  # a high limit alone is no reason to refuse
    assert "--max-reply-logprobs" in events[-1]["error"]["message"]


def test_a_reply_that_is_sure_to_have_too_many_logprobs_never_starts(router):
    scoring = {"prompt": [5] * 12, "echo": True, "max_tokens": 0}
    for body in (asking(TEXT, 20, min_tokens=11), asking(TEXT, 0) | scoring):
        assert router.post(TEXT, body | {"stream": True}).status_code == 400
    assert router.post(TEXT, {"prompt": [5], "n": 2, "max_tokens": LOGPROBS}).status_code == 200


def test_the_logprobs_of_all_open_replies_are_limited(router, mocked):
    mocked[1].step_seconds = HALTED
    scoring = {"prompt": [5] * LOGPROBS, "echo": True, "logprobs": 0, "max_tokens": 1}
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(open_stream(router, TEXT, **scoring))
        with router.http.stream("POST", router.url + TEXT, json=scoring | {"stream": True}) as response:
            assert response.status_code == 503 and b"--max-reply-logprobs" in response.read()
        stack.enter_context(open_stream(router, TEXT, prompt=[5], logprobs=0))  # it takes no more memory than without
    router.wait_until(lambda: not router.metric("baton_open_requests"))
    mocked[1].step_seconds = 0.001
    assert [router.post(TEXT, asking(TEXT, 10)).status_code for _ in range(9)] == [200] * 9


def test_prompts_share_what_their_sampling_fields_make(tmp_path):
    body = CompletionRequest(prompt="", regex="a+", logit_bias={"5": 1.0}, stop="b")
    recipe = body.recipe(served_model(tmp_path, "plain"), None)
    (first,), (second,) = (recipe.reqs("id", [id], None) for id in (5, 6))
    assert first.params.grammar is second.params.grammar and first.params.logit_bias is second.params.logit_bias
    assert first.text.stop_strings is second.text.stop_strings and first.params.seed != second.params.seed


def test_the_default_limit_leaves_room_for_ordinary_use():
    def is_watched(count, length, **params):
        jobs = [TokenizedRequest("", [5] * length, SamplingParams(**params), TextOptions(), with_logprobs=True)] * count
        return LogprobBudget(scripted_service(None, 1 << 17), jobs, "logprobs")._is_at_risk

    assert not is_watched(1, 10, top_logprobs=20) and not is_watched(16, 10)
    assert not is_watched(64, 4096, top_logprobs=10, score_from=1, max_new_tokens=1)
    assert is_watched(16, 10, top_logprobs=20)


@pytest.mark.slow
def test_samples_share_one_scoring_of_their_prompt(fleet):
    def run(salt, n, tokens):
        before = fleet.metric("baton_prefill_tokens_total")
        body = {"input_ids": [prompt, prompt[::-1]], "return_logprob": True, "logprob_start_len": 0, "cache_salt": salt}
        replies = fleet.generate(**body, sampling_params={"n": n, "max_new_tokens": tokens})
        rows = [reply["meta_info"]["input_token_logprobs"] for reply in replies]
        return rows, fleet.metric("baton_prefill_tokens_total") - before

    prompt = list(range(100, 230))
    (first, second), alone = run("alone", 1, 1)
    for tokens in (0, 1):
        rows, computed = run(f"shared {tokens}", 4, tokens)
        assert rows == [first] * 4 + [second] * 4
        assert computed < 2.5 * alone  # once to score it, and once for the pages that the other samples share
    events = all_events(fleet, TEXT, prompt=prompt, n=3, echo=True, logprobs=20, max_tokens=1)
    echoed = [event["choices"][0]["logprobs"]["token_logprobs"][: len(prompt)] for event in events]
    assert echoed == [[row[0] for row in first]] * 3


def samples(count, length, **params):
    return [
        TokenizedRequest("", [5] * length, SamplingParams(choice=each, **params), TextOptions())
        for each in range(count)
    ]


@pytest.mark.parametrize(("aborted", "finished"), [(1, 1), (2, 6)])
def test_admission_takes_turns_and_an_abort_of_the_whole_reaches_the_rest(tmp_path, aborted, finished):
    service, seen = scripted_service(served_model(tmp_path, "plain")), []
    records = service.fleet.records

    def abort():
        seen.append(len(records))
        for record in records[:aborted]:
            service.fleet.close(record)

    async def run():
        asyncio.get_running_loop().call_soon(abort)
        await admit(service, Ticket(service, ""), samples(6, 40_000), [], lambda index, record: None)

    asyncio.run(run())
    assert (seen, sum(bool(record.finish) for record in records)) == ([2], finished)


def test_a_reply_rests_after_large_events_for_as_long_as_all_its_choices_sent(tmp_path, monkeypatch):
    service, format, rests = scripted_service(served_model(tmp_path, "plain")), Format(), []
    format.event = lambda delta: "a" * (delta.tokens[0].id << 20)
    script = [(0, 0, None), (0, 2, None), (1, 4, None), (0, 2, "length"), (1, 0, "length")]  # choice, megabytes, end

    async def rest(seconds):
        rests.append(seconds)

    def step(body):
        if script:
            index, megabytes, reason = script.pop(0)
            emit(service.fleet.records[index], [megabytes], reason)

    service.fleet.on_submit = lambda record: emit(record, [])
    monkeypatch.setattr(asyncio, "sleep", rest)
    asyncio.run(respond(service, samples(2, 1), format, True, step))
    assert rests == pytest.approx([2 / 64, 4 / 64], rel=1e-3)  # one after the other, so they add up


@pytest.mark.parametrize("streamed", [False, True])
def test_a_long_prompt_is_echoed_off_the_event_loop(tmp_path, streamed):
    model, sent, threads = served_model(tmp_path, "plain"), [], []
    prompt, decode, service = model.tokenizer.encode("ab" * 2000), model.tokenizer.decode, scripted_service(model)
    model.tokenizer.decode = lambda ids: threads.append(threading.current_thread()) or decode(ids)
    format = CompletionFormat(model, CompletionRequest(prompt=prompt, echo=True), "id", 0, [prompt])

    service.fleet.on_submit = lambda record: emit(record, prompt[:1], "length")
    asyncio.run(
        respond(service, [TokenizedRequest("", prompt, SamplingParams(), TextOptions())], format, streamed, sent.append)
    )
    assert b'"%ba"' % (b"ab" * 2000) in b"".join(sent)
    assert threads and threading.main_thread() not in threads


def test_work_is_sized_by_the_bytes_that_were_read():
    async def offload(size, work):
        return size

    app = SimpleNamespace(state=SimpleNamespace(service=SimpleNamespace(model=SimpleNamespace(offload=offload))))
    chunked = SimpleNamespace(app=app, headers={}, state=SimpleNamespace(exchange=SimpleNamespace(body_bytes=1 << 20)))
    assert asyncio.run(offloaded(chunked, list)) == 1 << 20
