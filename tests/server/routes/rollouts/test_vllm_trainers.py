"""The calls that prime-rl and SkyRL make of an external vLLM, with their fields and in their order."""

import re
from base64 import b64decode
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.checkpoints import EOS, tiny_family
from tests.server.routes.rollouts.experts import FAMILY, LONG, alone, prompt_of
from tests.server.streams import open_stream

PATH = "/inference/v1/generate"
PRIME = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "max_tokens": 5, "return_token_ids": True}
PRIME |= {"stop_token_ids": [EOS], "logprobs": 1, "skip_special_tokens": False, "return_routed_experts": True}
SKYRL = {"min_tokens": 1, "skip_special_tokens": True, "include_stop_str_in_output": True, "max_tokens": 5}
SKYRL |= {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 1, "stop": None}


def ok(fleet, path, body=None):
    response = fleet.post(path, body)
    assert response.status_code == 200, response.text
    return response


def rows_of(choice):
    array = choice["routed_experts"]
    return np.frombuffer(b64decode(array["data"]), array["dtype"]).reshape(array["shape"]).tolist()


@contextmanager
def outlived(fleet):
    """A rollout is open around the block. Gives its `meta_info`, which is filled in once it has gone on afterwards."""
    sampling, info = {"max_new_tokens": 65000, "ignore_eos": True}, {}
    with open_stream(fleet, "/generate", input_ids=[1], sampling_params=sampling) as events:
        next(each for each in events if each["output_ids"])
        yield info
        made = fleet.metric("baton_generated_tokens_total")
        fleet.wait_until(lambda: fleet.metric("baton_generated_tokens_total") > made + 8)
        ok(fleet, "/abort_request", {"abort_all": True})
        info |= list(events)[-1]["meta_info"]


def test_prime_rl(routing, mixture, tmp_path):
    (card,) = routing.get("/v1/models").json()["data"]
    body = {"model": card["id"], "token_ids": (prompt := prompt_of(5)), "sampling_params": PRIME, "cache_salt": "0"}
    response = ok(routing, PATH, body)
    (first,) = response.json()["choices"]
    assert re.search(rb'"routed_experts":\{"data":"', response.content), "its client cuts the data out unparsed"
    assert [each["token"] for each in first["logprobs"]["content"]] == [f"token_id:{id}" for id in first["token_ids"]]
    tokens = prompt + first["token_ids"]
    assert [rows_of(first)] == alone(mixture, tokens)

    # Its trainer writes shards and an index, with no config.
    new = tiny_family(tmp_path / "whole", FAMILY, seed=1, shard_size="100KB", **LONG)
    (step := tmp_path / "step_1").mkdir()
    for path in new.glob("model*"):
        (step / path.name).hardlink_to(path)
    (step / "STABLE").touch(), (step / "NCCL_READY").touch()
    try:
        with outlived(routing) as info:
            ok(routing, "/pause?mode=keep&clear_cache=false")
            ok(routing, "/update_weights", {"weight_dir": str(step)})
            ok(routing, "/resume")
        assert info["num_retractions"] == 0
        sampling = PRIME | {"routed_experts_prompt_start": (start := len(tokens) - 1)}
        (second,) = ok(routing, PATH, body | {"token_ids": [*tokens, 7], "sampling_params": sampling}).json()["choices"]
    finally:
        ok(routing, "/update_weights_from_disk", {"model_path": str(mixture)})
    assert rows_of(second) == alone(new, [*tokens, 7, *second["token_ids"]])[0][start:]
    assert second["routed_experts"]["start"] == start


def test_a_folder_that_is_still_being_written_is_refused(routing, mixture, tmp_path):
    name = "model.norm.weight"
    save_file({name: load_file(mixture / "model.safetensors")[name]}, tmp_path / "model-00001-of-00002.safetensors")
    response = routing.post("/update_weights", {"weight_dir": str(tmp_path)})
    assert (response.status_code, "only 1 of its 2 shards" in response.text) == (400, True), response.text


def test_a_teacher_scores_a_prompt_for_prime_rl(routing):
    sampling = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    reply = ok(routing, PATH, {"token_ids": (prompt := prompt_of(6, 9)), "sampling_params": sampling}).json()
    info = routing.generate(input_ids=prompt, return_logprob=True, logprob_start_len=0, top_logprobs_num=1)["meta_info"]
    pairs = zip(info["input_token_logprobs"][1:], info["input_top_logprobs"][1:], strict=True)
    expected = [{str(id): {"logprob": logprob} for logprob, id, _ in (own, *top)} for own, top in pairs]
    assert reply["prompt_logprobs"] == [None, *expected] and reply["choices"][0]["logprobs"] is None
    assert [int(next(iter(each))) for each in reply["prompt_logprobs"][1:]] == prompt[1:]


@pytest.mark.slow
def test_skyrl(routing, mixture):
    body = {"model": str(mixture), "token_ids": (prompt := prompt_of(7)), "sampling_params": SKYRL | {"seed": 1}}
    (plain,), (routed,) = (ok(routing, path, body).json()["choices"] for path in (PATH, "/skyrl/v1/generate"))
    assert [rows_of(routed)] == alone(mixture, prompt + plain["token_ids"])
    assert routed.pop("routed_experts")["dtype"] == "uint8" and routed == plain
    with outlived(routing) as info:
        ok(routing, "/pause?mode=keep&clear_cache=false")
        ok(routing, "/reset_prefix_cache", {"reset_running_requests": True})
        routing.wait_until(lambda: not any(each["pages_in_use"] + each["pages_cached"] for each in routing.workers()))
        ok(routing, "/resume")
    assert info["num_retractions"] == 1


def test_a_pause_aborts_by_default_and_retracts_what_it_keeps(routing):
    with outlived(routing) as info:
        ok(routing, "/pause?mode=keep"), ok(routing, "/resume")
    assert info["num_retractions"] == 1
    sampling = {"max_new_tokens": 65000, "ignore_eos": True}
    with open_stream(routing, "/generate", input_ids=[1], sampling_params=sampling) as events:
        ok(routing, "/pause"), ok(routing, "/resume")
        assert list(events)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/pause?mode=wait", None, "must be abort or keep"),
        ("/pause?wait_for_inflight_requests=true", None, "use mode=keep"),
        ("/pause?clear_cache=maybe", None, "must be true or false"),
        ("/update_weights", {"weight_dir": "/nowhere"}, "has no .safetensors weights"),
        ("/update_weights", {"update_info": {"names": ["a"]}}, "weight_dir is required"),
        ("/init_broadcaster", {}, "send weights through a folder"),
    ],
)
def test_what_cannot_be_done_is_refused_and_changes_nothing(routing, path, body, reason):
    response = routing.post(path, body)
    assert (response.status_code, reason in response.json()["message"]) == (400, True), response.text
    assert routing.get("/ready").status_code == 200
