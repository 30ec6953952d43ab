"""Streams outlive their workers, and a request that kills workers takes no neighbour with it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.checkpoints import tiny_model
from tests.disagg.planted import DOOMED, planted
from tests.engines import mixed_jobs, replies_of
from tests.fleet import Fleet
from tests.served import assert_all_pages_come_back, assert_same_bits, served

JOBS = [([1, *prompt], params) for prompt, params in mixed_jobs(count=2, new_tokens=7000)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def expected(model):
    return replies_of(model, JOBS, max_total_tokens=32768)


@pytest.mark.slow
def test_a_request_that_kills_its_workers_fails_alone(model, expected):
    with Fleet(model, "--prefill-workers", 0, env=planted("poison")) as fleet, ThreadPoolExecutor(1) as pool:
        neighbours = pool.submit(served, fleet, JOBS)
        fleet.wait_until(lambda: fleet.workers()[0]["running"] == 2)
        response = fleet.post("/generate", {"input_ids": [DOOMED, 1, 2]})
        assert (response.status_code, "workers in a row were lost" in response.text) == (503, True)
        infos = neighbours.result(120)
    assert_same_bits(infos, expected)
    assert all(info["num_failovers"] for info in infos)


@pytest.mark.slow
def test_a_drained_or_terminated_worker_hands_its_requests_over_and_is_not_taken_for_lost(model, expected):
    flags = ("--prefill-workers", 0, "--decode-workers", 2, "--dp-size", 2)
    with Fleet(model, *flags) as fleet, ThreadPoolExecutor(1) as pool:
        replies = pool.submit(served, fleet, JOBS)
        fleet.wait_until(lambda: sum(each["running"] for each in fleet.workers()) == 2)
        first = next(each for each in fleet.workers() if each["running"])
        second = next(each for each in fleet.workers() if each["id"] != first["id"])
        assert fleet.post("/drain_worker", {"id": first["id"]}).status_code == 200
        states = {(each["id"], each["state"]) for each in fleet.workers()}
        assert states == {(first["id"], "draining"), (second["id"], "ready")}
        moved = fleet.metric("baton_failovers_total")
        os.kill(second["worker_pid"], signal.SIGTERM)
        assert_same_bits(replies.result(200), expected)
        assert fleet.metric("baton_failovers_total") - 2 == moved > 0
        assert_all_pages_come_back(fleet)
        assert psutil.pid_exists(first["pid"]) and "lost worker" not in fleet.log()
