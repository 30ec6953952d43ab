"""Real routers and workers, over real sockets."""

import os
import random
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.request import SamplingParams
from tests.checkpoints import tiny_model
from tests.engines import mixed_jobs, replies_of
from tests.fleet import SMALL_MODEL, Command, Fleet
from tests.heads import DRAFTERS, drafter_settings
from tests.served import ALL_REMOTE, as_flags, assert_all_pages_come_back, assert_same_bits, served

TINY_POOL = ("--max-total-tokens", 320)
# Each starts at once, with no page to fetch, and grows to most of the tiny pool: the younger must be retracted.
RIVALS = [([token], SamplingParams(max_new_tokens=260, temperature=0)) for token in (11, 12)]


def served_after_rivals(fleet, jobs):
    """A pause gathers the requests, so that they compete for pages however slowly they arrive."""
    with ThreadPoolExecutor(2) as pool:
        assert fleet.post("/pause_generation").is_success
        rivals = pool.submit(served, fleet, RIVALS)
        fleet.wait_until(lambda: fleet.metric("baton_open_requests") == len(RIVALS))
        others = pool.submit(served, fleet, jobs)
        fleet.wait_until(lambda: fleet.metric("baton_open_requests") == len(RIVALS + jobs))
        assert fleet.post("/continue_generation").is_success
        return rivals.result(120) + others.result(120)


@pytest.mark.slow
def test_a_real_model_answers_the_same_through_a_prefill_worker_and_a_tiny_pool():
    jobs = mixed_jobs(vocab=49152, new_tokens=34)
    colocated = replies_of(SMALL_MODEL, RIVALS + jobs)
    with Fleet(SMALL_MODEL, *ALL_REMOTE, *TINY_POOL, "--chunked-prefill-size", 32) as fleet:
        infos = served_after_rivals(fleet, jobs)
        assert_same_bits(infos, colocated)
        assert fleet.metric("baton_rebootstraps_total") == sum(info["num_retractions"] for info in infos) > 0
        assert fleet.metric("baton_remote_prefill_tokens_total") > 0
        page_bytes = 16 * 30 * 2 * 3 * 64 * 2
        assert fleet.metric("baton_kv_transfer_bytes_total") % page_bytes == 0
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0
        assert_all_pages_come_back(fleet)


@pytest.mark.parametrize("settings", [{"device": "reference"}, {"quantization": "int8"}], ids=str)
@pytest.mark.slow_except("int8")
def test_other_arithmetic_answers_the_same_disaggregated(tmp_path, settings):
    model, jobs = tiny_model(tmp_path), mixed_jobs(count=8, longest=60, new_tokens=12)
    with Fleet(model, *ALL_REMOTE, *as_flags(settings)) as fleet:
        expected = replies_of(model, jobs, **settings)
        assert expected != replies_of(model, jobs)
        assert_same_bits(served(fleet, jobs), expected)
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0


@pytest.mark.parametrize("name", [*DRAFTERS, "multi-layer, per step"])
@pytest.mark.slow_except("EAGLE3|NGRAM")
def test_a_drafter_accepts_the_same_drafts_from_pages_that_travelled(target, tmp_path, name):
    settings = {**drafter_settings(name.split(",")[0], tmp_path), "speculative_num_steps": 3}
    settings["speculative_draft_graph"] = "per-step" if "," in name else "single"
    jobs = mixed_jobs(longest=150, new_tokens=40)
    uncached = name != "NGRAM"  # which has no KV, and would then keep the requests apart
    colocated = replies_of(target, jobs, **settings, max_running_requests=1, disable_radix_cache=uncached)
    with Fleet(target, *ALL_REMOTE, *TINY_POOL, *as_flags(settings)) as fleet:
        alone = served(fleet, jobs, at_once=False)
        assert fleet.metric("baton_spec_accepted_tokens_total") == sum(each.stats.accepted_tokens for each in colocated)
        assert fleet.metric("baton_spec_draft_tokens_total") == sum(each.stats.drafted_tokens for each in colocated)
        together = served_after_rivals(fleet, jobs)
        assert_same_bits(alone + together, replies_of(target, jobs + RIVALS + jobs))
        assert [info["spec_verify_ct"] for info in alone] == [each.stats.verify_steps for each in colocated]
        for counter in ("kv_transfer_bytes", "rebootstraps", "spec_accepted_tokens"):
            assert fleet.metric(f"baton_{counter}_total") > 0
        assert fleet.metric("baton_war_barrier_total", kind="event") > 0
        assert fleet.metric("baton_war_barrier_total", kind="fence") == 0
        assert_all_pages_come_back(fleet)


