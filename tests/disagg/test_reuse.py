"""Conversations and samples find their pages again in a fleet."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.request import SamplingParams
from tests.checkpoints import tiny_family, tiny_model
from tests.engines import replies_of
from tests.fleet import Fleet
from tests.served import ALL_REMOTE, assert_all_pages_come_back, assert_same_bits, body, served

CONVERSATIONS, TURNS = 8, 6


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)
    with Fleet(model, "--decode-workers", 2, "--prefill-workers", 2) as fleet:
        yield fleet


def computed(fleet):
    return fleet.metric("baton_prefill_tokens_total")


def chat(fleet, conversations, turns=TURNS, first=0):
    """Tokens that were new, that could have been reused, and that were; then each last turn's request and reply."""

    def converse(seed):
        rng, history, new, reusable, reused = random.Random(seed), [], 0, 0, 0
        for _ in range(turns):
            message = rng.choices(range(256), k=rng.choice((20, 90, 160)))
            params = SamplingParams(rng.choice((30, 120)), seed=seed)
            reply = fleet.generate(**body(*(job := (history + message, params))))
            new, reusable = new + len(message), reusable + len(history)
            reused += reply["meta_info"]["cached_tokens"]
            history += message + reply["output_ids"]
        return new, reusable, reused, job, reply["meta_info"]

    with ThreadPoolExecutor(conversations) as pool:
        *counts, jobs, infos = zip(*pool.map(converse, range(first, first + conversations)), strict=True)
    new, reusable, reused = map(sum, counts)
    print(f"{reused} of {reusable} tokens reused")
    return new, reusable, reused, jobs, infos


def test_conversations_reuse_nine_tenths_of_their_history_and_only_missing_pages_cross(fleet):
    new, reusable, reused, _, _ = chat(fleet, CONVERSATIONS)
    assert reused >= 0.9 * reusable
    token_bytes = 2 * 2 * 2 * 16 * 2
    assert 0 < fleet.metric("baton_kv_transfer_bytes_total") <= (new + reusable - reused) * token_bytes
    assert fleet.metric("baton_kv_lent_bytes_total") > 0
    assert all(each["pages_cached"] for each in fleet.workers())


@pytest.mark.parametrize("length", [33, 321])
def test_samples_share_one_prefill_and_a_salt_shares_none(fleet, length):
    request = {"input_ids": [length % 256] * length, "sampling_params": {"n": 8, "max_new_tokens": 8}}
    for salt in ("one tenant", "another"):
        before = computed(fleet)
        replies = fleet.generate(**request, cache_salt=salt)
        assert len({tuple(reply["output_ids"]) for reply in replies}) > 1
        fleet.wait_until(lambda before=before: computed(fleet) - before == length - 1 + 8)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "capacity"), [("qwen3.5", 48), ("gemma3", 96)])
def test_rolling_pages_serve_conversations_and_ten_times_as_many_fit_the_same_pool(name, capacity, tmp_path):
    model = tiny_family(tmp_path, name, max_position_embeddings=2048)
    flags = "--decode-workers", 2, "--prefill-workers", 2, "--threads", 1, "--max-rolling-pages", capacity
    with Fleet(model, *flags) as fleet:
        _, reusable, reused, jobs, infos = chat(fleet, CONVERSATIONS)
        assert reused >= 0.9 * reusable
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0 and fleet.metric("baton_kv_lent_bytes_total") > 0
        *_, more_jobs, more_infos = chat(fleet, 10 * CONVERSATIONS, turns=2, first=CONVERSATIONS)
        assert_all_pages_come_back(fleet)
        assert fleet.metric("baton_rolling_pages_capacity") == 4 * capacity
        assert all(capacity / 2 < each["rolling_pages_cached"] <= capacity for each in fleet.workers())
    assert_same_bits(infos + more_infos, replies_of(model, jobs + more_jobs, disable_radix_cache=True))


@pytest.mark.slow
def test_a_weight_update_drops_every_snapshot(tmp_path):
    old, new = (tiny_family(tmp_path / str(seed), "granite 4 h", seed=seed) for seed in range(2))
    jobs = [(list(range(100)), SamplingParams(20))]
    with Fleet(old, "--threads", 1, *ALL_REMOTE) as fleet:
        assert [served(fleet, jobs)[0]["cached_tokens"] for _ in range(2)] == [0, 96]
        fleet.wait_until(lambda: all(each["rolling_pages_cached"] for each in fleet.workers()))
        fleet.post("/update_weights_from_disk", {"model_path": str(new)}).raise_for_status()
        fleet.wait_until(lambda: not any(each["rolling_pages_cached"] for each in fleet.workers()))
        assert_same_bits(served(fleet, jobs), replies_of(new, jobs))
