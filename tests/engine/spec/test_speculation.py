"""A drafter changes the speed and never the reply."""

import time
from functools import partial

import pytest
from msgspec.structs import replace

from engine.request import Request, SamplingParams
from tests.checkpoints import tiny_model
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import SMALL_MODEL
from tests.heads import DRAFTERS, drafter_settings

JOBS = mixed_jobs(new_tokens=40)


@pytest.fixture(scope="module")
def plain(target):
    return replies_of(target, JOBS)


@pytest.fixture(scope="module", params=DRAFTERS)
def drafter(request, tmp_path_factory):
    return drafter_settings(request.param, tmp_path_factory.mktemp("drafter"))


def drafts(replies):
    return [(each.stats.verify_steps, each.stats.drafted_tokens, each.stats.accepted_tokens) for each in replies]


def assert_some_accepted_and_some_rejected(replies):
    for greedy in (True, False):
        stats = [
            reply.stats for reply, (_, params) in zip(replies, JOBS, strict=True) if (params.temperature == 0) == greedy
        ]
        assert 0 < sum(each.accepted_tokens for each in stats) < sum(each.drafted_tokens for each in stats)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"speculative_num_steps": 3, "speculative_draft_graph": "per-step"},
        {"speculative_num_steps": 2, "disable_overlap_schedule": True, "disable_graph": True},
        {"speculative_num_steps": 3, "chunked_prefill_size": 7, "threads": 3},
    ],
    ids=str,
)
@pytest.mark.slow_except("chunked")
def test_replies_are_unchanged_cold_and_warm(target, plain, drafter, variant):
    with running(target, **drafter, **variant) as engine:
        cold, warm = generate(engine, JOBS), generate(engine, JOBS)
    assert cold == warm == plain
    assert sum(reply.stats.cached_tokens for reply in warm) > 0
    if variant:  # an adaptive length depends on timing
        assert_some_accepted_and_some_rejected(cold)


def test_replies_are_unchanged_under_retraction(target, plain, drafter):
    replies = replies_of(target, JOBS, **drafter, speculative_num_steps=3, max_total_tokens=208)
    assert replies == plain
    assert sum(reply.stats.retractions for reply in replies) > 0
    assert_some_accepted_and_some_rejected(replies)


@pytest.mark.slow_except("EAGLE3|NGRAM")
def test_the_same_drafts_are_accepted_chunked_or_cached(target, drafter):
    """One at a time, since a full token budget cuts drafts short."""
    counts = []
    for chunk in (512, 5):
        with running(target, **drafter, speculative_num_steps=3, chunked_prefill_size=chunk) as engine:
            for _ in ("cold", "warm"):
                counts.append(drafts([generate(engine, [job])[0] for job in JOBS]))
                if drafter["speculative_algorithm"] == "NGRAM":  # or it would remember the replies
                    engine.executor.wait_until_idle()
                    engine.executor.draft_runner._drafter._memory.entries.zero_()
    assert counts == [counts[0]] * 4


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.slow_except("(EAGLE3|DFLASH)-cpu")
def test_draft_kv_is_kept_up_while_the_length_is_zero(target, drafter, device):
    """A row's pages hold the same bytes, the drafter's part included, however much was drafted."""
    prompt, params = JOBS[7][0], replace(JOBS[6][1], max_new_tokens=70)

    def pages_after(lengths):
        with running(target, **drafter, speculative_num_steps=3, device=device) as engine:
            engine.scheduler._draft_length.choose = lambda rows: lengths[
                engine.scheduler.counters["steps"] % len(lengths)
            ]
            runner, steps, bounds = engine.executor.draft_runner, [], []

            def run_within_bound(each, run=runner.run):
                steps.append(each)
                (done := run(each)).wait()
                assert engine.executor.space.batch.token_count <= bounds[-1], "cuda picks its graphs by this"
                return done

            runner.run, engine.device.expect = run_within_bound, bounds.append
            reply, _ = generate(engine, [(prompt, params), (prompt[::-1][:5], replace(params, max_new_tokens=30))])
            assert (steps.count(None) > len(steps) / 4) == (0 in lengths), "it rests when it has no drafts to make"
            tokens = prompt + reply.ids
            job = engine.scheduler.add(Request("again", tokens, len(tokens), SamplingParams(max_new_tokens=0)), True)
            engine.loop.step()
            assert job.table.sealed >= 4
            return bytes(engine.executor.read_pages(job.table.pages[: job.table.sealed]))

    assert pages_after([3]) == pages_after([0]) == pages_after([0] * 7 + [1, 3, 2])


