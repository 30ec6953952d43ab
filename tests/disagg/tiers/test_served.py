"""Fleets of real processes over a folder and over Valkey."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from engine.request import SamplingParams
from tests.checkpoints import tiny_family
from tests.disagg.tiers.support import PATIENT, page_files
from tests.disagg.tiers.valkey import PASSWORD
from tests.engines import mixed_jobs, replies_of
from tests.fleet import Command, Fleet
from tests.served import ALL_REMOTE, assert_all_pages_come_back, assert_same_bits, body, served

POOL, CONVERSATIONS, MESSAGE, REPLY = 640, 20, 125, 8
PATIENTLY = "--threads", 1, "--worker-timeout", PATIENT


def take_turn(fleet, histories, rng):
    """Tokens that could have been reused and that were, and the requests with their replies."""
    jobs = [(history + rng.choices(range(256), k=MESSAGE), SamplingParams(REPLY)) for history in histories]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda job: fleet.generate(**body(*job)), jobs))
    reusable, infos = sum(map(len, histories)), [reply["meta_info"] for reply in replies]
    histories[:] = [prompt + reply["output_ids"] for (prompt, _), reply in zip(jobs, replies, strict=True)]
    return reusable, sum(info["cached_tokens"] for info in infos), jobs, infos


@pytest.mark.slow
@pytest.mark.parametrize(("name", "store"), [("llama", "valkey"), ("qwen3.5", "folder")])
def test_conversations_of_ten_pools_are_reused_also_after_a_restart(name, store, tmp_path, request):
    model, rng = tiny_family(tmp_path / "model", name, max_position_embeddings=2048), random.Random(0)
    url = tmp_path.as_uri() if store == "folder" else request.getfixturevalue("valkey").url
    flags = "--kv-store", url, "--max-total-tokens", POOL, *PATIENTLY
    histories = [rng.choices(range(256), k=200) for _ in range(CONVERSATIONS)]
    with Fleet(model, *flags) as fleet:
        take_turn(fleet, histories, rng)
        assert sum(map(len, histories)) >= 10 * POOL
        before = take_turn(fleet, histories, rng)
        assert_all_pages_come_back(fleet)
    with Fleet(model, *flags) as fleet:
        after = take_turn(fleet, histories, rng)
        fleet.wait_until(lambda: fleet.metric("baton_kv_store_restored_tokens_total") >= after[1])
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0
    for reusable, reused, jobs, infos in (before, after):
        print(f"{reused} of {reusable} tokens reused")
        assert reused >= 0.9 * reusable
        assert_same_bits(infos, replies_of(model, jobs, disable_radix_cache=True))


@pytest.mark.slow
def test_ranks_of_any_layout_share_their_pages(tmp_path):
    model, jobs = tiny_family(tmp_path / "model", "qwen3.5"), mixed_jobs(count=5, longest=160, new_tokens=6)
    flags = "--kv-store", tmp_path.as_uri(), "--prefill-workers", 0, *PATIENTLY
    expected, most = replies_of(model, jobs), [(len(prompt) - 1) // 16 * 16 for prompt, _ in jobs]
    for turn, ranks in enumerate([("--tp-size", 2), ("--dp-size", 2, "--enable-dp-attention")]):
        with Fleet(model, *flags, *ranks) as fleet:
            assert_same_bits(infos := served(fleet, jobs), expected)
            if not turn:
                assert_all_pages_come_back(fleet)
                fleet.post("/flush_cache").raise_for_status()
                fleet.wait_until(lambda: sum(most) // 32 <= len(page_files(tmp_path)))
                assert_same_bits(served(fleet, jobs), expected)
                fleet.wait_until(lambda: fleet.metric("baton_kv_store_restored_tokens_total") > 0)
            else:
                assert [info["cached_tokens"] for info in infos] == most


@pytest.mark.slow
def test_a_prefill_worker_serves_stored_pages_to_a_decode_worker_without_tiers(tiny, tmp_path):
    jobs = [(list(range(100)), SamplingParams(4))]
    with tempfile.TemporaryDirectory() as sockets:
        endpoint = f"ipc://{sockets}/router"
        worker = "worker", "--model-path", tiny, "--router", endpoint, *PATIENTLY, "--disaggregation-mode"
        with (
            Command(*worker, "decode", *ALL_REMOTE),
            Command(*worker, "prefill", "--kv-store", tmp_path.as_uri()),
            Fleet(tiny, "--worker-endpoint", endpoint, "--worker-timeout", PATIENT, command="router") as fleet,
        ):
            fleet.wait_until(lambda: [each["state"] for each in fleet.workers()] == ["ready"] * 2, 120)

            def is_stored():  # a decode worker computes by itself until it has heard of the prefill worker
                served(fleet, jobs)
                fleet.post("/flush_cache").raise_for_status()
                return len(page_files(tmp_path)) == 6

            fleet.wait_until(is_stored)
            assert_same_bits(infos := served(fleet, jobs), replies_of(tiny, jobs))
            assert infos[0]["cached_tokens"] == 96


@pytest.mark.slow
def test_a_missing_frozen_or_full_store_changes_no_reply_and_is_used_again(tiny, valkey):
    job, salts = (random.Random(0).choices(range(256), k=100), SamplingParams(4)), map(str, count())
    expected = replies_of(tiny, [job])

    def ask(salt):
        info = fleet.generate(**body(*job), cache_salt=salt)["meta_info"]
        assert_same_bits([info], expected)
        return info["cached_tokens"]

    def is_used():
        ask(salt := next(salts))
        fleet.post("/flush_cache").raise_for_status()
        return ask(salt) == 96

    def assert_failure_is_counted():
        failures = fleet.metric("baton_kv_store_failures_total")
        assert ask(next(salts)) == 0
        fleet.wait_until(lambda: fleet.metric("baton_kv_store_failures_total") > failures)

    valkey.kill()
    with Fleet(tiny, "--kv-store", valkey.url, "--threads", 1, "--worker-timeout", 4, *ALL_REMOTE) as fleet:
        assert_failure_is_counted()
        valkey.start()
        fleet.wait_until(is_used, 120)
        with valkey.frozen():
            assert_failure_is_counted()
        fleet.wait_until(is_used, 120)
        valkey.client.config_set("maxmemory", 1)
        assert_failure_is_counted()
        valkey.client.config_set("maxmemory", 0)
        fleet.wait_until(is_used, 120)
        assert "cannot read the KV store tier" in fleet.log()
        shown = fleet.get("/get_server_info").text
        assert f"127.0.0.1:{valkey.port}" in shown and PASSWORD not in shown + fleet.log()
