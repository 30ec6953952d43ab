"""Rolling pages: what a sequence needs, beside its KV pages, to go on from a position. Their number does not grow.

Rolling page i has the name of KV page i. It holds the windowed layers' KV of that page, or a snapshot of the recurrent
state at its end. So a sequence needs a window's last pages, or one snapshot, and lets go of what lies behind.
"""

from engine.cache.pages import PagePool
from engine.limits import Limits
from engine.schedule.plan import Mapping
from engine.schedule.sequence import BlockTable

# Stops that nobody has asked for bound what a first branch repeats. They are this far apart, or so many windows.
STOP_TOKENS, _STOP_WINDOWS = 2048, 8


class RollingPages:
    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.rolling_pages)
        # Block tables that do not decode yet, and how many pages each can count on. They cannot take any from a
        # younger row, as a decoding one does, because that row is planned before them.
        self.quotas: dict[BlockTable, int] = {}
        self._limits, self._page_size, self._window = limits, limits.page_size, limits.window
        self._depth = limits.pages_for(limits.window - 1) if limits.window else 1
        self._period = limits.pages_for(max(STOP_TOKENS, _STOP_WINDOWS * limits.window))

    @property
    def room(self) -> int:
        """Pages that are neither held nor owed."""
        return self.pool.available - sum(map(self._owed, self.quotas))

    def needed(self, pages: int) -> range:
        """The places in the chain of those that it takes to go on after so many KV pages."""
        return range(max(0, pages - self._depth), pages)

    def longest_hit(self, names: list[bytes]) -> int:
        """The most leading pages after which a sequence can go on."""
        pages = len(names)
        while True:
            gaps = (index for index in reversed(self.needed(pages)) if self.pool.named(names[index]) is None)
            if (gap := next(gaps, None)) is None:
                return pages
            pages = gap

    def has_room_for(self, names: list[bytes], pages: int, spare: int) -> bool:
        """For a sequence of so many KV pages that goes on after `names`. Any but the oldest needs some to `spare`."""
        found = [self.pool.named(names[index]) for index in self.needed(len(names))]
        wanted = self._quota(len(names), pages) + self._limits.recurrent
        if spare and self._window:  # or admissions would leave no room to compute whole chunks
            wanted = max(wanted, len(found) + min(pages - len(names), self._limits.chunk_pages))
        return wanted - sum(map(self.pool.holders.__contains__, found)) + spare <= self.room

    def admit(self, table: BlockTable, sealed: int) -> None:
        self.quotas[table] = self._quota(sealed, len(table.pages))
        resumed = self.resume(table, sealed)
        assert resumed
        if self._limits.recurrent:
            (table.slot,) = self.pool.allocate(1)

    def resume(self, table: BlockTable, pages: int) -> bool:
        """Move on to the end of so many complete KV pages, if the cache has what that takes."""
        needed, missing = self.needed(pages), {}
        for index, name in zip(needed, table.seq.page_names(needed.start, pages, self._page_size), strict=True):
            if index not in table.rolling:
                if (page := self.pool.named(name)) is None:
                    return False
                missing[index] = page
        self.pool.hold(list(missing.values()))
        table.rolling = dict(sorted((table.rolling | missing).items()))
        table.sealed, table.planned = pages, pages * self._page_size
        table.rolling_mapped, table.rolling_end = needed.start, pages
        self.trim(table, table.planned)
        return True

    def expect(self, table: BlockTable, pages: int) -> bool:
        """Take blank pages for a transfer that ends after so many KV pages, if there is room."""
        places = [index for index in self.needed(pages) if index >= table.sealed]
        if fits := len(places) <= self._allowance(table):
            table.rolling.update(zip(places, self.pool.allocate(len(places)), strict=True))
        return fits

    def expect_nothing(self, table: BlockTable) -> None:
        self.pool.release([table.rolling.pop(index) for index in list(table.rolling) if index >= table.sealed])

    def prefill(self, table: BlockTable, end: int) -> int:
        """Take the pages that a chunk writes. Gives its end, which is earlier if they run out."""
        places = [index for index in self._ahead(table, end) if self._window or self.serves_a_stop(table, index)]
        if (allowed := self._allowance(table)) < len(places):
            end = places[allowed] * self._page_size + (0 if self._window else self._page_size - 1)
        self._take(table, places[:allowed], end)
        return end

    def lacks(self, table: BlockTable, reach: int) -> int:
        """How many pages a decode needs to write so far. A reply can end anywhere, so each boundary gets a snapshot."""
        return len(self._ahead(table, reach))

    def decode(self, table: BlockTable, reach: int) -> None:
        self._take(table, list(self._ahead(table, reach)), reach)

    def mapping(self, table: BlockTable) -> Mapping:
        start, table.rolling_mapped = table.rolling_mapped, table.rolling_end
        return Mapping(table.row, start, [table.rolling.get(index, -1) for index in range(start, table.rolling_end)])

    def seal(self, table: BlockTable, places: range) -> None:
        for index in filter(table.rolling.__contains__, places):
            names = [] if table.mixed else table.seq.page_names(index, index + 1, self._page_size)
            self.pool.seal(table.rolling[index], *names)

    def trim(self, table: BlockTable, position: int) -> None:
        """Let go of what is not needed at the last boundary up to `position`. The step in flight begins no earlier."""
        oldest = position // self._page_size - self._depth
        while table.rolling and (index := next(iter(table.rolling))) < oldest:
            page = table.rolling.pop(index)
            if self.serves_a_stop(table, index):
                self.pool.release([page])
            else:  # a reply's passing snapshots would soon have touched all of the pool's memory
                self.pool.demote(page, keep=bool(self._window))

    def release(self, table: BlockTable) -> None:
        self.quotas.pop(table, None)
        self.pool.release([*table.rolling.values(), *([table.slot] if self._limits.recurrent else [])])

    def serves_a_stop(self, table: BlockTable, index: int) -> bool:
        regular = (index // self._period + 1) * self._period
        return any(index < stop <= index + self._depth for stop in (regular, *table.stops))

    def _quota(self, sealed: int, pages: int) -> int:
        """Enough to go on from one place while a transfer brings the next."""
        enough = 2 * self._limits.pages_for(self._window) + 2
        return min(enough, pages - self.needed(sealed).start, self.pool.total - self._limits.recurrent)

    def _owed(self, table: BlockTable) -> int:
        return max(0, self.quotas[table] - len(table.rolling))

    def _allowance(self, table: BlockTable) -> int:
        return min(self._owed(table) + max(0, self.room), self.pool.available)

    def _ahead(self, table: BlockTable, reach: int) -> range:
        """The places, new to the block table, that the positions below `reach` write to."""
        return range(table.rolling_end, self._limits.pages_for(reach) if self._window else reach // self._page_size)

    def _take(self, table: BlockTable, places: list[int], reach: int) -> None:
        table.rolling.update(zip(places, self.pool.allocate(len(places)), strict=True))
        table.rolling_end += len(self._ahead(table, reach))
