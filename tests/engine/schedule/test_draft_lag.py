"""A resting drafter, under the real scheduler: with many rows, retractions, and drafts now and then."""

import random

import pytest

from engine.limits import MOST_DRAFT_LAG, Limits
from engine.request import Request, SamplingParams
from tests.simulated import simulated_engine


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("rows", "page_size", "longest"), [(3, 4, 56), (12, 64, 180)])
def test_it_skips_no_position_of_a_complete_page_and_writes_to_none(rows, page_size, longest, overlap):
    engine = simulated_engine(Limits(longest + 12, 20, page_size, rows, step_tokens=32, drafts=2), overlap=overlap)
    scheduler, rng, run = engine.scheduler, random.Random(0), engine.model.run
    scheduler._draft_length.choose = lambda rows: rng.choice([0] * 30 + [1, 2])
    skipped, lags = {}, []  # by row

    def check(plan, resolved, masks):
        skipped.update({binding.row: [] for binding in plan.bindings})
        lags.append(sum(plan.lags))
        for index, (work, start) in enumerate(zip(plan.work, resolved.starts, strict=True)):
            if plan.drafter_rests:
                assert resolved.lengths[index] == 1 and (start + 1) % page_size and not plan.lags
                skipped[work.row].append(start)
            else:
                lag = plan.lags[index] if plan.lags else 0
                assert skipped[work.row] == list(range(start - lag, start)) and lag <= start % page_size
                skipped[work.row] = []
        return run(plan, resolved, masks)

    engine.model.run = check
    for arrival in range(2 * rows):
        prompt = rng.choices(range(8), k=rng.randint(1, 12))
        params = SamplingParams(rng.randint(longest // 2, longest))
        scheduler.add(Request(str(arrival), prompt, len(prompt), params, arrival))
    for _ in range(2000):
        if not engine.loop.step():
            break
    assert not scheduler.seqs and scheduler.counters["rebootstraps"]
    assert min(page_size, MOST_DRAFT_LAG - rows) <= max(lags) <= MOST_DRAFT_LAG
