"""Requests that multiply their prompts or their logprobs are bounded, and ordinary ones are never refused."""

import asyncio
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from engine.request import Finish, RequestStats, SamplingParams, Token
from engine.settings import Settings
from server.generation.admission import admit
from server.generation.choice import Choice
from server.generation.logprob_budget import LogprobBudget
from server.generation.reply import Format, Reply
from server.generation.sampling import TokenizedRequest
from server.limits import MAX_REQUEST_TOKENS
from server.monitoring.metrics import Latencies
from server.routes.completions import CompletionFormat, CompletionRequest
from server.routes.conversation import offloaded
from server.text.detokenizer import TextOptions
from tests.server.dialects import served_model
from tests.server.mocked import HALTED, mocked_fleet
from tests.server.streams import all_events, open_stream
from tests.server.text.test_text import ScriptedStream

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
        return LogprobBudget(jobs, Settings().admission.max_reply_logprobs, 1 << 17, "logprobs")._is_at_risk

    assert not is_watched(1, 10, top_logprobs=20) and not is_watched(16, 10)
    assert not is_watched(64, 4096, top_logprobs=10, score_from=1, max_new_tokens=1)
    assert is_watched(16, 10, top_logprobs=20)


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


class Stream:
    def __init__(self, *arguments):
        self.tokens, self.scores, self.finish = [], [], None

    async def wait(self, seen):
        assert self.finish

    def close(self):
        self.finish = self.finish or Finish("abort")


def admitted(tmp_path, jobs, on_wait):
    """The choices. `on_wait` is given them in the event loop's next round."""
    latencies = SimpleNamespace(request=SimpleNamespace(observe=lambda seconds: None))
    service = SimpleNamespace(
        fleet=None,
        model=served_model(tmp_path, "plain"),
        metrics=SimpleNamespace(latencies=latencies),
        request_token_limit=MAX_REQUEST_TOKENS,
    )

    async def run():
        choices = []
        asyncio.get_running_loop().call_soon(on_wait, choices)
        await admit(service, SimpleNamespace(id="", hold=lambda places, tokens: None), jobs, 0.0, choices)
        return choices

    with patch("server.generation.admission.Stream", Stream):
        return asyncio.run(run())


def samples(count, length, **params):
    return [
        TokenizedRequest("", [5] * length, SamplingParams(choice=each, **params), TextOptions())
        for each in range(count)
    ]


@pytest.mark.parametrize(("aborted", "finished"), [(1, 1), (2, 6)])
def test_admission_takes_turns_and_an_abort_of_the_whole_reaches_the_rest(tmp_path, aborted, finished):
    seen = []

    def abort(choices):
        seen.append(len(choices))
        for choice in choices[:aborted]:
            choice.stream.close()

    choices = admitted(tmp_path, samples(6, 40_000), abort)
    assert (seen, sum(bool(choice.stream.finish) for choice in choices)) == ([2], finished)


def test_a_sample_ends_with_a_scorer_that_never_scored(tmp_path):
    scorer, other = admitted(tmp_path, samples(2, 9, score_from=1), len)
    scorer.stream.close()
    other.stream.tokens, other.stream.finish = [Token(5, -1.0)], Finish("length")
    assert (asyncio.run(other.advance()).tokens, other.finish.reason) == ([], "abort")


def test_a_reply_rests_after_large_events_for_as_long_as_all_its_choices_sent(tmp_path, monkeypatch):
    rests = []

    async def rest(seconds):
        rests.append(seconds)

    async def ignore(*arguments):
        pass

    service = SimpleNamespace(
        fleet=SimpleNamespace(context_length=9),
        model=served_model(tmp_path, "plain"),
        settings=Settings(),
        turns=SimpleNamespace(take=ignore),
        metrics=SimpleNamespace(generated_tokens=0),
    )
    format = Format()
    format.event = lambda choice, span: "a" * (span.tokens[0].id << 20)
    reply = Reply(service, [], format, True, {})
    monkeypatch.setattr("server.generation.reply.time", SimpleNamespace(monotonic=lambda: 1.0))
    monkeypatch.setattr(asyncio, "sleep", rest)
    for megabytes in ([0, 2, 2], [4, 0]):
        stream = ScriptedStream([burst for each in megabytes for burst in ([], [each])], Finish("length"))
        stream.scores = []  # and it is waited on twice for each event
        choice = Choice(0, samples(1, 1)[0], stream, service.model.tokenizer, Latencies(), 0.0)
        asyncio.run(reply._follow(choice, ignore))
    assert rests == pytest.approx([2 / 64, 6 / 64], rel=1e-3)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_long_prompt_is_echoed_off_the_event_loop(tmp_path, streamed):
    sent, threads = [], []

    async def send(message=None):
        sent.append((message or {}).get("body", b""))

    model = served_model(tmp_path, "plain")
    prompt, decode = model.tokenizer.encode("ab" * 2000), model.tokenizer.decode
    model.tokenizer.decode = lambda ids: threads.append(threading.current_thread()) or decode(ids)
    service = SimpleNamespace(
        fleet=SimpleNamespace(context_length=4096),
        model=model,
        settings=Settings(),
        turns=SimpleNamespace(take=send),
        metrics=SimpleNamespace(generated_tokens=0),
        open_logprobs=None,
    )
    job, stream = TokenizedRequest("", prompt, SamplingParams(), TextOptions()), Stream()
    stream.tokens, stream.finish = [Token(prompt[0], -1.0)], Finish("length")
    stream.stats, stream.versions = RequestStats(), [("0", 0)]
    format = CompletionFormat(model, CompletionRequest(prompt=prompt, echo=True), [prompt])
    reply = Reply(service, [job], format, streamed, {})
    reply._choices.append(Choice(0, job, stream, model.tokenizer, Latencies(), 0.0))
    asyncio.run(reply._follow_all(send) if streamed else reply._send_whole({"type": "http"}, None, send))
    assert b'"%ba"' % (b"ab" * 2000) in b"".join(sent)
    assert threads and threading.main_thread() not in threads


def test_work_is_sized_by_the_bytes_that_were_read():
    async def offload(size, work):
        return size

    app = SimpleNamespace(state=SimpleNamespace(service=SimpleNamespace(model=SimpleNamespace(offload=offload))))
    chunked = SimpleNamespace(app=app, headers={}, state=SimpleNamespace(exchange=SimpleNamespace(body_bytes=1 << 20)))
    assert asyncio.run(offloaded(chunked, list)) == 1 << 20
