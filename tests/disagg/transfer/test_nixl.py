"""The real NIXL, between processes, on host memory."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import psutil
import pytest
import torch
from msgspec.structs import replace

from disagg.transfer.fabric import PoolPages, Unreadable
from disagg.transfer.nixl_fabric import NixlFabric, check_nixl
from engine.errors import LaunchError
from engine.execute import pool_memory
from engine.execute.pool_memory import PoolMemory, weighted_sums
from engine.request import SamplingParams
from tests.checkpoints import tiny_family
from tests.engines import generate, mixed_jobs, running
from tests.fleet import LAUNCH_SECONDS, REPLY_SECONDS, Fleet
from tests.served import ALL_REMOTE, assert_all_pages_come_back, assert_same_bits, served

NIXL = "--disaggregation-transfer-backend", "nixl"


def pools(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(6, 4096, generator=generator).bfloat16(), torch.randn(3, 1000, generator=generator)


def fabric_of(tensors):
    return closing(NixlFabric(PoolMemory(*tensors, settle=lambda: None), patience=30))


def test_a_read_takes_only_what_was_offered_and_listens_on_no_port():
    theirs, ours, ports = pools(0), pools(1), psutil.Process().net_connections()
    wanted, places = PoolPages([4, 1], [2]), PoolPages([0, 5], [1])
    with fabric_of(theirs) as sender, fabric_of(ours) as receiver:
        receiver.read("p", offer := sender.offer(wanted), places)
        expected = pools(1)
        expected[0][[0, 5]], expected[1][1] = theirs[0][[4, 1]], theirs[1][2]
        assert all(map(torch.equal, ours, expected))
        assert set(psutil.Process().net_connections()) <= set(ports)
        for wrong, why in (
            (replace(offer, addresses=[ours[0].data_ptr(), *offer.addresses[1:]]), "NOT_FOUND"),
            (replace(offer, page_bytes=(2, 4000)), "another size"),
            (replace(offer, agent=b"rubbish"), "metadata is damaged"),
            (replace(offer, agent=b"rubbish", agent_checksum=0), "NIXL_ERR"),
        ):
            with pytest.raises(Unreadable, match=why):
                receiver.read("p", wrong, places)
        offer = sender.offer(wanted)
        receiver.read("p", replace(offer, agent_checksum=0), places)  # as an earlier release sends it
        theirs[1][2, 999] += 1
        with pytest.raises(Unreadable, match="checksums differ"):
            receiver.read("p", offer, places)
        sender.revoke()
        assert sender.offer(wanted).agent != offer.agent
        receiver.read("p", sender.offer(wanted), places)
        assert torch.equal(ours[1][1], theirs[1][2])


def test_a_read_that_does_not_end_is_stopped_with_its_agent():
    class Stuck:
        def __init__(self, agent, status):
            self.agent, self.getXferStatus, self.postXferReq = agent, lambda request: status, lambda *_: status

        def __getattr__(self, name):
            return getattr(self.agent, name)

    pages = PoolPages([0], [])
    with fabric_of(pools(0)) as sender, fabric_of(pools(1)) as receiver:
        agent = receiver.offer(pages).agent
        receiver._agent, receiver._patience = Stuck(receiver._agent, receiver._nixl.NIXL_IN_PROG), 0.01
        with pytest.raises(Unreadable, match="did not end"):
            receiver.read("p", sender.offer(pages), pages)
        assert receiver.offer(pages).agent != agent
        receiver._patience = 30
        receiver.read("p", sender.offer(pages), pages)


@pytest.mark.parametrize("at_a_time", [64, 1 << 20])
def test_a_gpus_checksum_follows_every_bit_and_its_place(at_a_time, monkeypatch):
    pool = pools(0)[0][:, :64].contiguous()
    whole = weighted_sums(pool, range(6))
    monkeypatch.setattr(pool_memory, "_SUMMED_BYTES", at_a_time)
    assert weighted_sums(pool, [5, 0]) == [whole[5], whole[0]]
    changed = pool[:1].view(torch.uint8).repeat(1024 + 1, 1)
    for bit in range(1024):
        changed[bit, bit // 8] ^= 1 << bit % 8
    changed[-1] = changed[-1].roll(4)
    assert len({whole[0], *weighted_sums(changed, range(len(changed)))}) == 1 + len(changed)


@pytest.mark.parametrize(
    ("transports", "is_refused"),
    [("all", True), ("rc,tcp", True), ("^cuda_ipc", True), ("^ud,tcp", False), ("rc,sm,cuda_copy", False)],
)
def test_ucx_may_not_listen_on_tcp(transports, is_refused, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transports)
    if is_refused:
        with pytest.raises(LaunchError, match="would open this worker's memory to the network"):
            check_nixl()
    else:
        check_nixl()


def test_without_the_package_a_launch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(LaunchError, match=r"pip install 'baton-serve\[nixl\]'"):
        check_nixl()


def counter(fleet, name):
    return sum(worker["counters"].get(name, 0) for worker in fleet.workers())


def worker_of(fleet, role):
    return next(worker for worker in fleet.workers() if worker["role"] == role)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt-oss", "qwen3.5", "deepseek v3.2"])
def test_replies_are_one_engines_for_each_kind_of_cache(family, tmp_path):
    model, jobs = tiny_family(tmp_path, family), mixed_jobs(6)
    with running(model) as engine:
        expected = generate(engine, jobs)
    with Fleet(model, *ALL_REMOTE, *NIXL, "--page-size", 4) as fleet:
        assert_same_bits(served(fleet, jobs), expected)
        assert_all_pages_come_back(fleet)
        moved = fleet.wait_until(lambda: counter(fleet, "kv_transfer_bytes"))
        assert counter(fleet, "kv_direct_bytes") == moved


@pytest.mark.slow
@pytest.mark.parametrize("prefill_ranks", [2, 1])
def test_tensor_parallel_ranks_read_their_own_parts_from_a_worker_of_as_many(prefill_ranks, tmp_path):
    model, jobs = tiny_family(tmp_path, "gpt-oss"), mixed_jobs(6)
    with running(model) as engine:
        expected = generate(engine, jobs)
    with Fleet(
        model, *ALL_REMOTE, *NIXL, "--page-size", 4, "--tp-size", 2, "--prefill-tp-size", prefill_ranks
    ) as fleet:
        assert_same_bits(served(fleet, jobs), expected)
        assert_all_pages_come_back(fleet)
        moved = fleet.wait_until(lambda: counter(fleet, "kv_transfer_bytes"))
        assert counter(fleet, "kv_direct_bytes") == (moved if prefill_ranks == 2 else 0)
        assert not counter(fleet, "kv_failed_reads")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_kill_between_an_offer_and_its_read_costs_only_recomputing(victim, tiny):
    jobs = [([token] * 200, SamplingParams(4)) for token in (1, 2)]
    with running(tiny) as engine:
        expected = generate(engine, jobs)
    with Fleet(tiny, *ALL_REMOTE, *NIXL, "--worker-timeout", 5) as fleet, ThreadPoolExecutor(1) as client:
        tokens = count(3)

        def reads():
            """So each worker knows of the other, and their link is up."""
            before = counter(fleet, "kv_direct_bytes")
            served(fleet, [([next(tokens) % 256] * 40, SamplingParams(1))])
            assert_all_pages_come_back(fleet)
            return counter(fleet, "kv_direct_bytes") > before

        fleet.wait_until(reads)
        computed = worker_of(fleet, "prefill")["counters"]["prefill_tokens"]
        pids = {role: worker_of(fleet, role)["pid"] for role in ("prefill", "decode")}
        try:
            os.kill(pids["prefill"], signal.SIGSTOP)
            reply = client.submit(served, fleet, jobs[:1])
            fleet.wait_until(lambda: worker_of(fleet, "decode")["running"])
            os.kill(pids["decode"], signal.SIGSTOP)
            os.kill(pids["prefill"], signal.SIGCONT)
            fleet.wait_until(lambda: worker_of(fleet, "prefill")["counters"]["prefill_tokens"] == computed + 192)
            os.kill(pids.pop(victim), signal.SIGKILL)
        finally:
            for pid in pids.values():
                os.kill(pid, signal.SIGCONT)
        assert_same_bits(reply.result(REPLY_SECONDS), expected[:1])
        assert_all_pages_come_back(fleet)
        assert victim == "prefill" or counter(fleet, "kv_revocations") == 1
        fleet.wait_until(lambda: [each["state"] for each in fleet.workers()] == ["ready"] * 2, LAUNCH_SECONDS)
        fleet.wait_until(reads)
        assert_same_bits(served(fleet, jobs[1:]), expected[1:])
