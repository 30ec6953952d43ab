from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.disagg.weights.support import assert_serves, ok, refused, sample

INIT = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2, "backend": "gloo"}
BUCKET = {"names": ["model.norm.weight"], "dtypes": ["bfloat16"], "shapes": [[48]]}


def open_requests(fleet):
    return fleet.get("/v1/loads").json()["loads"][0]["num_reqs"]


@pytest.mark.parametrize("body", [None, {}])
def test_calls_need_no_body_and_may_be_repeated(fleet, old, body):
    paths = ["pause_generation", "flush_cache", "begin_weight_update", "end_weight_update"]
    for path in [*paths, "destroy_weights_update_group", "continue_generation"]:
        assert [ok(fleet, f"/{path}", body)["weight_version"] for _ in range(2)] == ["0", "0"]
    assert_serves(fleet, old, "0")


def test_a_request_that_arrives_in_a_pause_waits_for_one_continue(fleet, old):
    ok(fleet, "/pause_generation")
    ok(fleet, "/pause_generation", {"mode": "retract"})
    assert [fleet.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sample, fleet)
        fleet.wait_until(lambda: open_requests(fleet))
        ok(fleet, "/update_weight_version", {"new_version": "renamed", "abort_all_requests": True})
        assert not waiting.done()
        ok(fleet, "/continue_generation")
        info = waiting.result()["meta_info"]
    assert (info["output_token_logprobs"], info["weight_version"]) == (old.rows, "renamed")


def test_an_abort_ends_only_the_request_that_it_names(fleet):
    with ThreadPoolExecutor() as pool:
        first, other = (pool.submit(sample, fleet, 30000, rid=rid) for rid in ("first", "other"))
        fleet.wait_until(lambda: open_requests(fleet) == 2)
        for _ in range(2):
            ok(fleet, "/abort_request", {"rid": "first"})
        assert first.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert open_requests(fleet) == 1
        ok(fleet, "/abort_request", {"abort_all": True})
        assert other.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_flush_forgets_cached_prefixes(fleet):
    sample(fleet)
    assert sample(fleet)["meta_info"]["cached_tokens"] == 32
    assert fleet.get("/flush_cache").status_code == 200
    assert sample(fleet)["meta_info"]["cached_tokens"] == 0


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/pause_generation", {"mode": "gently"}, "mode must be"),
        ("/abort_request", {}, "rid or abort_all is required"),
        ("/update_weight_version", {}, "new_version is required"),
        ("/update_weights_from_disk", {}, "model_path is required"),
        ("/update_weights_from_disk", {"model_path": "/a\0b"}, "does not exist"),
        ("/update_weights_from_disk", {"model_path": "/a", "load_format": "gguf"}, "load_format is not supported"),
        ("/init_weights_update_group", INIT | {"master_port": "http"}, "master_port must"),
        ("/init_weights_update_group", INIT | {"rank_offset": 2}, "rank_offset must be less"),
        ("/init_weights_update_group", INIT | {"backend": "mpi"}, "backend must be"),
        ("/update_weights_from_distributed", BUCKET, "there is no group weight_update_group"),
        ("/update_weights_from_distributed", BUCKET | {"dtypes": []}, "dtypes has 0 entries"),
        ("/begin_weight_update", {"selector": "neither"}, "selector"),
        ("/release_memory_occupation", {"tags": ["kv"]}, "tags must be among weights, kv_cache"),
        ("/resume_memory_occupation", {"tags": "weights"}, "tags must be"),
        ("/sleep?level=0", None, "level must be 1 or 2"),
        ("/update_weights_from_tensor", {}, "serialized_named_tensors is required"),
    ],
)
def test_a_bad_call_is_refused_by_name(fleet, old, path, body, reason):
    refused(fleet.post(path, body), reason, "0")
    assert_serves(fleet, old, "0")


def test_draining_an_unknown_worker_is_a_404(fleet):
    response = fleet.post("/drain_worker", {"id": "nobody"})
    assert (response.status_code, response.json()["error"]["param"]) == (404, "id")


def test_a_drained_worker_takes_no_request_until_it_is_undrained(fleet, old):
    decoder = {"id": next(each["id"] for each in fleet.workers() if each["role"] == "decode")}
    ok(fleet, "/drain_worker", decoder)
    try:
        assert fleet.post("/generate", {"input_ids": [1]}).status_code == 503
    finally:
        ok(fleet, "/undrain_worker", decoder)
    assert_serves(fleet, old, "0")
