"""A fleet lends its memory to a trainer, and then goes on as if it had not."""

import os
import secrets
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.cli import main
from tests.checkpoints import tiny_model
from tests.disagg.weights.support import assert_serves, load, ok, refused, sample
from tests.engines import mixed_jobs, replies_of
from tests.etcd import EtcdCluster
from tests.fleet import LAUNCH_SECONDS, Fleet
from tests.mappings import packed_files
from tests.routers import Routers
from tests.served import ALL_REMOTE, assert_same_bits, served

RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"
JOBS = mixed_jobs(count=4, new_tokens=8)


def holds_weights(fleet):
    return {bool(packed_files(worker["pid"])) for worker in fleet.workers()}


def open_requests(fleet):
    return fleet.get("/v1/loads").json()["loads"][0]["num_reqs"]


def test_in_the_trainers_order_a_waiting_request_gets_the_new_weights(fleet, new):
    assert ok(fleet, RELEASE, {"tags": None})["released"] == ["kv_cache", "weights"]
    assert holds_weights(fleet) == {False} and fleet.get("/ready").status_code == 503
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(sample, fleet)
        fleet.wait_until(lambda: open_requests(fleet))
        ok(fleet, RESUME, {"tags": ["weights"]}), ok(fleet, "/flush_cache"), ok(fleet, "/pause_generation")
        load(fleet, new.folder, "1"), ok(fleet, "/continue_generation")
        assert fleet.get("/is_sleeping").json()["is_sleeping"] and not waiting.done()
        ok(fleet, RESUME, {"tags": ["kv_cache", "cuda_graph"]})
        assert waiting.result()["meta_info"]["output_token_logprobs"] == new.rows
    assert holds_weights(fleet) == {True}


def test_tags_count_in_the_query_and_in_the_body_and_the_status_shows_a_release(fleet, capsys):
    assert ok(fleet, f"{RELEASE}?tags=kv_cache")["released"] == ["kv_cache"]
    assert not main(["status", "--url", fleet.url]) and ", memory released" in capsys.readouterr().out
    assert ok(fleet, f"{RESUME}?tags=weights")["released"] == ["kv_cache"]
    assert ok(fleet, "/wake_up", {"tags": ["weights"]})["released"] == ["kv_cache"]
    assert ok(fleet, "/wake_up?tags=weights&tags=kv_cache")["released"] == []


@pytest.mark.slow_except("sleep")
@pytest.mark.parametrize(
    ("path", "body"), [("/sleep?level=2", None), (RELEASE, {"tags": ["weights"]}), (RELEASE, {"tags": ["kv_cache"]})]
)
def test_a_request_that_was_paused_in_place_goes_on_with_the_same_bits(fleet, path, body):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(sample, fleet, 30000, rid="long")
        fleet.wait_until(lambda: any(each["running"] and each["role"] == "decode" for each in fleet.workers()))
        ok(fleet, "/pause_generation", {"mode": "in_place"}), ok(fleet, path, body)
        keeps_pages = body == {"tags": ["weights"]}
        assert any(each["pages_in_use"] + each["pages_cached"] for each in fleet.workers()) == keeps_pages
        ok(fleet, "/wake_up")
        before = fleet.metric("baton_generated_tokens_total")
        ok(fleet, "/continue_generation")
        fleet.wait_until(lambda: fleet.metric("baton_generated_tokens_total") > before + 5)
        ok(fleet, "/abort_request", {"rid": "long"})
        rows = reply.result()["meta_info"]["output_token_logprobs"]
    assert rows == sample(fleet, len(rows))["meta_info"]["output_token_logprobs"]


@pytest.mark.slow
def test_a_silent_trainers_release_stays_and_new_requests_are_told(impatient, old):
    ok(impatient, RELEASE)
    impatient.wait_until(lambda: "refused until /resume_memory_occupation" in impatient.log())
    response = impatient.post("/generate", {"input_ids": [1]})
    assert response.status_code == 503 and RESUME in response.text and holds_weights(impatient) == {False}
    ok(impatient, RESUME)
    assert_serves(impatient, old, "0")


@pytest.mark.slow
def test_a_restarted_worker_releases_too_and_a_lost_checkpoint_loses_nothing(tmp_path):
    model = tiny_model(tmp_path / "model", seed=secrets.randbits(62))
    expected, weights = replies_of(model, JOBS), model / "model.safetensors"
    with Fleet(model, "--prefill-workers", 0, "--threads", 1) as fleet:
        ok(fleet, RELEASE)
        os.kill(victim := fleet.workers()[0]["pid"], signal.SIGKILL)
        fleet.wait_until(
            lambda: any(w["pid"] != victim and w["state"] == "ready" for w in fleet.workers()), LAUNCH_SECONDS
        )
        assert holds_weights(fleet) == {False}
        shutil.move(weights, tmp_path)
        refused(fleet.post(RESUME), "the memory stays released", "default")
        shutil.copy(tmp_path / weights.name, weights)
        ok(fleet, RESUME)
        weights.unlink()
        refused(fleet.post(RELEASE), "nothing more is released", "default")
        assert_same_bits(served(fleet, JOBS), expected)


@pytest.mark.slow
def test_groups_of_ranks_release_and_read_through_nixl_afterwards(tiny, tmp_path):
    pytest.importorskip("nixl")
    ranks = "--tp-size", 2, "--prefill-tp-size", 2, "--disaggregation-transfer-backend", "nixl", "--page-size", 4

    def direct_bytes():
        return sum(each["counters"].get("kv_direct_bytes", 0) for each in fleet.workers())

    with Fleet(tiny, *ALL_REMOTE, *ranks, "--threads", 1) as fleet:
        served(fleet, JOBS)
        for folder in (tiny, tiny_model(tmp_path, seed=3)):
            ok(fleet, RELEASE)
            assert holds_weights(fleet) == {False}
            before = direct_bytes()
            if folder != tiny:
                load(fleet, folder, "1")
            ok(fleet, RESUME)
            assert_same_bits(served(fleet, JOBS), replies_of(folder, JOBS))
            fleet.wait_until(lambda before=before: direct_bytes() > before)


@pytest.mark.slow
def test_a_release_holds_on_every_router(tiny):
    with EtcdCluster() as etcd, Routers(tiny, f"{etcd.url}?lease=5") as site:
        site.start_worker(), site.wait_for("ready")
        first, second = site.routers
        ok(first, RELEASE)
        assert second.get("/ready").status_code == 503 and holds_weights(second) == {False}
        ok(second, RESUME)
        assert_same_bits(served(first, JOBS), replies_of(tiny, JOBS))
