"""What SGLang's clients, and miles among them, expect where OpenAI's and vLLM's expect something else."""

from base64 import b64decode

import numpy as np
import pytest

from tests.fleet import SMALL_MODEL
from tests.server.dialects import tool
from tests.server.mocked import mocked_fleet
from tests.server.streams import all_events

CHAT = "/v1/chat/completions"
PROMPT = list(range(256))  # every token that is not special


def rows_of(fleet, route, **sampling):
    """The logprobs of eight greedy tokens."""
    sampling |= {"temperature": 0, "ignore_eos": True}
    if route == "/generate":
        reply = fleet.generate(input_ids=PROMPT, return_logprob=True, sampling_params=sampling | {"max_new_tokens": 8})
        return [row[0] for row in reply["meta_info"]["output_token_logprobs"]]
    prompt = {"input_ids": PROMPT, "logprobs": True} if route == CHAT else {"prompt": PROMPT, "logprobs": 0}
    rows = fleet.post(route, prompt | sampling | {"max_tokens": 8}).json()["choices"][0]["logprobs"]
    return [row["logprob"] for row in rows["content"]] if route == CHAT else rows["token_logprobs"]


def test_the_repetition_penalty_counts_the_prompt_except_on_generate(disaggregated, drafting):
    plain, native = (rows_of(disaggregated, "/generate", repetition_penalty=penalty) for penalty in (1, 1.5))
    assert native[0] == plain[0] and native[1] != plain[1]
    counted = rows_of(disaggregated, "/generate", repetition_penalty=1.5, repetition_counts_prompt=True)
    assert counted[0] != plain[0]
    assert rows_of(drafting, "/generate", repetition_penalty=1.5) == native
    for route in (CHAT, "/v1/completions"):
        assert rows_of(drafting, route, repetition_penalty=1.5) == counted
        assert rows_of(drafting, route, repetition_penalty=1.5, repetition_counts_prompt=False) == native


@pytest.mark.parametrize("model", ["default", SMALL_MODEL])
@pytest.mark.slow_except("default")
def test_a_turn_of_a_miles_session(fleet, model):
    """Its session server sends the prompt as ids, and fails a reply whose content is null."""
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call], "refusal": None, "audio": None}
    result = {"role": "tool", "content": "", "tool_call_id": "1"}
    chat = {"model": model, "messages": [{"role": "user", "content": "Hi"}, calling, result], "tools": [tool("f")]}
    tokenized = fleet.post("/tokenize", chat)
    assert tokenized.status_code == 200, tokenized.text
    body = chat | {"input_ids": tokenized.json()["tokens"], "logprobs": True, "return_meta_info": True}
    body |= {"no_stop_trim": False, "temperature": 0, "top_k": -1, "max_tokens": 60}
    body |= {"tool_choice": {"type": "function", "function": {"name": "f"}}}
    (choice,) = fleet.post(CHAT, body).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", "")
    assert len(choice["meta_info"]["output_token_logprobs"]) == choice["meta_info"]["completion_tokens"]
    assert {event["choices"][0]["delta"]["content"] for event in all_events(fleet, CHAT, **body)} == {""}


def test_miles_finds_one_rank_at_the_address_that_it_dialed(tiny):
    with mocked_fleet(tiny, "--tp-size", 2, "--dp-size", 2) as (router, _):
        info = router.http.get(f"{router.url}/get_server_info", headers={"Host": "localhost:8123"}).json()
        own = router.get("/server_info").json()
    expected = {"host": "localhost", "port": 8123, "node_rank": 0, "base_gpu_id": 0, "enable_memory_saver": False}
    expected |= dict.fromkeys(("nnodes", "gpu_id_step", "tp_size", "dp_size", "pp_size", "ep_size"), 1)
    assert {name: info[name] for name in expected} == expected
    assert (own["host"], own["tp_size"], own["dp_size"]) == ("127.0.0.1", 2, 2)


def test_slime_finds_the_top_logprobs_packed(disaggregated):
    sampling = {"max_new_tokens": 7, "ignore_eos": True}
    reply = disaggregated.generate(input_ids=[1, 2], sampling_params=sampling, return_logprob=True, top_logprobs_num=5)
    info = reply["meta_info"]
    ids = np.frombuffer(b64decode(info["output_topk_token_ids"]), "<i4").reshape(7, 5)
    logprobs = np.frombuffer(b64decode(info["output_topk_log_probs"]), "<f4").reshape(7, 5)
    assert np.stack([logprobs, ids], -1).tolist() == [[each[:2] for each in row] for row in info["output_top_logprobs"]]
    assert info["output_topk_shape"] == [7, 5]


@pytest.mark.parametrize(
    "fields", [{"input_ids": None, "text": "a"}, {"logprob_start_len": 0}, {"return_text_in_logprobs": True}]
)
def test_a_request_that_slime_would_not_send_pays_for_no_packing(disaggregated, fields):
    body = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}, "return_logprob": True, "top_logprobs_num": 5}
    info = disaggregated.generate(**body | fields)["meta_info"]
    assert info["output_top_logprobs"] and "output_topk_shape" not in info


def test_slime_and_miles_find_the_fleet_as_its_own_routers_only_engine(disaggregated):
    registered = disaggregated.post("/workers", {"url": disaggregated.url, "worker_type": "regular"})
    assert registered.status_code == 200, registered.text
    assert [each["url"] for each in disaggregated.get("/workers").json()["workers"]] == [disaggregated.url]
    other = disaggregated.post("/workers", {"url": f"{disaggregated.url}/other", "worker_type": "regular"})
    assert other.status_code == 400 and "no other engine" in other.json()["message"]
