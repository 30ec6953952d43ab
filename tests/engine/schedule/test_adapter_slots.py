"""More adapters than slots. The simulated engine checks each step's slots, and every page that it reads."""

from dataclasses import replace

from engine.limits import Limits
from engine.request import Request, SamplingParams
from tests.simulated import simulated_engine

LIMITS = Limits(context_length=64, pages=200, page_size=4, rows=8, step_tokens=64, adapters=2)
PROMPT = [1, 2, 3, 4, 5, 6, 7, 8, 9]


class Run:
    def __init__(self, *opened, **limits):
        self.engine, self.arrivals, self.ended = simulated_engine(replace(LIMITS, **limits)), 0, []
        self.engine.adapters.update(opened)
        self.scheduler = self.engine.scheduler

    def add(self, id, adapter, tokens=10):
        self.arrivals += 1
        self.scheduler.add(Request(id, PROMPT, len(PROMPT), SamplingParams(tokens, adapter=adapter), self.arrivals))

    def step(self, count=1):
        for _ in range(count):
            self.engine.loop.step()
            self.ended += [output.id for output in self.scheduler.take_outputs() if output.finish]
        return {table.seq.request.id for table in self.scheduler.running}


def test_a_request_gets_a_slot_though_requests_for_the_others_never_stop_coming():
    run = Run("1", "2", "3")
    for step in range(60):
        if step == 12:
            run.add("patient", "3")
        if step % 2 == 0:
            run.add(f"r{step}", "12"[step // 2 % 2])
        run.step()
    assert "patient" in run.ended and not run.scheduler.counters["rebootstraps"]


def test_base_requests_and_those_of_a_slot_that_stays_open_pass_one_that_waits():
    run = Run("1", "2", "3")
    for id, adapter in ("a", "1"), ("b", "2"), ("waits", "3"), ("closed", "1"), ("open", "2"), ("base", ""):
        run.add(id, adapter)
    assert run.step() == {"a", "b", "open", "base"}
    run.step(40)
    assert len(run.ended) == 6 and not run.scheduler.adapters.wanted and not run.scheduler.adapters.running


def test_a_request_waits_for_its_adapter_to_be_opened_and_holds_nobody_up():
    run = Run("1", adapters=1)
    run.add("early", "2"), run.add("late", "1")
    assert run.step() == {"late"}
    run.engine.adapters.add("2")
    run.step(40)
    assert run.ended == ["late", "early"]


def test_pages_are_shared_by_content_alone():
    run, hits = Run("1", "2"), []
    for adapter in "1", "2", "", "1", "":
        run.add("r", adapter, tokens=1)
        run.step(3)
        hits.append(run.scheduler.counters.pop("cached_tokens"))
    assert hits == [0, 0, 0, 8, 8]
