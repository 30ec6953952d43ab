"""Last-Event-ID, between two routers whose workers are played."""

import asyncio
import json
import random
from base64 import b64decode, b64encode
from itertools import count, product
from types import SimpleNamespace

import anthropic
import openai
import pytest
from msgspec.structs import replace
from xxhash import xxh32_digest

from engine.errors import RequestError
from engine.request import Finish
from server.generation.progress import MAX_GROUPS
from server.routes import origin, stream
from server.routes.event_ids import EventId
from server.routes.format import COMMENT
from tests.mutations import rounds
from tests.server.dialects import TEMPLATES, served_model, tool
from tests.server.routes.cuts import sent_in, total
from tests.server.routes.played import Router
from tests.server.strict import checked_stream

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ASK, USAGE = [{"role": "user", "content": "Hi"}], {"stream_options": {"include_usage": True}}
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 1, "logprob_start_len": 0}
CASES = {
    "chat": (CHAT, {"messages": ASK, "tools": [tool("f")], "logprobs": True, "return_token_ids": True} | USAGE),
    "responses": (RESPONSES, {"input": "Hi", "tools": [{"type": "function", "name": "f"}]}),
    "messages": (MESSAGES, {"messages": ASK, "tools": [{"name": "f", "input_schema": {"type": "object"}}]}),
    "echo": (TEXT, {"prompt": ["ab", "cde"], "n": 2, "echo": True, "logprobs": 1, "stop": "€b"} | USAGE),
    "native": (NATIVE, {"text": ["ab", "cde"], "sampling_params": {"stop": "€b"}} | LOGPROBS),
    "samples": (CHAT, {"messages": ASK, "n": 3, "stop": "€b", "rid": "mine"} | USAGE),
    "groups": (TEXT, {"prompt": "ab", "n": 2 * MAX_GROUPS + 3, "stop": "€b", "max_tokens": 7, "logprobs": 0} | USAGE),
    "only scores": (TEXT, {"prompt": ["ab", "cd"], "max_tokens": 0, "echo": True, "logprobs": 1}),
    "resume_ids": (NATIVE, {"text": "ab", "resume_ids": [97, 98]}),
}
each_route = pytest.mark.parametrize("case", ["chat", "responses", "messages", "echo", "native"])


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return served_model(tmp_path_factory.mktemp("model"), "{{ strftime_now('%c') }}" + TEMPLATES["may think"])


@pytest.fixture(autouse=True)
def the_same_nonces_each_time(monkeypatch):
    monkeypatch.setattr(origin, "secrets", SimpleNamespace(token_bytes=random.Random(0).randbytes))


@pytest.fixture
def routers(model, monkeypatch):
    """The second finds more of the prompt cached, and each request comes an hour after the one before."""
    monkeypatch.setattr(origin, "time", SimpleNamespace(time=count(10**9, 3600).__next__))
    return Router(model, cached=1), Router(model, cached=2)


def without_cached(value):
    if isinstance(value, dict):  # /generate's total has it in a key, and Anthropic takes it from `input_tokens`
        pairs = ((key[:3] if isinstance(key, tuple) else key, each) for key, each in value.items())
        names = ("cached_tokens", "cache_read_input_tokens", "input_tokens")
        return {key: without_cached(each) for key, each in pairs if key not in names}
    return list(map(without_cached, value)) if isinstance(value, list | tuple) else value


def error_of(response, path):
    """A refusal's, or that of a stream's first and only event."""
    if response.status_code != 200:
        found = response.json()
    else:
        (found,) = (each.data for each in sent_in(response.content) if each.data != "[DONE]")
    if found.get("type") == "response.failed":
        assert found["response"]["output"] == []
        return found["response"]["error"]["message"]
    assert found.get("type") == ("error" if path == MESSAGES else None)
    return found["error"]["message"]


