"""Last-Event-ID, between real routers that share nothing, each with a worker that speculates."""

import asyncio
import os
import runpy
import signal
import subprocess
import sys

import aiohttp
import pytest

from tests.checkpoints import tiny_model
from tests.fleet import REPLY_SECONDS, Fleet
from tests.server.mocked import mocked_fleet
from tests.server.routes.cuts import Sent, sent_in, total
from tests.test_examples import EXAMPLES

pytestmark = pytest.mark.slow

FLAGS = ("--prefill-workers", 0, "--threads", 1, "--speculative-algorithm", "NGRAM", "--incremental-streaming-output")
ASK = [{"role": "user", "content": "abcabcabcabcabc"}]
EURO = {"logit_bias": {str(byte): 6 for byte in "€".encode()}}  # so that characters are cut, and drafts accepted
CHAT = {"messages": ASK, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
LONG = CHAT | {"n": 16, "max_tokens": 400, "ignore_eos": True, "top_logprobs": 32, "seed": 1}  # more than sockets hold
CASES = {
    "samples": ("/v1/chat/completions", CHAT | EURO | {"n": 3, "max_tokens": 12, "stop": "€€€"}),
    "grammar": ("/v1/chat/completions", CHAT | {"regex": "(abc){4}[€é]{3}", "presence_penalty": 0.5}),
    "echo": ("/v1/completions", EURO | {"prompt": ["abab", "cd"], "echo": True, "logprobs": 1, "max_tokens": 10}),
    "native": (
        "/generate",
        {"text": ["abab", "cd"], "return_logprob": True, "sampling_params": EURO | {"n": 9, "max_new_tokens": 2}},
    ),
    "responses": ("/v1/responses", EURO | {"input": ASK, "max_output_tokens": 16}),
    "messages": ("/v1/messages", EURO | {"messages": ASK, "max_tokens": 16}),
}


@pytest.fixture(scope="module")
def second(tiny):
    with Fleet(tiny, *FLAGS) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def first(tiny):
    with Fleet(tiny, *FLAGS) as fleet:
        yield fleet


def post(fleet, path, body, last=None):
    headers = {"Last-Event-ID": last} if last else {}
    return fleet.http.post(fleet.url + path, json=body | {"stream": True}, headers=headers)


@pytest.mark.parametrize("case", CASES)
def test_a_stream_goes_on_at_another_router_after_each_of_its_events(first, second, case):
    path, body = CASES[case]
    body, before = body | {"cache_salt": case}, second.metric("baton_resumed_streams_total")
    for fleet in first, second:  # or a stream that is cut before its first token would count its cache hits anew
        fleet.post(path, body).raise_for_status()
    whole = sent_in(post(first, path, body).content)
    for cut in range(1, len(whole) + 1):
        rest = sent_in(post(second, path, body, whole[cut - 1].id).raise_for_status().content)
        assert total(path, whole[:cut] + rest) == total(path, whole)
    assert second.metric("baton_resumed_streams_total") - before == len(whole) > 3
    assert case != "grammar" or first.metric("baton_rank_spec_accepted_tokens_total")


def test_a_running_request_does_not_keep_its_own_repeat_out(first):
    path, body = "/v1/chat/completions", CHAT | {"rid": "mine", "n": 2, "max_tokens": 400, "ignore_eos": True}
    with first.http.stream("POST", first.url + path, json=body | {"stream": True}) as response:
        last = next(lines := response.iter_lines()).removeprefix("id: ")
        assert sent_in(post(first, path, body, last).raise_for_status().content)[-2].data["choices"][0]["finish_reason"]
        assert "data: [DONE]" in lines


def test_other_weights_are_refused_and_the_first_ones_taken_again(first, tiny, tmp_path):
    path, body = CASES["messages"]
    whole = sent_in(post(first, path, body).content)
    for folder, status in (tiny_model(tmp_path, seed=1), 409), (tiny, 200):
        first.post("/update_weights_from_disk", {"model_path": str(folder)}).raise_for_status()
        assert (response := post(first, path, body, whole[2].id)).status_code == status
    assert total(path, whole[:3] + sent_in(response.content))[1:-2] == total(path, whole)[1:-2]


def test_the_example_client_outlives_a_killed_router(tiny, second):
    events, path = runpy.run_path(str(EXAMPLES / "reconnect.py"))["events"], "/v1/chat/completions"
    before, seen = second.metric("baton_resumed_streams_total"), []

    async def read(doomed):
        async with aiohttp.ClientSession() as session, asyncio.timeout(REPLY_SECONDS):
            async for event in events(session, [doomed.url, second.url], path, LONG):
                seen.append(Sent("", event))
                if len(seen) == 2 * LONG["n"]:
                    os.killpg(doomed.process.pid, signal.SIGKILL)

    with Fleet(tiny, *FLAGS) as doomed:
        asyncio.run(read(doomed))
        command = [sys.executable, EXAMPLES / "reconnect.py", f"{doomed.url},{second.url}/", "Hi"]
        assert subprocess.check_output(command, timeout=REPLY_SECONDS).endswith(b"\n")
    ids, choices, _ = total(path, [*seen, Sent("", "[DONE]")])
    assert len(ids) == 1 and choices == total(path, sent_in(post(second, path, LONG).content))[1]
    assert second.metric("baton_resumed_streams_total") == before + 1


@pytest.mark.parametrize(("arguments", "words"), [([], "URL[,URL...]"), (["no-scheme"], "no-scheme")])
def test_the_example_client_does_not_wait_for_a_wrong_command_line(arguments, words):
    command = [sys.executable, EXAMPLES / "reconnect.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)  # half of its patience
    assert result.returncode == 1 and words in result.stderr.splitlines()[-1]


def test_the_example_client_refuses_a_stream_without_ids(tiny):
    with mocked_fleet(tiny, "--disable-event-ids") as (fleet, _):
        command = [sys.executable, EXAMPLES / "reconnect.py", fleet.url]
        result = subprocess.run(command, capture_output=True, text=True, timeout=REPLY_SECONDS)
    assert not result.stdout and "sends no event ids" in result.stderr.splitlines()[-1]


def test_groups_whose_choices_wait_for_room_on_the_worker_go_on_after_a_cut(tiny):
    """A group is wider than the worker's batch, so its first choices end before its last one begins."""
    path, sampling = "/generate", [{"max_new_tokens": 1 + at % 5, "sampling_seed": at} for at in range(40)]
    body = {"text": ["ab"] * len(sampling), "sampling_params": sampling}
    with Fleet(tiny, *FLAGS, "--max-running-requests", 2) as fleet:
        expected = {(at, *reply["output_ids"]) for at, reply in enumerate(fleet.generate(**body))}
        whole = sent_in(post(fleet, path, body).content)
        for cut in 1, len(whole) // 2, len(whole) - 1:
            choices = total(path, whole[:cut] + sent_in(post(fleet, path, body, whole[cut - 1].id).content))
            assert {(key[0], *choice["output_ids"]) for key, choice in choices.items()} == expected
