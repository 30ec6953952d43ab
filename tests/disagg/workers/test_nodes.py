"""One worker whose ranks are started apart: with --nnodes, or by torchrun. Each node has its own --weights-dir."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.checkpoints import tiny_model
from tests.disagg.planted import planted
from tests.engines import mixed_jobs, replies_of
from tests.fleet import Command, Fleet
from tests.served import assert_same_bits, served
from tests.server.streams import open_stream

JOBS = mixed_jobs(count=4, new_tokens=8)
KEY = {"BATON_CLUSTER_KEY": "a-key-for-this-test-alone"}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def fleet(tiny):
    endpoint = f"tcp://{free_address()}"
    with Fleet(tiny, "--worker-endpoint", endpoint, command="router", env=KEY) as router:
        router.worker_flags = ("worker", "--model-path", tiny, "--router", endpoint)
        yield router


def wait_for_one_worker(fleet, version="default"):
    def ranks():
        return sorted((each["rank"], each["state"], each["weight_version"]) for each in fleet.workers())

    fleet.wait_until(lambda: ranks() == [(0, "ready", version), (1, "ready", version)], 120)
    assert len({each["id"] for each in fleet.workers()}) == 1


def test_two_nodes_serve_take_an_update_and_meet_again_after_one_dies(fleet, tiny, tmp_path):
    group = ("--tp-size", 2, "--nnodes", 2, "--dist-init-addr", free_address(), "--worker-timeout", 2)
    new = tiny_model(tmp_path / "new", seed=3)
    with ExitStack() as stack:

        def node(rank):
            flags = (*fleet.worker_flags, *group, "--node-rank", rank, "--weights-dir", tmp_path / f"node{rank}")
            return stack.enter_context(Command(*flags, env=KEY))

        second = node(1)
        second.wait_until(lambda: "waiting for node 0" in second.log(), 120)
        first = node(0)
        wait_for_one_worker(fleet)
        assert_same_bits(served(fleet, JOBS), replies_of(tiny, JOBS))
        assert fleet.post("/update_weights_from_disk", {"model_path": str(new), "weight_version": "v1"}).is_success
        assert_same_bits(served(fleet, JOBS), replies_of(new, JOBS))

        second.process.kill()
        node(1)
        assert (first.process.wait(60), "another rank" in first.log()) == (1, True)
        fleet.wait_until(lambda: not fleet.workers())
        node(0)
        wait_for_one_worker(fleet, "v1")
        assert_same_bits(served(fleet, JOBS), replies_of(new, JOBS))


@pytest.mark.slow
def test_ranks_whose_devices_wait_for_ever_end_by_themselves(fleet):
    flags = (*fleet.worker_flags, "--tp-size", 2, "--worker-timeout", 1)
    with Command(*flags, env=KEY | planted("endless-collective")) as worker:
        wait_for_one_worker(fleet)
        with open_stream(fleet, "/generate", input_ids=[5]):
            assert (worker.process.wait(60), "no rank's device has advanced" in worker.log()) == (1, True)


@pytest.mark.parametrize(
    ("change", "reason"), [({}, "differ in their checkpoint"), ({"num_key_value_heads": 3}, "rank 1 could not start")]
)
def test_nodes_that_differ_say_so(fleet, tmp_path, change, reason):
    group = (*fleet.worker_flags, "--tp-size", 2, "--nnodes", 2, "--dist-init-addr", free_address())
    other = ("--node-rank", 1, "--model-path", tiny_model(tmp_path, seed=3, **change))
    with Command(*group, env=KEY) as first, Command(*group, *other, env=KEY) as second:
        assert (first.process.wait(120), second.process.wait(120)) == (1, 1)
        assert reason in first.log() + second.log()


@pytest.mark.slow
def test_nodes_whose_drafters_would_remember_differently_say_so(fleet):
    group = (*fleet.worker_flags, "--tp-size", 2, "--nnodes", 2, "--dist-init-addr", free_address())
    group += ("--speculative-algorithm", "NGRAM")
    other = ("--node-rank", 1, "--speculative-cache-megabytes", 1)
    with Command(*group, env=KEY) as first, Command(*group, *other, env=KEY) as second:
        assert (first.process.wait(120), second.process.wait(120)) == (1, 1)
        assert "differ in their --speculative-cache-megabytes: 1 and 64" in first.log() + second.log()


@pytest.mark.slow
def test_torchrun_starts_the_ranks_of_one_worker(fleet, tiny):
    host, port = free_address().split(":")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", host, "--master-port", port]
    worker = ["-m", "baton", *fleet.worker_flags, "--dp-size", 2, "--enable-dp-attention"]
    launcher = psutil.Popen(
        [sys.executable, *map(str, torchrun + worker)], env=os.environ | KEY, stdin=subprocess.DEVNULL
    )
    try:
        wait_for_one_worker(fleet)
        assert_same_bits(served(fleet, JOBS), replies_of(tiny, JOBS))
    finally:
        ranks = launcher.children()
        launcher.terminate()
        assert psutil.wait_procs([launcher, *ranks], 60)[1] == []
    assert "lost worker" not in fleet.log()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("worker", "--nnodes", 2, "--tp-size", 2), "--dist-init-addr HOST:PORT"),
        (("worker", "--nnodes", 2, "--dp-size", 2), "ranks that share one model"),
        (("worker", "--nnodes", 2, "--tp-size", 3), "cannot be divided among 2 nodes"),
        (("worker", "--node-rank", 1), "--node-rank must be less than --nnodes"),
        (("serve", "--nnodes", 2, "--tp-size", 2), "is for `baton worker`"),
    ],
)
def test_nodes_that_cannot_work_stop_the_launch(tiny, flags, reason):
    with Command(*flags, "--model-path", tiny, "--router", f"tcp://{free_address()}", env=KEY) as command:
        assert (command.process.wait(60), reason in command.log()) == (1, True)
