"""Copies pages from the pool to one tier, behind the loop. No I/O and no clock.

It holds no page. Only names wait here, so a slow tier never costs a request its room in the pool.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice, takewhile

from disagg.recent import Recent
from disagg.tiers.lane import Job, Lane
from disagg.tiers.stored_pages import Chain, StoredPages
from engine.cache.pages import PagePool
from engine.schedule.tier_requests import PageKey

MOST_UNSAVED_PAGES = 1 << 16  #: Pages in a rank's pool that wait to be copied to a tier
WRITING_BYTES = 128 << 20  #: Bytes that a rank has copied from its pool and not yet written to a tier, plus one batch
BATCH_BYTES = 8 << 20
_TURN_BYTES = 32 << 20  # taken from the device at a time, since the host waits for each copy
_BATCH_KEYS = 1024

ReadPages = Callable[[tuple[int, ...], bool], memoryview]


class Saver:
    def __init__(
        self, lane: Lane, pools: list[PagePool], sizes: tuple[int, int], counters: Counter[str], tier: str
    ) -> None:
        """`sizes` are what a KV page and a rolling page count for."""
        self.lane = lane
        self._pools, self._sizes, self._counters, self._tier = pools, sizes, counters, tier
        self._unsaved = Recent[PageKey, None](MOST_UNSAVED_PAGES)
        self._used = Recent[PageKey, None](MOST_UNSAVED_PAGES)
        self._saved = Recent[PageKey, None](MOST_UNSAVED_PAGES)  # a guess that spares copies; a touch corrects it
        self._writes: deque[tuple[Job[int], int]] = deque()  # with the number of pages
        self._touch: Job[list[PageKey]] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._unsaved or self._used or self._writes or self._touch)

    @property
    def can_copy(self) -> bool:
        return bool(self._unsaved) and self.lane.is_up and self.lane.queued_bytes < WRITING_BYTES

    def save(self, keys: Iterable[PageKey]) -> None:
        wanted = (key for key in keys if self._sizes[key.rolling] and key not in self._saved)
        self._drop(self._unsaved.note((key for key in wanted if key not in self._unsaved), None))

    def use(self, keys: Iterable[PageKey]) -> None:
        """Those that the tier turns out to lack are saved again, which mends what an outage or an eviction left."""
        self._used.note((key for key in keys if self._sizes[key.rolling]), None)

    def note_saved(self, keys: Iterable[PageKey]) -> None:
        self._saved.note(keys, None)

    def note_missing(self, chain: Chain, first: int) -> None:
        """The tier may lack any of the chain's pages from place `first` on."""
        for rolling in range(len(self._pools)):
            for key in chain.keys(range(first, chain.end), bool(rolling)):
                self._saved.pop(key, None)

    def forget(self) -> None:
        """The pool has forgotten its names."""
        self._unsaved.clear()
        self._used.clear()
        self._saved.clear()
        self._touch = None

    def advance(self, pages: StoredPages, read: ReadPages, now: float) -> None:
        self._take_results()
        if not self.lane.is_up:
            return
        most = min(WRITING_BYTES, self.lane.queued_bytes + _TURN_BYTES)
        while self._unsaved and self.lane.queued_bytes < most:
            rolling = next(iter(self._unsaved)).rolling
            if batch := self._next_batch(rolling):
                write = partial(pages.write, list(batch), read(tuple(batch.values()), rolling))
                self._writes.append((self.lane.submit(write, len(batch) * self._sizes[rolling], now), len(batch)))
                self.note_saved(batch)
        if self._used and not self._touch and (keys := self._next_touch()):
            self._touch = self.lane.submit(partial(pages.touch, keys), 0, now)

    def _take_results(self) -> None:
        while self._writes and self._writes[0][0].is_over:
            job, count = self._writes.popleft()
            if job.result is None:
                self._drop(count)
                self._saved.clear()
            else:
                self._counters[f"kv_{self._tier}_written_bytes"] += job.result
        if self._touch and self._touch.is_over:
            missing, self._touch = self._touch.result or [], None
            for key in missing:
                self._saved.pop(key, None)
            self.save(reversed(missing))

    def _next_batch(self, rolling: bool) -> dict[PageKey, int]:
        """The oldest of one kind, with their places in the pool."""
        pool, most = self._pools[rolling], min(_BATCH_KEYS, max(1, BATCH_BYTES // self._sizes[rolling]))
        batch: dict[PageKey, int] = {}
        while self._unsaved and len(batch) < most and next(iter(self._unsaved)).rolling == rolling:
            key, _ = self._unsaved.popitem(last=False)
            if (page := pool.named(key.name)) is None:
                self._drop(1)
            elif pool.is_sealed(page):  # or the name has moved to a page that is still being written
                batch[key] = page
        return batch

    def _next_touch(self) -> list[PageKey]:
        """A prompt's end must be written first, or it would count as more recent than its start."""
        keys = list(takewhile(lambda key: key not in self._unsaved, islice(self._used, _BATCH_KEYS)))
        for key in keys:
            del self._used[key]
        return keys

    def _drop(self, pages: int) -> None:
        if pages:
            self._counters[f"kv_{self._tier}_dropped_pages"] += pages
