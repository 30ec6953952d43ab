"""Gives sequences their pages, and decides who writes each missing one: a sequence here, or another worker."""

from dataclasses import dataclass
from itertools import count

from engine.cache.pages import PagePool
from engine.limits import Limits
from engine.schedule.rolling_cache import RollingCache
from engine.schedule.sequence import BlockTable, Sequence

_MOST_VAIN_WAITS = 2


@dataclass(eq=False)
class KvTransfer:
    """Missing pages that another worker sends. It lasts while any block table waits for one of them."""

    id: int
    seq: Sequence  # the first to miss them
    first: int  # the place of the next page to arrive in the sequence's chain
    pages: list[int]  # those still awaited

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class PrefixCache:
    """With rolling pages, a prefix is a hit only if those that follow from it are there too, or are going to be."""

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.rolling = RollingCache(limits) if limits.rolling_pages else None
        self.pools = [self.pool, self.rolling.pool] if self.rolling else [self.pool]
        self.transfers: dict[int, KvTransfer] = {}
        self.transfer_threshold: int | None = None  # the fewest missing tokens worth it; None if nobody could send them
        self.page_size = limits.page_size
        self._limits = limits
        self._writers: dict[int, BlockTable | KvTransfer] = {}
        self._transfer_ids = count()

    def reserve(self, seq: Sequence, row: int, spare: int) -> BlockTable | None:
        """Pages for the sequence's whole token list and its first drafts, if that leaves `spare` available."""
        names = seq.page_names(0, seq.first_output // self.page_size, self.page_size)
        found = shared = self.pool.find(names)
        sealed = 0
        if self.rolling:
            sealed, usable = self._usable(self.rolling, seq, shared, names)
            found = shared[:usable]
        first_drafts = 1 + self._limits.drafts if seq.samples and self._limits.drafts else 0
        missing = self._limits.pages_for(seq.bootstrap_end + first_drafts) - len(found)
        if missing + sum(not self.pool.is_held(page) for page in found) + spare > self.pool.available:
            return None
        if self.rolling and not self.rolling.has_room_for(names[:sealed], len(found) + missing, spare):
            return None
        self.pool.hold(found)
        pages = found + self.pool.allocate(missing)
        for index in range(len(found), len(names)):
            self.pool.promise(pages[index], names[index], after=pages[index - 1] if index else None)
        table = BlockTable(seq, row, pages, shared=len(names), found=len(found))
        if self.rolling:
            self._choose_stops(self.rolling, table, branch=len(shared))
            self.rolling.admit(table, sealed)
        return table

    def forget(self) -> None:
        for pool in self.pools:
            pool.forget()

    def release(self, table: BlockTable) -> None:
        for page in table.pages[table.sealed : table.shared]:
            if self._writers.get(page) is table:
                del self._writers[page]
        if self.rolling:  # a transfer writes to its first block table's rolling pages, so it cannot outlast that
            for transfer in [each for each in self.transfers.values() if each.seq is table.seq]:
                self.abandon(transfer)
            self.rolling.release(table)
        self.pool.release(table.pages)
        for transfer in list(self.transfers.values()):
            while transfer.pages and not self.pool.is_held(transfer.pages[-1]):
                del self._writers[transfer.pages.pop()]
            assert not transfer.pages or self.pool.is_held(transfer.pages[0]), "a transfer would write to a freed page"
            if not transfer.pages:
                del self.transfers[transfer.id]

    def catch_up(self, table: BlockTable) -> bool:
        """Skip the pages that others have completed. False while the next is still another's to write."""
        if self.rolling and table.sealed < table.shared and not self._follow(self.rolling, table):
            return False
        while table.sealed < table.shared and self.pool.is_sealed(table.pages[table.sealed]):
            table.sealed += 1
            table.planned = table.sealed * self.page_size
        if table.sealed >= table.shared:
            return True
        if table.pages[table.sealed] not in self._writers:
            self._claim(table)
        return self._writers[table.pages[table.sealed]] is table

    def stranded(self) -> BlockTable | None:
        """A block table whose KV pages others have written, but which can never go on from them."""
        assert self.rolling
        for table in self.rolling.quotas:
            if table.sealed < table.shared and not self._follow(self.rolling, table):
                complete = self._complete(table)
                if complete == table.shared or table.pages[complete] not in self._writers:
                    return table
        return None

    def seal(self, table: BlockTable, positions: int) -> None:
        """The block table's KV is final up to `positions`."""
        while (table.sealed + 1) * self.page_size <= positions:
            page = table.pages[table.sealed]
            names = [] if table.mixed else table.seq.page_names(table.sealed, table.sealed + 1, self.page_size)
            self.pool.seal(page, *names)
            self._writers.pop(page, None)
            if self.rolling:
                self.rolling.seal(table, table.sealed)
            table.sealed += 1
            if self.rolling and table.sealed in table.stops:
                self._hand_over(self.rolling)

    def filled(self, transfer: KvTransfer, pages: int) -> None:
        """The transfer's next `pages` pages have been written."""
        for index, page in enumerate(transfer.pages[:pages], transfer.first):
            self.pool.seal(page)
            del self._writers[page]
            if self.rolling and transfer.seq.table:
                self.rolling.seal(transfer.seq.table, index)
        transfer.first, transfer.pages = transfer.first + pages, transfer.pages[pages:]
        if not transfer.pages:
            del self.transfers[transfer.id]
            if self.rolling:
                self._hand_over(self.rolling)

    def abandon(self, transfer: KvTransfer) -> None:
        """The rest will not come. Whoever waits for it claims it again."""
        for page in self.transfers.pop(transfer.id).pages:
            del self._writers[page]
        if self.rolling and transfer.seq.table:
            self.rolling.expect_nothing(transfer.seq.table)

    def _claim(self, table: BlockTable) -> None:
        pages, writer = table.pages[table.sealed : table.shared], self._transfer_for(table)
        if writer:
            pages, self.transfers[writer.id] = writer.pages, writer
        assert not any(page in self._writers or self.pool.is_sealed(page) for page in pages)
        self._writers.update(dict.fromkeys(pages, writer or table))

    def _transfer_for(self, table: BlockTable) -> KvTransfer | None:
        seq, threshold, end = table.seq, self.transfer_threshold, table.shared
        if table.sealed < seq.pages_on_offer:
            end = min(end, seq.pages_on_offer)
        elif threshold is None or len(seq.tokens) - table.planned < threshold or not seq.may_fetch:
            return None
        elif self.rolling:  # a transfer brings only the rolling pages of its end
            if table.found < table.sealed == end - 1:  # not worth a second transfer
                return None
            end = min(stop for stop in table.stops if stop > table.sealed)
        if self.rolling and not self.rolling.expect(table, end):
            return None
        return KvTransfer(next(self._transfer_ids), seq, table.sealed, table.pages[table.sealed : end])

    def _usable(self, rolling: RollingCache, seq: Sequence, pages: list[int], names: list[bytes]) -> tuple[int, int]:
        """After how many of the `pages` found a sequence can go on now, and after how many if it waits."""
        complete = sum(map(self.pool.is_sealed, pages))
        now = rolling.longest_hit(names[:complete])
        promised = range(len(pages), complete, -1) if seq.vain_waits < _MOST_VAIN_WAITS else ()
        return now, next((count for count in promised if self._can_stop(pages[count - 1], count)), now)

    def _can_stop(self, page: int, count: int) -> bool:
        """Whether the writer of a promised page, the last of `count`, can still leave what it takes to go on."""
        writer = self._writers.get(page)
        if isinstance(writer, KvTransfer):
            return writer.end == count
        return (
            not (writer and self._limits.recurrent) or count in writer.stops or writer.planned < count * self.page_size
        )

    def _choose_stops(self, rolling: RollingCache, table: BlockTable, branch: int) -> None:
        """Where it starts, where it leaves what others have computed, and where its next turn will leave it."""
        seq, size = table.seq, self.page_size
        table.stops = {table.found, branch, table.shared}
        if not seq.keeps_pages:
            table.stops |= {(seq.bootstrap_end - back) // size for back in (0, self._limits.margin)}
        if table.found and not self.pool.is_sealed(table.pages[table.found - 1]):
            for other in rolling.quotas:  # any that holds a page may come to write it
                for stop in other.stops | table.stops:
                    if 0 < stop <= min(table.found, other.shared) and other.pages[stop - 1] == table.pages[stop - 1]:
                        other.stops.add(stop)
                        table.stops.add(stop)

    def _complete(self, table: BlockTable) -> int:
        """How many of its leading pages are sealed."""
        unsealed = (index for index in range(table.sealed, table.shared) if not self.pool.is_sealed(table.pages[index]))
        return next(unsealed, table.shared)

    def _follow(self, rolling: RollingCache, table: BlockTable) -> bool:
        """Move past the pages that others have completed. False if it lacks the rolling pages for that."""
        complete = self._complete(table)
        if complete == table.sealed:
            return True
        is_arriving = complete < table.shared and isinstance(self._writers.get(table.pages[complete]), KvTransfer)
        return not is_arriving and rolling.resume(table, complete)

    def _hand_over(self, rolling: RollingCache) -> None:
        """Those who wait take their rolling pages while the writer still holds them."""
        for table in rolling.quotas:
            if table.sealed < table.shared:
                self._follow(rolling, table)