@pytest.mark.slow
def test_text_and_usage_are_cut_inside_an_output_as_they_are_without_a_drafter():
    """The model drafts for itself, so every output has five tokens and most of these ends fall inside one."""
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    counting = {"prompt": "one, two, three,", "temperature": 0, "max_tokens": 20, "logprobs": 1}
    requests = [("/v1/chat/completions", {**chat, "logprobs": True})]
    requests += [("/v1/completions", {**counting, "stop": stop}) for stop in ("five", "x, se", " seven,", "eight")]
    requests += [("/v1/completions", {**counting, "prompt": [5] * length}) for length in range(55, 59)]
    drafter = ("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", SMALL_MODEL)
    answers = []
    for flags in ((), (*drafter, "--speculative-num-steps", 4)):
        with Fleet(SMALL_MODEL, "--context-length", 64, *ALL_REMOTE, *flags) as fleet:
            replies = [fleet.post(path, request).json() for path, request in requests]
            assert (fleet.metric("baton_spec_accepted_tokens_total") > 20) == bool(flags)
        answers.append([(reply["choices"], reply["usage"]) for reply in replies])
    assert answers[0] == answers[1]
    assert [choices[0]["finish_reason"] for choices, _ in answers[1]] == ["stop"] * 5 + ["length"] * 4


@pytest.mark.slow
def test_streams_outlive_workers_of_both_kinds(tmp_path):
    model = tiny_model(tmp_path, max_position_embeddings=8192)
    jobs = [
        (random.Random(seed).choices(range(256), k=99), job[1])
        for seed, job in enumerate(mixed_jobs(4, new_tokens=6000))
    ]
    flags = ("--prefill-workers", 2, "--decode-workers", 2, "--worker-timeout", 2, *ALL_REMOTE)
    with Fleet(model, *flags) as fleet, ThreadPoolExecutor(1) as pool:
        pids = {
            role: [each["pid"] for each in fleet.workers() if each["role"] == role] for role in ("prefill", "decode")
        }
        others = pool.submit(served, fleet, jobs)
        fleet.wait_until(lambda: all(each["running"] for each in fleet.workers() if each["role"] == "decode"))
        os.kill(pids["decode"][0], signal.SIGSTOP)
        os.kill(pids["decode"][1], signal.SIGKILL)
        os.kill(pids["prefill"][0], signal.SIGKILL)
        fleet.wait_until(lambda: pids["decode"][0] not in [each["pid"] for each in fleet.workers()])
        os.kill(pids["decode"][0], signal.SIGCONT)
        infos = others.result(120)
        assert_same_bits(infos, replies_of(model, jobs, max_total_tokens=32768))
        assert fleet.metric("baton_failovers_total") == sum(info["num_failovers"] for info in infos) >= 2
        fleet.wait_until(lambda: pids["decode"][0] in [each["pid"] for each in fleet.workers()])
        assert_all_pages_come_back(fleet)


def test_separate_workers_join_a_router_and_one_that_differs_is_refused(tmp_path):
    model, other_weights = tiny_model(tmp_path / "a"), tiny_model(tmp_path / "b", seed=1)
    jobs = mixed_jobs(count=3)
    with tempfile.TemporaryDirectory() as sockets:
        endpoint = f"ipc://{sockets}/router"

        def worker(role, *flags, model=model):
            return Command("worker", "--model-path", model, "--router", endpoint, "--disaggregation-mode", role, *flags)

        with (
            worker("decode", *ALL_REMOTE),
            worker("prefill"),
            Fleet(model, "--worker-endpoint", endpoint, command="router") as fleet,
        ):
            fleet.wait_until(lambda: [each["state"] for each in fleet.workers()] == ["ready"] * 2, 120)
            with worker("null", "--page-size", 32) as paged, worker("null", model=other_weights) as retrained:
                assert (paged.process.wait(120), retrained.process.wait(120)) == (1, 1)
                assert "page size is 32, but the fleet's is 16" in paged.log()
                assert "its checkpoint is" in retrained.log()
            with worker("prefill", "--quantization", "int8") as rounded:
                assert rounded.process.wait(120) == 1
                assert "dtype is bfloat16 with int8 weights, but the fleet's is bfloat16" in rounded.log()
            with Command("router", "--model-path", model, "--port", 0, "--worker-endpoint", endpoint) as second:
                assert (second.process.wait(60), "already in use" in second.log()) == (1, True)
            assert_same_bits(served(fleet, jobs), replies_of(model, jobs))
            assert fleet.metric("baton_kv_transfer_bytes_total") > 0
