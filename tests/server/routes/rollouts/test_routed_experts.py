"""`return_routed_experts` on real fleets, read as slime and miles read it."""

import os
import signal
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.checkpoints import tiny_family
from tests.fleet import Fleet
from tests.server.routes.rollouts.experts import FAMILY, LAYERS, LONG, TOP_K, alone, prompt_of
from tests.server.streams import all_events, open_stream

CHAT = "/v1/chat/completions"


@pytest.fixture
def model(mixture):
    return mixture


@pytest.fixture
def fleet(routing):
    return routing


def asking(prompt, start=0, **sampling):
    sampling = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 1} | sampling
    fields = {"return_routed_experts": True, "routed_experts_start_len": start}
    return {"input_ids": prompt, "sampling_params": sampling, **fields}


def decoded(fields):
    return np.frombuffer(b64decode(fields["routed_experts"]), "<i4").reshape(-1, LAYERS, TOP_K).tolist()


def test_a_turn_that_starts_late_has_its_prefix_from_a_prefill_worker_and_adds_up_with_the_last(fleet, model):
    assert fleet.get("/server_info").json()["enable_return_routed_experts"] is True
    first = fleet.generate(**asking(prompt := prompt_of(0)))
    tokens, moved = prompt + first["output_ids"], fleet.metric("baton_kv_transfer_bytes_total")
    assert fleet.post("/flush_cache").status_code == 200
    second = fleet.generate(**asking(tokens + [7] * 9, start=len(tokens) - 1))
    (rows,) = alone(model, tokens + [7] * 9 + second["output_ids"])
    assert decoded(first["meta_info"]) + decoded(second["meta_info"]) == rows
    assert second["meta_info"]["routed_experts_start_len"] == 55
    assert {tuple(row[0]) for row in rows} == {(0, 0, 0)}, "the first layer is dense"
    fleet.wait_until(lambda: fleet.metric("baton_kv_transfer_bytes_total") > moved)
    for cached in (0, 48):  # the flush took the prompt's rows, and its KV alone is no use
        again = fleet.generate(**asking(prompt))["meta_info"]
        assert (decoded(again), again["cached_tokens"]) == (rows[:55], cached)


def test_rows_end_with_the_reply_and_a_resumed_one_has_the_rest(fleet):
    digits = {"regex": "[0-9]{12}", "max_new_tokens": 12}
    whole = fleet.generate(**asking(prompt := prompt_of(1), **digits))
    rows = decoded(whole["meta_info"])
    stopped = fleet.generate(**asking(prompt, **digits, stop=whole["text"][2:4]))
    assert decoded(stopped["meta_info"]) == rows[: 49 + len(stopped["output_ids"])] != rows
    rest = fleet.generate(**asking(prompt, **digits), resume_ids=whole["output_ids"][:5])["meta_info"]
    assert (decoded(rest), rest["routed_experts_start_len"]) == (rows[54:], 54)
    assert decoded(fleet.generate(**asking(prompt, start=-1, **digits))["meta_info"]) == rows[49:]
    *earlier, last = (event["meta_info"] for event in all_events(fleet, "/generate", **asking(prompt, **digits)))
    assert decoded(last) == rows and not any("routed_experts" in each for each in earlier)


def test_openais_routes_have_them_where_sglang_puts_them(fleet):
    rows = decoded(fleet.generate(**asking(prompt := prompt_of(2), start=3))["meta_info"])
    body = {
        "max_tokens": 6,
        "ignore_eos": True,
        "seed": 1,
        "return_routed_experts": True,
        "routed_experts_start_len": 3,
    }
    for route, field in ((CHAT, "input_ids"), ("/v1/completions", "prompt")):
        assert decoded(fleet.post(route, body | {field: prompt}).json()["sglext"]) == rows
        assert decoded(all_events(fleet, route, **body | {field: prompt})[-1]["sglext"]) == rows
        assert "room for one choice" in fleet.post(route, body | {field: prompt, "n": 2}).text
    reply = fleet.post(CHAT, body | {"input_ids": prompt, "return_meta_info": True, "n": 2}).json()
    first, second = (decoded(choice["meta_info"]) for choice in reply["choices"])
    assert first == rows != second and first[:47] == second[:47] and "sglext" not in reply


