"""The scheduler's policies. Its safety is tested at random, with transfers, in tests/disagg/transfer/."""

from engine.cache.pages import PagePool
from engine.limits import Limits
from engine.request import Request, SamplingParams
from tests.simulated import simulated_engine


def engine_with(requests, pages=100, step_tokens=10):
    engine = simulated_engine(Limits(40, pages, page_size=4, rows=8, step_tokens=step_tokens))
    for arrival, (prompt, new_tokens) in enumerate(requests):
        add(engine, arrival, prompt, new_tokens)
    return engine


def add(engine, arrival, prompt, new_tokens):
    engine.scheduler.add(Request(str(arrival), prompt, len(prompt), SamplingParams(max_new_tokens=new_tokens), arrival))


def finish(engine):
    outputs = []
    for _ in range(1000):
        if not engine.loop.step():
            return outputs
        outputs += engine.scheduler.take_outputs()
    raise AssertionError("no end")


def test_running_rows_come_first_and_a_prompt_gets_the_rest_of_the_budget():
    engine = engine_with([([1], 30)])
    engine.loop.step()
    add(engine, -1, [2] * 25, 1)
    assert [(work.start, work.length) for work in engine.scheduler.plan().plan.work] == [(None, 1), (0, 9)]


def test_no_step_is_spent_past_a_known_end():
    engine = engine_with([([1, 2], 5)])
    finish(engine)
    assert engine.scheduler.counters["steps"] == 5


def test_a_shortage_retracts_the_youngest_and_never_the_oldest():
    engine = engine_with([([1], 36), ([2], 36), ([3], 36)], pages=10)
    outputs = finish(engine)
    assert {output.id for output in outputs if output.stats and output.stats.retractions} == {"1", "2"}
    assert [output.id for output in outputs if output.finish] == ["0", "1", "2"]


def test_an_older_request_that_comes_back_takes_a_younger_ones_pages():
    engine = engine_with([([1] * 30, 9)], pages=10, step_tokens=64)
    engine.loop.step()
    add(engine, -1, [2] * 30, 9)
    assert [output.id for output in finish(engine) if output.finish] == ["-1", "0"]


def test_a_prompt_sent_many_times_at_once_is_computed_once():
    engine = engine_with([([1] * 33, 1)] * 4)
    finish(engine)
    assert engine.scheduler.counters["prefill_tokens"] == 32 + 4


def test_eviction_takes_the_least_recently_used_chain_from_its_end():
    pool = PagePool(4)
    for chain in ([b"a1", b"a2"], [b"b1", b"b2"]):
        pages = pool.allocate(2)
        for page, name in zip(pages, chain, strict=True):
            pool.seal(page, name)
        pool.release(pages)
    pool.hold(used_again := pool.find([b"a1", b"a2"]))
    pool.release(used_again)
    pool.allocate(1)
    assert (len(pool.find([b"a1", b"a2"])), len(pool.find([b"b1", b"b2"]))) == (2, 1)
