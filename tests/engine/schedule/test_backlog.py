"""When a drafter computes what. The model checks that each draft was made from all of its KV, here and at random."""

import pytest

from engine.limits import Limits
from engine.request import Request, SamplingParams
from engine.schedule.draft_length import DraftLength
from tests.engine.schedule.test_scheduler import add, finish
from tests.simulated import simulated_engine


def engine_drafting(steps, overlap=True, has_kv=True):
    lengths = DraftLength(steps, has_kv)
    return simulated_engine(Limits(400, 300, 4, 8, 16, drafts=3), overlap=overlap, lengths=lengths), lengths


def drafted(outputs):
    return sum(output.stats.drafted_tokens for output in outputs if output.stats)


def test_a_drafter_that_always_drafts_never_has_a_backlog():
    engine, _ = engine_drafting(2)
    for arrival in range(3):
        add(engine, arrival, [1] * 50 + [arrival], 20)
    assert drafted(finish(engine)) > 0 == engine.model.backlog


@pytest.mark.parametrize("overlap", [False, True])
def test_it_rests_and_then_catches_up_in_the_middle_of_a_reply(overlap):
    engine, lengths = engine_drafting(0, overlap)
    add(engine, 0, [1] * 100, 100)
    for _ in range(30):
        engine.loop.step()
    assert engine.model.followed == engine.model.backlog == 0
    lengths._steps = 2
    assert drafted(finish(engine)) > 0
    assert 123 <= engine.model.backlog < 140


@pytest.mark.parametrize(("rows", "made_up", "steps"), [(1, 100, 2), (2, 16, 0)])
def test_only_a_lone_row_makes_up_more_than_a_chunk_in_a_step(rows, made_up, steps):
    engine, lengths = engine_drafting(0, overlap=False)
    for arrival in range(rows):
        add(engine, arrival, [1 + arrival] * 100, 100)
    while not (engine.scheduler.running and all(table.decoding for table in engine.scheduler.running)):
        assert engine.loop.step()
    lengths._steps = 2
    plan = engine.scheduler.plan().plan
    assert (plan.backlog_tokens, plan.draft_steps) == (made_up, steps)


def test_cached_pages_are_made_up_once_for_all_who_share_them():
    engine, lengths = engine_drafting(0)
    add(engine, 0, [1] * 41, 3)
    finish(engine)
    lengths._steps = 2
    for arrivals in ((1, 2), (3,)):
        for arrival in arrivals:
            add(engine, arrival, [1] * 40 + [arrival + 1], 30)
        assert drafted(finish(engine)) > 0
        assert 40 <= engine.model.backlog < 50


@pytest.mark.parametrize(("new_tokens", "keep_pages"), [(0, True), (1, False), (3, False)])
def test_it_leaves_alone_a_prompt_whose_reply_cannot_repay_it(new_tokens, keep_pages):
    engine, _ = engine_drafting(2)
    engine.scheduler.add(Request("0", [1] * 300, 300, SamplingParams(max_new_tokens=new_tokens)), keep_pages)
    finish(engine)
    assert engine.scheduler.counters["prefill_tokens"] >= 299
    assert engine.model.followed == engine.model.backlog == 0


def test_a_drafter_without_kv_drafts_at_once():
    engine, lengths = engine_drafting(0, has_kv=False)
    add(engine, 0, [1] * 100, 100)
    for _ in range(30):
        engine.loop.step()
    lengths._steps = 2
    plan = engine.scheduler.plan().plan
    assert (plan.draft_steps, plan.backlog) == (2, [])
