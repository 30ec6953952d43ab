"""The bytes of a run of pages: its KV pages, then those of its rolling pages that the transfer's end needs."""

from collections.abc import Sequence
from typing import Protocol

from disagg.transfer.fabric import PoolPages
from engine.schedule.prefix_cache import KvTransfer, PrefixCache
from engine.schedule.sequence import BlockTable


class PageStore(Protocol):
    @property
    def page_bytes(self) -> int: ...

    @property
    def rolling_page_bytes(self) -> int: ...

    def read_pages(self, pages: Sequence[int], rolling: bool = False) -> memoryview: ...

    def write_pages(self, pages: Sequence[int], data: memoryview, rolling: bool = False) -> None: ...


class Payloads:
    """Pages are numbered by their place in the chain, and `end` is where their transfer ends."""

    def __init__(self, cache: PrefixCache, store: PageStore, nominal_bytes: tuple[int, int] | None = None) -> None:
        """A simulated KV page and rolling page stand for `nominal_bytes`."""
        self._cache, self._store = cache, store
        self._page_bytes, self._rolling_bytes = nominal_bytes or (store.page_bytes, store.rolling_page_bytes)

    def reach(self, first: int, end: int, size: int, in_strides: bool = False) -> int:
        """Where the pages from `first` on have filled `size` bytes. It is at least one further, and may pass `end`.

        `in_strides`, it grows with `first` by half as many pages at a time.
        """

        def after(start: int, page_bytes: int) -> int:
            pages = max(1, size // max(1, page_bytes))
            return start + pages - ((start + pages) % max(1, pages // 2) if in_strides else 0)

        reach = after(first, self._page_bytes)
        if rolling := self._cache.rolling:
            return min(reach, after(max(first, rolling.needed(end).start), self._page_bytes + self._rolling_bytes))
        return reach

    def size(self, places: range, end: int) -> int:
        return len(places) * self._store.page_bytes + len(self._rolling(places, end)) * self._store.rolling_page_bytes

    def has(self, table: BlockTable, places: range, end: int) -> bool:
        is_sealed = 0 <= places.start < places.stop <= table.sealed
        return is_sealed and all(index in table.rolling for index in self._rolling(places, end))

    def read(self, table: BlockTable, runs: list[range], end: int) -> list[memoryview]:
        """For runs that follow each other. Their KV pages leave the device in one copy."""
        first, size, payloads = runs[0].start, self._store.page_bytes, []
        data = self._store.read_pages(table.pages[first : runs[-1].stop]) if size else memoryview(b"")
        for places in runs:
            payload = data[(places.start - first) * size : (places.stop - first) * size]
            if rolling := [table.rolling[index] for index in self._rolling(places, end)]:
                payload = memoryview(b"".join([payload, self._store.read_pages(rolling, rolling=True)]))
            payloads.append(payload)
        return payloads

    def write(self, transfer: KvTransfer, count: int, payload: memoryview) -> None:
        """Take the transfer's next `count` pages, or as many as it still wants. The payload has their `size`."""
        wanted, size, table = transfer.pages[:count], self._store.page_bytes, transfer.seq.table
        if size:
            self._store.write_pages(wanted, payload[: len(wanted) * size])
        if table and (places := self._rolling(range(transfer.first, transfer.first + count), transfer.end)):
            self._store.write_pages([table.rolling[index] for index in places], payload[count * size :], rolling=True)
        self._cache.filled(transfer, len(wanted))

    def counts(self, places: range, end: int) -> tuple[int, int]:
        """How many pages of each kind have bytes there."""
        return len(places) if self._store.page_bytes else 0, len(self._rolling(places, end))

    def sources(self, table: BlockTable, places: range, end: int) -> PoolPages:
        """Those that `read` would take."""
        kv = table.pages[places.start : places.stop] if self._store.page_bytes else []
        return PoolPages(kv, [table.rolling[index] for index in self._rolling(places, end)])

    def targets(self, transfer: KvTransfer, count: int) -> PoolPages:
        """Those that `write` would fill."""
        kv, table = transfer.pages[:count] if self._store.page_bytes else [], transfer.seq.table
        places = self._rolling(range(transfer.first, transfer.first + count), transfer.end)
        return PoolPages(kv, [table.rolling[index] for index in places] if table else [])

    def _rolling(self, places: range, end: int) -> range:
        needed = self._cache.rolling.needed(end) if self._cache.rolling else range(0)
        return range(max(places.start, needed.start), min(places.stop, needed.stop))
