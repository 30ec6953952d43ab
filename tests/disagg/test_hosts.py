"""A router, a prefill worker and a decode worker on three hosts, over a network that fails."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from engine.request import SamplingParams
from tests.checkpoints import tiny_model
from tests.deployment import KEYS
from tests.disagg.network import Network
from tests.engines import mixed_jobs, replies_of
from tests.fleet import LAUNCH_SECONDS, Command, Fleet
from tests.served import ALL_REMOTE, assert_all_pages_come_back, assert_same_bits, body, served

WORKERS = ("prefill", "decode")
TIMEOUT = 3
FLAGS = ("--cluster-key", KEYS["BATON_CLUSTER_KEY"], "--worker-timeout", TIMEOUT)
TRANSFERRED = "baton_kv_transfer_bytes_total"
PAGE_BYTES = 16 * 2 * 2 * 2 * 16 * 2


class Site:
    def __init__(self, model, network, cleanup):
        self.model, self.network, self._cleanup = model, network, cleanup
        self.workers = {}

    def start_router(self):
        flags = (*FLAGS, "--worker-endpoint", "tcp://0.0.0.0:30001", "--incremental-streaming-output")
        self.router = self._start("router", lambda: Fleet(self.model, *flags, command="router", cold=True))

    def start_worker(self, role, *more):
        flags = ("--router", "tcp://router:30001", "--disaggregation-mode", role, "--chunked-prefill-size", 64)
        flags = ("--model-path", self.model, *FLAGS, *ALL_REMOTE, *flags, *more)
        return self._start(role, lambda: Command("worker", *flags, cold=True))  # a fork would be on this host

    def ready(self):
        return {each["role"]: each["pid"] for each in self.router.workers() if each["state"] == "ready"}

    def assert_serves_exactly_through_prefill(self):
        pids = {role: worker.process.pid for role, worker in self.workers.items()}
        self.router.wait_until(lambda: self.ready() == pids, LAUNCH_SECONDS)
        before, jobs = self.router.metric(TRANSFERRED), mixed_jobs(count=6, new_tokens=8)
        expected = replies_of(self.model, jobs)

        def pages_travel():
            assert self.router.post("/flush_cache").is_success
            assert_same_bits(served(self.router, jobs), expected)
            return self.router.metric(TRANSFERRED) > before

        self.router.wait_until(pages_travel)
        assert_all_pages_come_back(self.router)

    def _start(self, host, launch):
        return self._cleanup.enter_context(self.network.start(host, launch))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The workers start first, before the router's name resolves."""
    with ExitStack() as cleanup:
        network = Network(("router", *WORKERS), tmp_path_factory.mktemp("etc"), cleanup)
        site = Site(tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096), network, cleanup)
        cleanup.enter_context(network.inside("router"))  # where the client is
        site.workers = {role: site.start_worker(role) for role in WORKERS}
        for worker in site.workers.values():
            worker.wait_until(lambda worker=worker: "cannot reach" in worker.log(), LAUNCH_SECONDS)
        network.publish_names()
        site.start_router()
        site.router.wait_until(lambda: len(site.ready()) == 2)
        yield site


def test_workers_wait_for_the_router_and_its_name_and_then_reply_exactly(site):
    site.assert_serves_exactly_through_prefill()
    assert site.network.connections("decode", "prefill")


