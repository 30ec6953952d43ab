"""What waits for a tier is bounded, and the loop never waits with it. The tier's threads are stepped by hand."""

from concurrent.futures import Future

import pytest

from disagg.tiers import restorer, saver
from disagg.tiers.interface import Tier
from disagg.tiers.lane import SLOWEST_BYTES
from disagg.tiers.memory_store import MemoryStore
from disagg.tiers.page_format import OVERHEAD
from disagg.tiers.tiers import attach_tiers
from engine.limits import Limits
from engine.request import Request, SamplingParams
from tests.simulated import simulated_engine

PAGE_BYTES, TIMEOUT, PAGES = 8 << 20, 10, 40  # as a page counts
PROMPT = [index % 11 for index in range(2 * PAGES + 1)]


class Thread:
    def __init__(self):
        self.jobs, self.is_frozen = [], False

    def submit(self, job):
        self.jobs.append((future := Future(), job))
        return future

    def run(self):
        while self.jobs and not self.is_frozen:
            future, job = self.jobs.pop(0)
            if not future.cancelled():
                future.set_result(job())


class Site:
    def __init__(self, store):
        self.engine, self.reader, self.writer = simulated_engine(Limits(100, 50, 2, 8, 16)), Thread(), Thread()
        self.scheduler, self.now, tier = self.engine.scheduler, 0.0, Tier("store", store, self.reader, self.writer)
        self.tiers = attach_tiers([tier], self.scheduler, self.engine, TIMEOUT, (PAGE_BYTES, 0))
        self.turn(2)

    def add(self, prompt=PROMPT, id="r"):
        self.scheduler.add(Request(id, prompt, len(prompt), SamplingParams(1), arrival=0))

    def turn(self, times=30, seconds=0.0):
        self.now += seconds
        for _ in range(times):
            self.engine.loop.step()
            self.tiers.advance(self.now, between_steps=True)
            self.reader.run()
            self.writer.run()

    def serve(self, prompt=PROMPT):
        """The tokens that were not computed."""
        self.add(prompt)
        self.turn()
        (output,) = self.scheduler.take_outputs()
        return output.stats.cached_tokens if output.stats else 0


@pytest.fixture
def store():
    return MemoryStore(1 << 20)


def test_a_frozen_writer_holds_a_bounded_queue_and_no_page(store, monkeypatch):
    monkeypatch.setattr(saver, "MOST_UNSAVED_PAGES", 20)
    site = Site(store)
    site.writer.is_frozen = True
    assert site.serve() == 0 and not site.scheduler.cache.pool.in_use
    assert len(site.writer.jobs) == saver.WRITING_BYTES // PAGE_BYTES + 1  # and a touch
    assert site.tiers.counters["kv_store_dropped_pages"] == PAGES - 16 - 20
    site.writer.is_frozen = False
    site.turn()
    site.serve()
    assert len(store.records) >= 36


def test_a_waiting_name_is_not_saved_from_a_page_that_is_only_promised_under_it(store):
    site = Site(store)
    site.writer.is_frozen = True
    site.serve()
    site.serve([1] * 97)  # which takes the pool
    site.reader.is_frozen, site.writer.is_frozen = True, False
    site.add()
    site.turn()
    assert Site(store).serve() == 2 * saver.WRITING_BYTES // PAGE_BYTES


def test_what_an_outage_left_out_is_saved_at_the_next_use(store):
    site = Site(store)
    site.serve()
    store.drop(list(store.records)[5:20])
    site.serve()
    assert Site(store).serve() == 2 * PAGES


def test_a_full_store_gives_up_the_ends_of_prompts_and_keeps_those_in_use():
    site = Site(store := MemoryStore(30 * (OVERHEAD + 16)))
    for prompt in (PROMPT[:21], PROMPT[1:22], PROMPT[:21], PROMPT[2:31]):  # the third is a hit in the pool
        site.serve(prompt)
    assert [Site(store).serve(prompt) for prompt in (PROMPT[:21], PROMPT[1:22])] == [20, 12]


def test_a_frozen_reader_holds_a_bounded_queue_and_delays_only_the_first_request(store):
    Site(store).serve()
    site = Site(store)
    site.add()
    site.turn(1)
    site.reader.is_frozen = True
    site.turn()
    assert len(site.reader.jobs) == restorer.READING_BYTES // PAGE_BYTES and not site.scheduler.has_outputs
    site.turn(seconds=TIMEOUT / 5 + PAGE_BYTES / SLOWEST_BYTES + 0.01)
    assert site.scheduler.take_outputs()[0].finish and site.tiers.counters["kv_store_failures"] == 1
    site.turn(seconds=100)
    site.scheduler.cache.forget()
    assert site.serve() == 0
    site.reader.is_frozen = False
    site.turn(seconds=1)
    site.scheduler.cache.forget()
    assert site.serve() == 2 * PAGES


def test_a_prompts_samples_share_one_lookup_and_one_restore(store):
    Site(store).serve()
    site = Site(store)
    site.reader.is_frozen = True
    for id in "abc":
        site.add(id=id)
    site.turn()
    assert len(site.reader.jobs) == 1
    site.reader.is_frozen = False
    site.turn()
    assert len(site.scheduler.take_outputs()) == 3 and site.tiers.counters["kv_store_restored_tokens"] == 2 * PAGES


def test_no_page_is_written_while_the_step_that_may_have_used_it_is_in_flight(store):
    Site(store).serve(PROMPT[:5])
    site = Site(store)
    site.add(PROMPT[:5])
    site.turn(1)
    site.tiers.advance(0.0, between_steps=True)
    site.engine.loop.step()
    for between_steps in (False, False, True):
        assert site.scheduler.cache.restores
        site.tiers.advance(0.0, between_steps)
        site.reader.run()
    assert site.tiers.counters["kv_store_restored_tokens"] == 4
