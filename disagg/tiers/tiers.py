"""A rank's tiers, as its worker sees them. Nothing here waits for one. No I/O and no clock."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial

from disagg.tiers.interface import Tier
from disagg.tiers.lane import Job, Lane
from disagg.tiers.restorer import Restorer
from disagg.tiers.saver import Saver
from disagg.tiers.stored_pages import Chain, Found, StoredPages
from disagg.transfer.payloads import PageStore, Payloads
from engine.schedule.scheduler import Scheduler
from engine.schedule.sequence import BlockTable
from engine.schedule.tier_requests import TierRequests

log = logging.getLogger(__name__)

_READ_PATIENCE = 0.2  # of `--worker-timeout`. A request waits for a read, and none for a write, which gets all of it.
_NO_PAGE = ["0" * 32]


class KvTiers:
    """Of a rank that has none."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()

    @property
    def has_news(self) -> bool:
        """The last plan made something to ask for, which should not wait for the step in flight."""
        return False

    @property
    def is_busy(self) -> bool:
        """A request waits for an answer that no socket will announce, or pages for their copy: an idle rank polls."""
        return False

    @property
    def is_saving(self) -> bool:
        return False

    def advance(self, now: float, between_steps: bool) -> None:
        """Take what the tiers have answered, and give them what is due."""


class CacheTiers(KvTiers):
    def __init__(
        self,
        tiers: Sequence[Tier],
        scheduler: Scheduler,
        device: PageStore,
        timeout: float,
        nominal_bytes: tuple[int, int] | None,
    ) -> None:
        super().__init__()
        self._tiers, self._scheduler, self._device = tiers, scheduler, device
        self._cache = cache = scheduler.cache
        self._requests = cache.tiers = TierRequests()
        sizes = nominal_bytes or (device.page_bytes, device.rolling_page_bytes)
        payloads, counters = Payloads(cache, device, nominal_bytes), self.counters
        self._savers: list[Saver] = []
        self._restorers: list[Restorer] = []
        for name, store, reader, writer in tiers:
            reads = Lane(reader, partial(store.has, _NO_PAGE), _READ_PATIENCE * timeout, counters, name, "read")
            writes = Lane(writer, partial(store.touch, _NO_PAGE), timeout, counters, name, "write")
            self._savers.append(saver := Saver(writes, cache.pools, sizes, counters, name))
            self._restorers.append(Restorer(reads, cache, payloads, sizes, saver, counters, name))
        self._lookups: dict[BlockTable, tuple[Chain, list[Job[Found] | None]]] = {}
        self._restores: set[int] = set()  # those that the last `advance` found
        self._was_awaited = False
        self._flushes, self._pages = 0, self._stored_pages()
        self._copies: dict[tuple[tuple[int, ...], bool], memoryview] = {}

    @property
    def has_news(self) -> bool:
        is_new = any(table not in self._lookups for table in self._requests.lookups.values())
        return is_new or not self._restores.issuperset(self._cache.restores)

    @property
    def is_busy(self) -> bool:
        """Also just after the last answer, which has left something to plan."""
        return self._was_awaited or any(saver.can_copy for saver in self._savers)

    @property
    def is_saving(self) -> bool:
        return any(saver.has_work and saver.lane.is_up for saver in self._savers)

    def advance(self, now: float, between_steps: bool) -> None:
        requests, restores = self._requests, self._cache.restores
        self._was_awaited, self._restores = bool(requests.lookups or restores), set(restores)
        if self._flushes != requests.flushes:  # which new weights bring too
            self._flushes, self._pages = requests.flushes, self._stored_pages()
            for saver in self._savers:
                saver.forget()
        for index, (restorer, pages) in enumerate(zip(self._restorers, self._pages, strict=True)):
            restorer.lane.advance(now)
            if restores or restorer.has_work:
                restorer.advance([each for each in restores.values() if each.tier == index], pages, now, between_steps)
        requests.can_look_up = any(restorer.lane.is_up for restorer in self._restorers)
        if requests.lookups or self._lookups:
            self._look_up(now)
        for saver, pages in zip(self._savers, self._pages, strict=True):
            if requests.sealed or requests.used:
                saver.save(requests.sealed)
                saver.use(requests.used)
            saver.lane.advance(now)
            if saver.has_work:
                saver.advance(pages, self._copy, now)
        del requests.sealed[:], requests.used[:]
        self._copies.clear()

    def _stored_pages(self) -> list[StoredPages]:
        """A flush empties the host tier. It leaves the store, which other fleets may share, and is never stale."""
        identity, sizes = self._scheduler.identity, (self._device.page_bytes, self._device.rolling_page_bytes)
        needed = self._cache.rolling.needed if self._cache.rolling else lambda pages: range(pages, pages)
        return [
            StoredPages(tier.store, identity, sizes, needed, self._requests.flushes if tier.name == "host" else 0)
            for tier in self._tiers
        ]

    def _look_up(self, now: float) -> None:
        """All tiers are asked at once. The nearer ones' answers will do if they cover everything."""
        tables = dict.fromkeys(self._requests.lookups.values())
        self._lookups = {table: self._lookups.get(table) or self._ask(table, now) for table in tables}
        for table, (chain, jobs) in list(self._lookups.items()):
            answers = [job.result if job and job.result else Found(0, 0) for job in jobs]
            awaited = next((index for index, job in enumerate(jobs) if job and not job.is_over), None)
            if awaited is None or any(found.end == chain.end for found in answers[:awaited]):
                table.stored = [found.end for found in answers]
                for saver, job in zip(self._savers, jobs, strict=True):
                    if job and job.result:
                        saver.note_missing(chain, max(chain.first, job.result.end))
                # It leaves a stored prompt here, so others may too, and should find rolling pages.
                if (branch := max(found.kv_end for found in answers)) > max(table.sealed, *table.stored):
                    table.stops.add(branch)
                self._requests.end_lookup(table)
                del self._lookups[table]

    def _ask(self, table: BlockTable, now: float) -> tuple[Chain, list[Job[Found] | None]]:
        chain = Chain(table.sealed, table.seq.page_names(table.sealed, table.shared, self._cache.page_size))
        return chain, [
            restorer.lane.submit(partial(pages.find, chain), 0, now) if restorer.lane.is_up else None
            for restorer, pages in zip(self._restorers, self._pages, strict=True)
        ]

    def _copy(self, pages: tuple[int, ...], rolling: bool) -> memoryview:
        """Tiers that keep up ask for the same pages, which then leave the device once."""
        if (pages, rolling) not in self._copies:
            self._copies[pages, rolling] = self._device.read_pages(pages, rolling)
        return self._copies[pages, rolling]


def attach_tiers(
    tiers: Sequence[Tier],
    scheduler: Scheduler,
    device: PageStore,
    timeout: float,
    nominal_bytes: tuple[int, int] | None = None,
) -> KvTiers:
    """The nearest tier comes first. A simulated KV page and rolling page stand for `nominal_bytes`."""
    if tiers and scheduler.reuses_pages:
        return CacheTiers(tiers, scheduler, device, timeout, nominal_bytes)
    if tiers:
        log.warning("--disable-radix-cache turns off --kv-host-cache-size and --kv-store too")
    return KvTiers()
