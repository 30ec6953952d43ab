"""An engine in the test's process that has tiers."""

import time
from contextlib import ExitStack, contextmanager

from disagg.tiers.launch import open_tiers
from disagg.tiers.tiers import attach_tiers
from engine.request import Request
from engine.settings import CacheSettings
from tests.engines import Reply, running

PATIENT = 600  # seconds, so that a loaded machine is never taken for a slow store


class Rank:
    """What a worker does with its engine and tiers, without the sockets."""

    def __init__(self, engine, tiers):
        self.engine, self.tiers, self.counters = engine, tiers, tiers.counters

    def generate(self, jobs, salt="", on_step=lambda replies: None):
        scheduler, replies = self.engine.scheduler, [Reply() for _ in jobs]
        for index, (prompt, params) in enumerate(jobs):
            scheduler.add(Request(str(index), prompt, len(prompt), params, arrival=index, cache_salt=salt))
        deadline = time.monotonic() + 200
        while (is_busy := self.engine.loop.step()) or scheduler.seqs or self.tiers.is_saving:
            self.tiers.advance(time.monotonic(), between_steps=True)
            for output in scheduler.take_outputs():
                replies[int(output.id)].take(output)
            on_step(replies)
            assert time.monotonic() < deadline
            time.sleep(0 if is_busy else 0.001)
        assert not any(pool.in_use for pool in scheduler.cache.pools)
        return replies

    def empty_pool(self):
        self.engine.executor.wait_until_idle()
        for pool in self.engine.scheduler.cache.pools:
            pool.release(pool.allocate(pool.total))
        for memory in (self.engine.executor.space.kv, self.engine.executor.space.rolling):
            memory.pages.fill_(float("nan"))


@contextmanager
def tiered(model, kv_store=None, kv_host_cache_size=0.0, **settings):
    with running(model, **settings) as engine, ExitStack() as cleanup:
        tiers = open_tiers(CacheSettings(kv_store=kv_store, kv_host_cache_size=kv_host_cache_size), PATIENT, cleanup)
        yield Rank(engine, attach_tiers(tiers, engine.scheduler, engine.executor, PATIENT))


def page_files(folder):
    return sorted(folder.rglob("*.page"))
