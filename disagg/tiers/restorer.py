"""Fills the prefix cache from one tier, as `KvReceiver` does from prefill workers. No I/O and no clock."""

import logging
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

from disagg.tiers.lane import Job, Lane
from disagg.tiers.saver import BATCH_BYTES, Saver
from disagg.tiers.stored_pages import Chain, Fetched, StoredPages
from disagg.transfer.payloads import Payloads
from engine.schedule.prefix_cache import KvTransfer, PrefixCache

log = logging.getLogger(__name__)

READING_BYTES = 64 << 20  #: Bytes that a rank has asked a tier for and not yet put in its pool, plus one batch


@dataclass
class _Restore:
    transfer: KvTransfer
    chain: Chain
    asked: int  # pages below this have been asked for
    may_write: bool = False
    reads: deque[tuple[Job[Fetched], int]] = field(default_factory=deque)  # with the number of pages


class Restorer:
    def __init__(
        self,
        lane: Lane,
        cache: PrefixCache,
        payloads: Payloads,
        sizes: tuple[int, int],
        saver: Saver,
        counters: Counter[str],
        tier: str,
    ) -> None:
        """`sizes` are what a KV page and a rolling page count for."""
        self.lane = lane
        self._cache, self._payloads, self._sizes, self._saver = cache, payloads, sizes, saver
        self._counters, self._tier = counters, tier
        self._restores: dict[int, _Restore] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._restores)

    def advance(self, transfers: list[KvTransfer], pages: StoredPages, now: float, between_steps: bool) -> None:
        """`transfers` are all that wait for this tier.

        Reading starts at once. Writing waits until between two steps, when no step in flight has used the pages.
        """
        self._restores = {each.id: self._restores.get(each.id) or self._begin(each) for each in transfers}
        for restore in list(self._restores.values()):
            restore.may_write |= between_steps
            if not (self._write(restore, pages) and self.lane.is_up) and restore.transfer.pages:
                self._give_up(restore)
        held = sum(job.size for restore in self._restores.values() for job, _ in restore.reads)
        for restore in self._restores.values():
            while restore.asked < restore.transfer.end and max(held, self.lane.queued_bytes) < READING_BYTES:
                held += self._ask(restore, pages, now)

    def _begin(self, transfer: KvTransfer) -> _Restore:
        names = transfer.seq.page_names(transfer.first, transfer.end, self._cache.page_size)
        return _Restore(transfer, Chain(transfer.first, names), transfer.first)

    def _ask(self, restore: _Restore, pages: StoredPages, now: float) -> int:
        end = restore.transfer.end
        places = range(restore.asked, min(end, self._payloads.reach(restore.asked, end, BATCH_BYTES)))
        size = len(places) * self._sizes[0] + sum(each in places for each in pages.needed(end)) * self._sizes[1]
        restore.reads.append((self.lane.submit(partial(pages.read, restore.chain, places), size, now), len(places)))
        restore.asked = places.stop
        return size

    def _write(self, restore: _Restore, pages: StoredPages) -> bool:
        """Put what has come into the pool. False if the rest will not come."""
        transfer = restore.transfer
        while restore.may_write and transfer.pages and restore.reads and restore.reads[0][0].is_over:
            job, asked = restore.reads.popleft()
            if not (fetched := job.result):
                return False
            if fetched.damage:
                self._note_damage(fetched.damage)
            if fetched.pages:
                places = range(transfer.first, min(transfer.end, transfer.first + fetched.pages))
                rolling = range(max(places.start, pages.needed(transfer.end).start), places.stop)
                self._saver.note_saved(restore.chain.keys(places) + restore.chain.keys(rolling, rolling=True))
                self._payloads.write(transfer, fetched.pages, fetched.payload)
                self._counters[f"kv_{self._tier}_restored_tokens"] += len(places) * self._cache.page_size
            if fetched.pages < asked:
                return False
        return True

    def _note_damage(self, damage: str) -> None:
        self._counters[counter := f"kv_{self._tier}_damaged_pages"] += 1
        if (count := self._counters[counter]).bit_count() == 1:  # ever more rarely
            log.warning("discarding a page of the KV %s tier: %s (%d so far)", self._tier, damage, count)

    def _give_up(self, restore: _Restore) -> None:
        """Whoever waits for the rest gets it from the next tier or a prefill worker, or computes it."""
        transfer = restore.transfer
        self._saver.note_missing(restore.chain, transfer.first)
        del self._restores[transfer.id]
        self._cache.abandon(transfer)
        transfer.seq.lost_restores += 1
        if (table := transfer.seq.table) and table.stored and transfer.tier is not None:
            table.stored[transfer.tier] = 0
