"""Samples that ask for routed experts wait for the first of their group. Nobody else waits for that."""

from engine.limits import Limits
from engine.request import Request, SamplingParams
from tests.simulated import simulated_engine

LIMITS = Limits(context_length=64, pages=200, page_size=4, rows=6, step_tokens=64)


def queued(*ids):
    """Those with one letter have one prompt. Capitals ask for no experts."""
    engine = simulated_engine(LIMITS)
    for arrival, id in enumerate(ids):
        params = SamplingParams(10, experts_from=0 if id.islower() else None)
        engine.scheduler.add(Request(id, [ord(id[0]) % 32] * 9, 9, params, arrival))
    return engine


def running_after(engine, steps):
    for _ in range(steps):
        engine.loop.step()
    return [table.seq.request.id for table in engine.scheduler.running]


def test_others_pass_the_samples_that_wait_and_each_prompt_is_still_computed_once():
    engine = queued("a1", "a2", "b1", "b2", "C")
    assert running_after(engine, 1) == ["a1", "b1", "C"]
    assert running_after(engine, 2) == ["a1", "a2", "b1", "b2", "C"]
    assert engine.scheduler.counters["cached_tokens"] == 2 * 8


def test_a_sample_that_waits_keeps_a_row():
    engine = queued("a1", "a2", "a3", "B", "C", "D", "E", "F")
    assert running_after(engine, 1) == ["a1", "B", "C", "D"]
    assert running_after(engine, 2) == ["a1", "a2", "a3", "B", "C", "D"]
    assert not engine.scheduler.counters["rebootstraps"]


def test_a_flush_forgets_the_experts_of_pages_that_others_then_compute_again():
    engine = queued("a1")
    running_after(engine, 20)
    engine.scheduler.cache.forget()
    for id, first in (("plain", None), ("routed", 0)):
        engine.scheduler.add(Request(id, [1] * 9, 9, SamplingParams(1, experts_from=first)))
        assert not running_after(engine, 5)
    assert engine.scheduler.counters["cached_tokens"] == 0