@pytest.mark.slow_except("^(?!groups|responses|messages)")
@pytest.mark.parametrize("case", CASES)
async def test_a_stream_goes_on_after_each_of_its_events(routers, case):
    (first, second), (path, body) = routers, CASES[case]
    whole = await first.stream(path, body)
    assert len({each.id for each in whole}) == len(whole)
    for cut in range(1, len(whole) + 1):
        joined = whole[:cut] + await second.stream(path, body, whole[cut - 1].id)
        assert without_cached(total(path, joined)) == without_cached(total(path, whole))
        if all(EventId.parse(whole[cut - 1].id).levels):  # each choice has begun, so the cache has had its say
            assert total(path, joined) == total(path, whole)
        if path == RESPONSES:
            checked_stream([each.data for each in joined])
    assert second.service.metrics.resumed_streams == len(whole)


@pytest.mark.parametrize(("case", "incremental"), [*((case, True) for case in CASES), ("native", False)])
async def test_a_stream_can_be_cut_again_and_again(model, case, incremental):
    routers = [Router(model, 1, incremental_streaming_output=incremental) for _ in range(2)]
    (path, body), rng = CASES[case], random.Random(0)
    whole = await routers[0].stream(path, body)
    joined = whole[:1]
    while rest := await rng.choice(routers).stream(path, body, joined[-1].id):
        joined += rest[: rng.randint(1, len(whole) // 3 + 1)]
    assert total(path, joined, incremental) == total(path, whole, incremental)


async def test_ids_stay_short_however_many_choices_there_are(routers):
    longest = [
        max(len(each.id) for each in await routers[0].stream(TEXT, {"prompt": "ab", "n": n, "max_tokens": 3}))
        for n in (1, 128)
    ]
    assert longest == [73, 233]


@pytest.mark.parametrize(("n", "is_held"), [(MAX_GROUPS, False), (MAX_GROUPS + 1, True)])
async def test_a_choice_waits_only_for_its_group_and_stops_meanwhile(routers, n, is_held):
    router, records = routers[0], routers[0].service.fleet.records

    async def others_end():
        while not all(each.finish for each in records[1:]):
            await asyncio.sleep(0)

    router.before_token = lambda record: others_end() if record is records[0] else None
    router.pace.choice, router.text = min, "ab" + "c" * 12
    sent = await router.stream(TEXT, {"prompt": "ab", "n": n, "stop": "b"})
    order = [each.data["choices"][0]["index"] for each in sent[:-1]]
    assert set(order[order.index(0) :]) - {order[order.index(0) - 1]} <= {0, 1} and order[-1] in (0, 1)
    assert (order.index(1) > order.index(0)) == is_held
    assert records[1].finish.reason == "abort"  # the router ended it at its stop string


@each_route
async def test_an_id_belongs_to_one_request_however_its_json_is_laid_out(routers, case):
    (first, second), (path, body) = routers, CASES[case]
    last = (await first.stream(path, body))[2].id
    assert await second.stream(path, dict(reversed(body.items())) | {"cache_salt": None}, last)
    submitted = len(second.submissions)
    for fields, id, words in [
        ({"priority": 1}, last, "does not belong"),
        ({"stream": False}, last, "needs stream"),
        ({}, last[:-1], "malformed"),
        ({}, "2" + last[1:], "malformed"),
        ({}, "7", "malformed"),
    ]:
        response = await second.post(path, body | fields, id)
        assert response.status_code == 400 and f"Last-Event-ID {words}" in error_of(response, path).replace(" is ", " ")
    assert len(second.submissions) == submitted


async def test_any_json_that_a_body_may_hold_has_a_fingerprint(routers):
    deep = json.loads('{"a":[' * 95 + "1e300" + "]}" * 95)
    body = {"messages": ASK, "metadata": deep, "user": 10**400, "chat_template_kwargs": deep, "seed": 2**64 - 1}
    whole = await routers[0].stream(CHAT, body)
    assert total(CHAT, whole[:1] + await routers[1].stream(CHAT, body, whole[0].id)) == total(CHAT, whole)


async def test_a_router_that_words_the_request_otherwise_refuses_it(routers, model, tmp_path):
    for case, other in (
        ("chat", Router(served_model(tmp_path, "may think"), 1)),
        ("native", Router(model, 1, incremental_streaming_output=False)),
    ):
        last = (await routers[0].stream(*CASES[case]))[0].id
        assert (await other.post(*CASES[case], last)).status_code == 400


@each_route
async def test_other_weights_or_numerics_are_refused_at_once(routers, case):
    (first, second), (path, body) = routers, CASES[case]
    last, membership = (await first.stream(path, body))[2].id, second.service.fleet.membership
    second.load_weights("others")
    refusals = [await second.post(path, body, last)]
    second.load_weights(membership.identity.checkpoint)  # the first ones again, under another label
    assert await second.stream(path, body, last)
    membership.identity = replace(membership.identity, numerics_version=0)
    for response in *refusals, await second.post(path, body, last):
        assert response.status_code == 409 and "other weights" in error_of(response, path)


@each_route
async def test_weights_that_change_during_the_replay_are_noticed(routers, case):
    (first, second), (path, body) = routers, CASES[case]
    last = (await first.stream(path, body))[-2].id
    second.before_token = lambda record: second.load_weights("others")
    assert "other weights" in error_of(await second.post(path, body, last), path)


@each_route
@pytest.mark.parametrize(("change", "cut"), [("logprob", -3), *product(["logprob", "shorter", "longer"], [-2, -1])])
@pytest.mark.slow_except("responses|echo")
async def test_a_reply_that_comes_out_otherwise_is_never_spliced(routers, case, cut, change):
    """As after weights that came and went during the first part."""
    (first, second), (path, body) = routers, CASES[case]
    first.text = second.text = "abcde"

    def cut_short(record):
        if len(record.tokens) > 1:
            record.finish = Finish("length")
            record.on_change(record)

    if change == "logprob":
        second.logprob = lambda at: first.logprob(at) - 2**-20 * (at == 0)
    else:
        (short := second if change == "shorter" else first).before_token = cut_short
        short.pace.choice = min
    last = (sent := await first.stream(path, body))[cut].id
    response = await second.post(path, body, last)
    assert "came out otherwise" in error_of(response, path)
    assert {each.id for each in sent_in(response.content)} == {last}
    if path == RESPONSES:
        assert sent_in(response.content)[0].data["sequence_number"] == sent[cut].data["sequence_number"] + 1
        assert (await second.http.get(f"{path}/{sent[0].data['response']['id']}")).status_code == 404


@each_route
@pytest.mark.parametrize("reason", ["error", "abort"])
async def test_a_stream_goes_on_after_an_error_but_not_after_an_abort(routers, case, reason):
    (first, second), (path, body) = routers, CASES[case]
    first.text = second.text = "abcde"

    def end(record):
        if record.tokens:
            record.finish = Finish(reason)
            record.on_change(record)

    first.before_token, first.pace.choice = end, min
    sent = await first.stream(path, body)
    if reason == "abort":
        response = await second.post(path, body, sent[-1].id)
        assert response.status_code == 409 and "had been aborted" in error_of(response, path)
    else:
        before = sent[: [each.id for each in sent].index(sent[-1].id) + 1]
        assert len(before) < len(sent)
        whole = before[:1] + await second.stream(path, body, before[0].id)
        joined = before + await second.stream(path, body, sent[-1].id)
        assert without_cached(total(path, joined)) == without_cached(total(path, whole))


async def test_an_abort_by_rid_reaches_a_replay_that_its_first_run_does_not_block(routers):
    router, (path, body) = routers[0], CASES["samples"]
    last = (await router.stream(path, body))[-2].id
    router.before_token = router.service.fleet.close
    assert "aborted before it had caught up" in error_of(await router.post(path, body, last), path)
    for first, again in zip(router.submissions[:3], router.submissions[3:], strict=True):
        assert again.id != first.id and {first.id, "mine"} <= set(again.aliases)


async def test_a_resumed_response_is_stored_as_its_client_saw_it(routers):
    (first, second), (path, body) = routers, CASES["responses"]
    whole = await first.stream(path, body)
    for router in second, first:
        response = (await router.stream(path, body, whole[5].id))[-1].data["response"]
        assert (await router.http.get(f"{path}/{whole[0].data['response']['id']}")).json() == response


@pytest.mark.parametrize(("case", "resumed"), [("chat", True), ("messages", True), ("responses", False)])
async def test_the_clients_decoders_pass_over_heartbeats(routers, monkeypatch, case, resumed):
    monkeypatch.setattr(stream, "_REPLAY_HEARTBEAT_SECONDS" if resumed else "_HEARTBEAT_SECONDS", 0)
    router, (path, body) = routers[0], CASES[case]
    content = (await router.post(path, body, (await router.stream(path, body))[5].id if resumed else None)).content
    assert content.startswith(COMMENT * 3) if resumed else b"\n\n" + COMMENT * 3 in content
    for package in openai, anthropic:
        decoded = package._streaming.SSEDecoder().iter_bytes(iter([content]))
        found = [(each.id, each.data if each.data == "[DONE]" else json.loads(each.data)) for each in decoded]
        assert found == sent_in(content)


async def test_ids_can_be_left_out(model):
    content = (await Router(model, 1, disable_event_ids=True).post(*CASES["chat"])).text
    assert all(frame.startswith("data: ") and "\n" not in frame for frame in content.split("\n\n")[:-1])


async def test_any_text_is_an_id_or_is_refused(routers):
    ids, rng, parsed = [each.id for each in await routers[0].stream(*CASES["groups"])], random.Random(0), 0
    for _ in range(tries := 5000):
        text = rng.choice(ids)
        for _ in range(rng.randint(1, 4)):
            at, piece = rng.randrange(len(text) + 1), rng.choice([*"0f.-_=+ \n\0é٣", "", chr(rng.randrange(0x110000))])
            text = text[:at] + piece * rng.choice([1, 1, 1, 9, 5000]) + text[at + rng.choice([0, 1, 1, 7]) :]
        try:
            assert EventId.parse(text).line == f"id: {text}\n".encode()
            parsed += 1
        except RequestError as error:
            assert error.field == "Last-Event-ID"
    assert 0 < parsed < tries / 2


async def test_any_damage_to_an_id_is_refused(routers):
    router, (path, body), rng = routers[0], CASES["samples"], random.Random(0)
    last = (await router.stream(path, body))[4].id
    for at in range(len(last)):
        damaged = last[:at] + rng.choice(["", last[at] * 2, *set("0f.-_Z") - {last[at]}]) + last[at + 1 :]
        assert (await router.post(path, body, damaged)).status_code == 400, damaged


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_except("messages")
async def test_made_up_numbers_with_a_right_check_give_a_refusal_or_a_stream(routers, monkeypatch, case):
    monkeypatch.setattr(origin.Origin, "fingerprint", lambda *arguments: 0)
    router, (path, body), outcomes = routers[0], CASES[case], set()
    whole = await router.stream(path, body)
    for rng in rounds(60):
        data = bytearray(b64decode(rng.choice(whole).id[1:])[:-4] + bytes(rng.choice([0] * 9 + [8])))
        at = rng.choice([12, 21, 21, 22, 26, 30, 34, *range(42, len(data), 4)])  # where the numbers begin
        piece = rng.choice([b"\0", b"\1", b"\2", b"\x1f", b"\xfd", b"\xfe", b"\xff" * 4])
        data[at : at + len(piece)] = piece
        response = await router.post(path, body, "1" + b64encode(data + xxh32_digest(data)).decode())
        outcomes.add(response.status_code)
        assert response.status_code != 200 or response.content.endswith(b"\n\n") or not response.content
    assert {200, 400} <= outcomes <= {200, 400, 409} and not router.service.held_tokens