@pytest.mark.slow
def test_a_partition_in_the_middle_of_a_transfer_loses_no_request_and_leaks_no_page(site):
    router, network = site.router, site.network
    jobs = [(random.Random(0).choices(range(256), k=4001), SamplingParams(max_new_tokens=20, seed=1))]
    expected, before = replies_of(site.model, jobs), router.metric(TRANSFERRED)
    with ThreadPoolExecutor(1) as client, network.throttled("prefill"):
        replies = client.submit(served, router, jobs)
        router.wait_until(lambda: router.metric(TRANSFERRED) > before)
        with network.partition(*WORKERS):
            assert all(each["pages_in_use"] for each in router.workers())
            assert_same_bits(replies.result(60), expected)
            shunned_until = time.monotonic() + TIMEOUT
            assert 0 < router.metric(TRANSFERRED) - before < 250 * PAGE_BYTES
            assert_all_pages_come_back(router)
            router.wait_until(lambda: not network.connections(*WORKERS) + network.connections(*reversed(WORKERS)))
            router.wait_until(
                lambda: f"cannot reach tcp://{network.address['prefill']}" in site.workers["decode"].log()
            )
            # Without a connection it asks no more, so no other request waits for a timeout.
            router.wait_until(lambda: time.monotonic() > shunned_until)
            timeouts, others = site.workers["decode"].log().count("it is silent"), mixed_jobs(count=3, seed=1)
            assert_same_bits(served(router, others), replies_of(site.model, others))
            assert site.workers["decode"].log().count("it is silent") == timeouts
    site.assert_serves_exactly_through_prefill()


@pytest.mark.slow
def test_a_decode_worker_cut_off_from_the_router_loses_no_stream(site):
    router, network, job = site.router, site.network, ([1, 2, 3], SamplingParams(max_new_tokens=3000, seed=2))
    (expected,) = replies_of(site.model, [job])
    with router.http.stream("POST", router.url + "/generate", json=body(*job) | {"stream": True}) as response:
        events = (json.loads(line[6:])["meta_info"] for line in response.iter_lines() if line.startswith("data: {"))
        with network.throttled("decode"):
            infos = [next(events)]
            with network.partition("router", "decode"):
                router.wait_until(lambda: "decode" not in site.ready() and not network.connections("decode", "router"))
        infos += events
    rows = [row[:2] for info in infos for row in info["output_token_logprobs"]]
    assert rows == [[each.logprob, each.id] for each in expected.tokens]
    assert infos[0]["num_failovers"] == 0 < infos[-1]["num_failovers"]
    site.assert_serves_exactly_through_prefill()


@pytest.mark.parametrize("moves", [False, True], ids=["at the same address", "at a new one"])
@pytest.mark.slow
def test_workers_find_a_router_that_vanished_and_came_back(site, moves):
    with site.network.partition("router", *WORKERS):  # so nobody hears its connections close
        site.router.process.kill()
        site.router.process.wait()
        if moves:
            site.network.renumber("router")
            site.network.publish_names()
    site.start_router()
    site.assert_serves_exactly_through_prefill()


@pytest.mark.slow
def test_workers_that_vanished_are_replaced_by_ones_at_new_addresses(site):
    with site.network.partition("router", *WORKERS):
        for role, worker in site.workers.items():
            worker.process.kill()
            worker.process.wait()
            site.network.renumber(role)
    site.workers = {role: site.start_worker(role) for role in WORKERS}
    site.assert_serves_exactly_through_prefill()
    assert len(site.router.workers()) == 2


@pytest.mark.slow
def test_the_ranks_of_a_prefill_worker_wait_for_the_name_for_longer_than_for_each_other(site):
    worker = site.start_worker("prefill", "--router", "tcp://later:30001", "--tp-size", 2, "--worker-timeout", 2)
    worker.wait_until(lambda: "cannot reach later" in worker.log(), LAUNCH_SECONDS)
    time.sleep(3)
    site.network.publish_names(later="router")
    worker.wait_until(lambda: [each["state"] for each in site.router.workers()] == ["ready"] * 4, LAUNCH_SECONDS)
    worker.stop()
    site.router.wait_until(lambda: len(site.router.workers()) == 2)


@pytest.mark.slow
def test_a_worker_with_the_wrong_key_is_refused_and_says_why(site):
    stranger = site.start_worker("decode", "--cluster-key", "not-the-key-of-this-cluster")
    assert stranger.process.wait(LAUNCH_SECONDS) == 1
    assert "the router at tcp://router:30001 refused this worker: their cluster keys differ" in stranger.log()
    assert "did not prove that it has the cluster key" in site.router.log()
    assert stranger.process.pid not in [each["pid"] for each in site.router.workers()]
