"""What vLLM's trainers call to generate. /generate is the reference."""

import math

import pytest

from tests.checkpoints import EOS
from tests.fleet import Fleet
from tests.server.streams import all_events

PATH, PROMPT = "/inference/v1/generate", [5, 6, 7]
SAMPLING = {"n": 2, "temperature": 0.8, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(tiny):
    with Fleet(tiny, "--prefill-workers", 0) as fleet:
        yield fleet


def body(**sampling):
    return {"token_ids": PROMPT, "sampling_params": SAMPLING | {"seed": 3, "max_tokens": 5, "logprobs": 0} | sampling}


def choices(fleet, request, path=PATH):
    response = fleet.post(path, request)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def native(fleet, fields=None, **sampling):
    sampling = SAMPLING | {"sampling_seed": 3, "max_new_tokens": 5} | sampling
    replies = fleet.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True, **fields or {})
    return [reply["meta_info"] for reply in replies]


def rows(entries):
    assert all(each["token"] == f"token_id:{each['token_id']}" for each in entries)
    return [[each["logprob"], each["token_id"], None] for each in entries]


def test_it_gives_the_bits_of_the_native_route(fleet):
    request = body(logprobs=2, output_kind=2, top_k=0, top_p=1.0, min_p=0.0) | {"features": None}
    for choice, info in zip(choices(fleet, request), native(fleet, {"top_logprobs_num": 2}), strict=True):
        content = choice["logprobs"]["content"]
        assert rows(content) == info["output_token_logprobs"]
        assert [rows(each["top_logprobs"]) for each in content] == info["output_top_logprobs"]
        assert choice["token_ids"] == [each["token_id"] for each in content]
        assert (choice["sampling_mask"], choice["finish_reason"]) == (None, "length")


@pytest.mark.parametrize("cut", [{"top_k": 4}, {"top_p": 0.3}, {"min_p": 0.5}], ids=str)
def test_a_truncated_sample_has_its_mask_and_logprobs_within_it(fleet, cut):
    infos = native(fleet, {"return_sampling_mask": True}, **cut)
    for choice, info in zip(choices(fleet, body(**cut)), infos, strict=True):
        assert choice["sampling_mask"] == info["output_token_sampling_mask"]
        assert [each["logprob"] for each in choice["logprobs"]["content"]] == info["output_token_sampling_logprobs"]
    for choice, info in zip(choices(fleet, body(**cut, return_sampling_mask=False)), infos, strict=True):
        assert (choice["sampling_mask"], rows(choice["logprobs"]["content"])) == (None, info["output_token_logprobs"])


def test_a_mask_and_its_alternatives_leave_out_what_a_grammar_forbids(fleet):
    request = body(n=1, top_k=50, logprobs=5, structured_outputs={"regex": "[abc]"})
    (choice,) = choices(fleet, request)
    letters = sorted(fleet.post("/tokenize", {"prompt": "abc"}).json()["tokens"])
    assert (choice["sampling_mask"], choice["token_ids"][1:], choice["finish_reason"]) == (
        [letters, [EOS]],
        [EOS],
        "stop",
    )
    top = choices(fleet, body(n=1, top_k=2, logprobs=5))[0]["logprobs"]["content"][0]["top_logprobs"]
    assert len(top) == 2 and sum(math.exp(each["logprob"]) for each in top) == pytest.approx(1)


def test_a_stream_adds_up_to_the_whole(fleet):
    parts = [part for event in all_events(fleet, PATH, **body(top_k=3)) for part in event["choices"]]
    for whole in choices(fleet, body(top_k=3)):
        own = [part for part in parts if part["index"] == whole["index"]]
        assert [mask for part in own for mask in part["sampling_mask"]] == whole["sampling_mask"]
        assert [row for part in own for row in part["logprobs"]["content"]] == whole["logprobs"]["content"]
        assert own[-1]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("fields", "status", "blamed"),
    [
        ({"token_ids": []}, 400, "token_ids"),
        ({"token_ids": [10**6]}, 400, "token_ids"),
        ({"features": {"mm_hashes": {"image": ["a"]}}}, 400, "features"),
        ({"model": "another"}, 404, "model"),
        (body(logprobs=-1), 400, "sampling_params.logprobs"),
        (body(max_tokens=-1), 400, "max_tokens"),
        (body(bad_words=["a"]), 400, "sampling_params.bad_words"),
    ],
)
def test_a_refusal_names_the_field(fleet, fields, status, blamed):
    response = fleet.post(PATH, body() | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (status, blamed)


def test_openais_routes_can_name_tokens_by_their_ids(fleet):
    fields = {"max_tokens": 3, "ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (text,) = choices(fleet, fields | {"prompt": PROMPT, "logprobs": 1, "echo": True}, "/v1/completions")
    labels, tops = text["logprobs"]["tokens"], text["logprobs"]["top_logprobs"]
    assert labels == [f"token_id:{id}" for id in PROMPT + text["token_ids"]]
    assert all(label in top for label, top in zip(labels[1:], tops[1:], strict=True))
    messages = [{"role": "user", "content": "Hi"}]
    (chat,) = choices(fleet, fields | {"messages": messages, "logprobs": True}, "/v1/chat/completions")
    assert [row["token"] for row in chat["logprobs"]["content"]] == [f"token_id:{id}" for id in chat["token_ids"]]


def test_trl_is_offered_adapters_only_on_request(fleet):
    assert fleet.get("/server_info?config_format=json").json()["vllm_config"]["lora_config"] is None
