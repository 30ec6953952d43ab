"""Pages that come back from a tier give the bits of an engine that has none."""

import random
import shutil

import pytest

from engine.errors import LaunchError
from engine.request import SamplingParams
from tests.checkpoints import tiny_family, tiny_model
from tests.disagg.tiers.support import page_files, tiered
from tests.engines import replies_of, running
from tests.heads import DRAFTERS, drafter_settings

PROMPT, PARAMS = random.Random(0).choices(range(256), k=100), SamplingParams(26, seed=1, top_logprobs=2)
JOB = [(PROMPT, PARAMS)]


def cached(replies):
    return [reply.stats.cached_tokens for reply in replies]


def next_turn(reply):
    return [(PROMPT + reply.ids + PROMPT[:30], PARAMS)]


@pytest.mark.slow_except("qwen3.5")
@pytest.mark.parametrize("name", ["llama", "gemma3", "mistral", "deepseek v3.2", "qwen3.5", "granite 4 h"])
def test_each_kind_of_cache_comes_back_from_each_tier(name, tmp_path):
    model, store = tiny_family(tmp_path / "model", name), tmp_path.as_uri()
    with tiered(model, store) as rank:
        (first,) = rank.generate(JOB)
    jobs = JOB + next_turn(first)
    with tiered(model, store, kv_host_cache_size=0.01) as rank:
        rank.empty_pool()
        from_store = rank.generate(jobs)
        assert cached(from_store) == [96, 112] and rank.counters["kv_store_restored_tokens"] == 112
        rank.empty_pool()
        from_host = rank.generate(jobs)
        assert cached(from_host) == [96, 144] and rank.counters["kv_host_restored_tokens"] == 144
    assert from_store == from_host == replies_of(model, jobs, disable_radix_cache=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTERS[:5])
def test_a_drafter_drafts_the_same_from_stored_pages(name, target, tmp_path):
    drafter = drafter_settings(name, tmp_path) | {"speculative_num_steps": 2}
    job = [(PROMPT, SamplingParams(40, temperature=0.8, logit_bias={5: 30, 6: 30}))]
    runs = []
    for settings in ({}, drafter, drafter):
        with tiered(target, tmp_path.as_uri(), **settings) as rank:
            runs += rank.generate(job)
    assert runs[0] == runs[1] == runs[2] and cached(runs) == [0, 0, 96]
    assert runs[1].stats.accepted_tokens == runs[2].stats.accepted_tokens > 0
    assert runs[1].stats.verify_steps == runs[2].stats.verify_steps


def test_a_salt_or_another_identity_finds_nothing(tiny, tmp_path):
    store = tmp_path.as_uri()
    with tiered(tiny, store) as rank:
        rank.generate(JOB, salt="one")
        rank.empty_pool()
        assert [cached(rank.generate(JOB, salt)) for salt in ("", "two", "one")] == [[0], [0], [96]]
    for model, settings in ((tiny_model(tmp_path / "other", seed=1), {}), (tiny, {"page_size": 32})):
        with tiered(model, store, **settings) as rank:
            assert cached(rank.generate(JOB)) == [0] and not rank.counters["kv_store_damaged_pages"]


def test_pages_that_straddle_a_weight_update_are_not_stored(tiny, tmp_path):
    new, store = tiny_model(tmp_path / "new", seed=1), tmp_path.as_uri()
    with tiered(tiny, store) as rank:
        engine, launched = rank.engine, rank.engine.scheduler.identity

        def update(replies):
            if replies[0].tokens and engine.scheduler.identity == launched:
                engine.loop.settle()
                path = new / "model.safetensors"
                engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)

        (mixed,) = rank.generate(JOB, on_step=update)
        assert len(page_files(tmp_path)) == 6
        turn = rank.generate(next_turn(mixed))
    assert cached(turn) == [0] and turn == replies_of(new, next_turn(mixed))
    with tiered(new, store) as rank:  # weights that were updated have the identity of those that were launched
        assert turn == (again := rank.generate(next_turn(mixed))) and cached(again) == [144]


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_damage_costs_recomputing_and_is_mended(name, tmp_path):
    model, folder = tiny_family(tmp_path / "model", name), tmp_path / "store"

    def flip():
        for path in page_files(folder):
            path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1]))

    def rotate():
        contents = [path.read_bytes() for path in page_files(folder)]
        for path, data in zip(page_files(folder), contents[1:] + contents[:1], strict=True):
            path.write_bytes(data)

    with tiered(model, folder.as_uri()) as rank:
        expected = rank.generate(job := [(PROMPT, SamplingParams(4, top_logprobs=2))])
        for harm, is_damage in ((flip, True), (rotate, True), (lambda: shutil.rmtree(folder), False)):
            harm()
            damaged = rank.counters["kv_store_damaged_pages"]
            for reused in (0, 96):
                rank.empty_pool()
                assert expected == (replies := rank.generate(job)) and cached(replies) == [reused]
            assert (rank.counters["kv_store_damaged_pages"] > damaged) == is_damage


@pytest.mark.slow
def test_a_branch_from_a_stored_prompt_leaves_a_snapshot_for_the_next(tmp_path):
    with tiered(tiny_family(tmp_path / "model", "qwen3.5"), tmp_path.as_uri()) as rank:
        reused = []
        for token in range(3):
            reused += cached(rank.generate([(PROMPT[:70] + [token] * 40, PARAMS)]))
            rank.empty_pool()
    assert reused == [0, 0, 64]


def test_a_flush_empties_the_host_tier_and_leaves_the_store(tiny, tmp_path):
    with tiered(tiny, tmp_path.as_uri(), kv_host_cache_size=0.01) as rank:
        rank.generate(JOB)
        rank.engine.scheduler.cache.forget()
        rank.generate(JOB)
        assert (rank.counters["kv_host_restored_tokens"], rank.counters["kv_store_restored_tokens"]) == (0, 96)


def test_without_a_prefix_cache_there_are_no_tiers(tiny, tmp_path, caplog):
    with tiered(tiny, tmp_path.as_uri(), disable_radix_cache=True) as rank:
        rank.generate(JOB)
    assert not list(tmp_path.iterdir()) and "turns off" in caplog.text


def test_the_host_tier_is_taken_from_the_memory_of_the_pool(tiny):
    def pages(**settings):
        sized = {"max_total_tokens": None, "mem_fraction_static": 1.0, "chunked_prefill_size": 8}
        with running(tiny, host_memory=1 / 64, **sized, **settings) as engine:
            return engine.limits.pages * engine.executor.page_bytes

    assert pages() - pages(kv_host_cache_size=1 / 256) == 4 << 20
    with pytest.raises(LaunchError, match="--kv-host-cache-size is 1 GiB"):
        pages(kv_host_cache_size=1)