def drafting_for_itself(model):
    return {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(model)}


@pytest.mark.parametrize("real", [False, True], ids=["tiny", "SmolLM2"])
@pytest.mark.slow_except("tiny")
def test_a_model_drafting_for_itself_has_every_draft_accepted(target, real):
    model = SMALL_MODEL if real else target
    samplings = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 9, "frequency_penalty": 1, "repetition_penalty": 1.2}]
    samplings += [{"top_k": 9, "repetition_penalty": 1.2, "repetition_counts_prompt": False}]
    jobs = [([3, 4, 5], SamplingParams(max_new_tokens=21, seed=8, **sampling)) for sampling in samplings]
    replies = replies_of(model, jobs, **drafting_for_itself(model), speculative_num_steps=4)
    assert drafts(replies) == [(4, 16, 16)] * 4
    assert replies == replies_of(model, jobs)


@pytest.mark.parametrize("cut", range(2, 8))
def test_an_output_is_cut_at_the_right_token(tmp_path, cut):
    model, prompt, params = tiny_model(tmp_path), [1, 2, 3], SamplingParams(max_new_tokens=12, seed=2)
    (whole,) = replies_of(model, [(prompt, params)])
    assert len(set(whole.ids[:8])) == 8
    settings = {**drafting_for_itself(model), "speculative_num_steps": 4}
    stopping, counted = replace(params, stop_token_ids=(whole.ids[cut - 1],)), replace(params, max_new_tokens=cut)
    replies = replies_of(model, [(prompt, stopping), (prompt, counted)], **settings)
    replies += replies_of(model, [(prompt, params)], **settings, context_length=len(prompt) + cut)
    assert [reply.tokens for reply in replies] == [whole.tokens[:cut]] * 3
    assert [reply.finish.reason for reply in replies] == ["stop", "length", "length"]
    assert [1 + reply.stats.verify_steps + reply.stats.accepted_tokens for reply in replies] == [cut] * 3


@pytest.mark.parametrize("graph", ["single", "per-step"])
@pytest.mark.parametrize("barrier", ["shared_read_done", "publish_ready", "none"])
@pytest.mark.slow_except("(done|ready)-single")
def test_the_barrier_is_real_and_belongs_to_the_last_draft_pass(target, tmp_path, graph, barrier):
    """One row, reused while the slowed drafter of its previous request's last step has still to run."""
    stopping = SamplingParams(max_new_tokens=30, min_new_tokens=3, logit_bias={9: 40}, stop_token_ids=(9,))
    jobs = [(list(range(start, start + 10 * (1 + start))), stopping) for start in range(8)]
    settings = {**drafter_settings("multi-layer", tmp_path), "speculative_draft_graph": graph}
    with running(target, **settings, speculative_num_steps=3, max_running_requests=1) as engine:
        executor, stream, run = engine.executor, engine.device.forward_stream, engine.executor.draft_runner.run

        def slow_run(steps):
            publish_ready = stream.record()
            stream.call(lambda: time.sleep(0.01))
            shared_read_done = run(steps)
            return publish_ready if barrier == "publish_ready" else shared_read_done

        executor.draft_runner.run = slow_run
        if barrier == "none":
            executor.barrier.hold = lambda writer: None
        replies = generate(engine, jobs)
    assert (replies == replies_of(target, jobs)) == (barrier == "shared_read_done")
    if barrier == "shared_read_done":
        assert executor.counters["war_barrier_event"] > 0 == executor.counters["war_barrier_fence"]


@pytest.mark.parametrize(("graph", "replays"), [("single", 1), ("per-step", 4)])
def test_each_replay_path_is_the_one_named(target, tmp_path, graph, replays):
    settings = {**drafter_settings("multi-layer", tmp_path), "speculative_draft_graph": graph}
    with running(target, **settings) as engine:
        replayed, runner, capture = [], engine.executor.draft_runner, engine.device.capture
        assert runner._capture == capture
        runner._capture = lambda launch: partial(lambda replay: replayed.append(replay()), capture(launch))
        runner.prepare(3)
        runner.run(3)
    assert len(replayed) == replays  # the stash, then a graph for each layer
