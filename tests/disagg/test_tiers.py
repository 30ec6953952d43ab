"""Workers on different CPU tiers share a fleet, its pages and its streams."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import pytest

from engine.device.cpu.library import available_tiers
from tests.checkpoints import tiny_family
from tests.engines import mixed_jobs, replies_of
from tests.fleet import LAUNCH_SECONDS, Command, Fleet
from tests.served import ALL_REMOTE, assert_same_bits, served

FASTEST, *_, SLOWEST = available_tiers() * 2
JOBS = mixed_jobs(count=4, longest=150, new_tokens=1000)


@pytest.mark.skipif(FASTEST == SLOWEST, reason="this CPU has one tier")
@pytest.mark.parametrize("family", ["qwen3 next", "granite 4 h", "gpt-oss", "deepseek v3.2"])
@pytest.mark.slow_except("qwen3 next")
def test_pages_from_another_tier_and_a_failover_to_another_change_no_bit(family, tmp_path):
    model = tiny_family(tmp_path, family, max_position_embeddings=2048)
    with ExitStack() as stack:
        endpoint = f"ipc://{stack.enter_context(TemporaryDirectory())}/router"  # a socket's path must be short
        router = stack.enter_context(Fleet(model, "--worker-endpoint", endpoint, command="router"))

        def start(role, tier):
            flags = "--model-path", model, "--router", endpoint, "--disaggregation-mode", role, "--log-level", "debug"
            worker = stack.enter_context(Command("worker", *flags, *ALL_REMOTE, env={"BATON_CPU_TIER": tier}))
            worker.wait_until(lambda: state(worker).get("state") == "ready", LAUNCH_SECONDS)
            assert f"computing on cpu/{tier}\n" in worker.log()
            return worker

        def state(worker):
            return next((each for each in router.workers() if each["worker_pid"] == worker.process.pid), {})

        start("prefill", FASTEST)
        first = start("decode", SLOWEST)
        replies = stack.enter_context(ThreadPoolExecutor(1)).submit(served, router, JOBS)
        router.wait_until(lambda: router.metric("baton_generated_tokens_total") > 100)
        assert router.metric("baton_remote_prefill_tokens_total") > 0
        assert router.post("/pause_generation", {"mode": "in_place"}).is_success  # however slowly the next one starts
        start("decode", FASTEST)
        os.kill(state(first)["pid"], signal.SIGKILL)
        router.wait_until(lambda: router.metric("baton_failovers_total"))
        assert router.post("/continue_generation").is_success
        infos = replies.result(200)
    assert_same_bits(infos, replies_of(model, JOBS))
    assert any(info["num_failovers"] for info in infos)