def test_a_request_that_is_aborted_before_its_first_token_has_none(fleet):
    fleet.post("/pause_generation")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(fleet.generate, **asking([1, 2]))
        fleet.wait_until(lambda: fleet.get("/v1/loads").json()["loads"][0]["num_reqs"])
        fleet.post("/abort_request", {"abort_all": True}), fleet.post("/continue_generation")
        assert "routed_experts" not in call.result(120)["meta_info"]


@pytest.mark.parametrize("start", [-2, 51])
def test_a_start_outside_the_prompt_is_refused(fleet, start):
    response = fleet.post("/generate", asking(prompt_of(0), start))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "routed_experts_start_len")


def test_a_dense_model_refuses(disaggregated):
    assert disaggregated.get("/server_info").json()["enable_return_routed_experts"] is False
    for route, body in (("/generate", asking([1])), (CHAT, {"input_ids": [1], "return_routed_experts": True})):
        response = disaggregated.post(route, body)
        assert response.status_code == 400 and "is a dense model" in response.json()["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [("--tp-size", 2), ("--dp-size", 2, "--enable-dp-attention")], ids=str)
def test_ranks_give_the_rows_of_one(model, ranks):
    """Some do not ask, so that data-parallel ranks run different graphs in one step."""
    prompts = [prompt_of(seed, 9 + 13 * seed) for seed in range(5)]
    bodies = [asking(prompt, max_new_tokens=30) | {"return_routed_experts": len(prompt) != 22} for prompt in prompts]
    flags = ("--prefill-workers", 0, "--max-total-tokens", 1024, "--speculative-algorithm", "NGRAM")
    with Fleet(model, *flags, *ranks) as fleet, ThreadPoolExecutor(5) as pool:
        fleet.post("/pause_generation")
        calls = [pool.submit(fleet.generate, **body) for body in bodies]
        fleet.wait_until(lambda: fleet.get("/v1/loads").json()["loads"][0]["num_reqs"] == 5)
        fleet.post("/continue_generation")
        replies = [call.result(120) for call in calls]
        fleet.wait_until(lambda: all(each["pages_cached"] for each in fleet.workers()))
    expected = alone(model, *(prompt + reply["output_ids"] for prompt, reply in zip(prompts, replies, strict=True)))
    assert "routed_experts" not in replies.pop(1)["meta_info"]
    assert [decoded(reply["meta_info"]) for reply in replies] == expected[:1] + expected[2:]


@pytest.mark.slow
def test_each_row_is_of_the_weights_that_gave_the_next_token_across_a_retraction_an_update_and_a_kill(model, tmp_path):
    new, tokens = tiny_family(tmp_path, FAMILY, seed=1, **LONG), prompt_of(3)
    flags = ("--prefill-workers", 0, "--incremental-streaming-output", "--max-total-tokens", 66000)
    with (
        Fleet(model, *flags) as fleet,
        open_stream(fleet, "/generate", **asking(tokens, max_new_tokens=65000)) as events,
    ):

        def read_until(holds):
            for event in events:
                tokens.extend(event["output_ids"])
                if holds(event["meta_info"]):
                    return event["meta_info"]
            raise AssertionError("the reply ended too soon")

        read_until(lambda info: info["completion_tokens"])
        fleet.post("/pause_generation", {"mode": "retract"}), fleet.post("/continue_generation")
        count = read_until(lambda info: info["num_retractions"])["completion_tokens"]
        read_until(lambda info: info["completion_tokens"] > count)
        fleet.post("/update_weights_from_disk", {"model_path": str(new), "weight_version": "1"})
        read_until(lambda info: info["weight_version"] == "1")
        os.kill(fleet.workers()[0]["pid"], signal.SIGKILL)
        count = read_until(lambda info: info["num_failovers"])["completion_tokens"]
        read_until(lambda info: info["completion_tokens"] > count)
        fleet.post("/abort_request", {"abort_all": True})
        info = read_until(lambda info: info["finish_reason"])
    switch = 49 + info["weight_versions"][1]["start"]
    (old_rows,), (new_rows,) = alone(model, tokens[: switch + 1]), alone(new, tokens)
    assert decoded(info) == old_rows + new_rows[switch:] != new_rows
    assert (info["num_retractions"], info["num_failovers"]) == (2, 1)
