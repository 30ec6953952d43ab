"""The prefix cache of a model with rolling pages: a prefix is a hit only if those at its end exist, or are going to."""

from bisect import bisect_left

from engine.limits import Limits
from engine.schedule.prefix_cache import KvTransfer, PrefixCache
from engine.schedule.rolling_pages import RollingPages
from engine.schedule.sequence import BlockTable, Sequence
from engine.schedule.tier_requests import PageKey

_MOST_VAIN_WAITS = 2


class RollingPrefixCache(PrefixCache):
    """A transfer writes to the rolling pages of the block table that asked for it, and brings only those of its end."""

    rolling: RollingPages

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.rolling = RollingPages(limits)
        self.pools.append(self.rolling.pool)

    def reserve(self, seq: Sequence, row: int, spare: int) -> BlockTable | None:
        found = self.pool.find(names := self._names(seq))
        complete = self._complete(found, 0, len(found))
        ready = self.rolling.longest_hit(names[:complete])
        promised = range(len(found), complete, -1) if seq.vain_waits < _MOST_VAIN_WAITS else ()
        usable = next((count for count in promised if self._can_stop(found[count - 1], count)), ready)
        if not self.rolling.has_room_for(names[:ready], self._length(seq), spare):
            return None
        if table := self._reserve(seq, row, spare, names, found[:usable]):
            self._choose_stops(table, branch=len(found))
            self.rolling.admit(table, ready)
        return table

    def release(self, table: BlockTable) -> None:
        for transfer in [each for each in self._arriving() if each.seq is table.seq]:
            self.abandon(transfer)
        if self.tiers:
            ends = [stop for stop in table.stops if stop <= table.sealed]
            places = {*table.rolling, *(index for end in ends for index in self.rolling.needed(end))}
            keys = self._rolling_keys(table, [index for index in sorted(places) if index < table.sealed])
            self.tiers.used += [key for key in keys if self.rolling.pool.named(key.name) is not None]
            self.tiers.sealed += self._rolling_keys(table, [index for index in table.rolling if index < table.sealed])
        self.rolling.release(table)
        super().release(table)

    def catch_up(self, table: BlockTable) -> bool:
        return self._follow(table) and super().catch_up(table)

    def stranded(self) -> list[BlockTable]:
        def has_writer(table: BlockTable) -> bool:
            complete = self._complete(table.pages, table.sealed, table.shared)
            return complete < table.shared and table.pages[complete] in self._writers

        return [table for table in self.rolling.quotas if not (self._follow(table) or has_writer(table))]

    def seal(self, table: BlockTable, positions: int) -> None:
        first = table.sealed
        super().seal(table, positions)
        self._seal_rolling(table, range(first, table.sealed))
        if any(first < stop <= table.sealed for stop in table.stops):
            self._hand_over()

    def filled(self, transfer: KvTransfer, pages: int) -> None:
        assert transfer.seq.table
        self._seal_rolling(transfer.seq.table, range(transfer.first, transfer.first + pages))
        super().filled(transfer, pages)
        if not transfer.pages:
            self._hand_over()

    def abandon(self, transfer: KvTransfer) -> None:
        super().abandon(transfer)
        if transfer.seq.table:
            self.rolling.expect_nothing(transfer.seq.table)

    def _seal_rolling(self, table: BlockTable, places: range) -> None:
        """The tiers get those of its stops now, and those of its end when it is released."""
        self.rolling.seal(table, places)
        if self.tiers:
            kept = [index for index in places if index in table.rolling and self.rolling.serves_a_stop(table, index)]
            self.tiers.sealed += self._rolling_keys(table, kept)

    def _rolling_keys(self, table: BlockTable, places: list[int]) -> list[PageKey]:
        return [key for index in places for key in self._keys(table, range(index, index + 1), rolling=True)]

    def _can_restore(self, table: BlockTable, end: int) -> bool:
        return super()._can_restore(table, end) and self.rolling.expect(table, end)

    def _transfer_end(self, table: BlockTable) -> int | None:
        if (end := super()._transfer_end(table)) is None:
            return None
        if table.sealed >= table.seq.pages_on_offer:  # a lender has only the rolling pages at the end of its offer
            if table.found < table.sealed == end - 1:  # one page is not worth a second transfer
                return None
            end = min(stop for stop in table.stops if stop > table.sealed)
        return end if self.rolling.expect(table, end) else None

    def _can_stop(self, page: int, count: int) -> bool:
        """Whether the writer of a promised page, the last of `count`, can still leave what it takes to go on."""
        writer = self._writers.get(page)
        if isinstance(writer, KvTransfer):
            return writer.end == count
        if writer and self._limits.recurrent:
            return count in writer.stops or writer.planned < count * self.page_size
        return True

    def _choose_stops(self, table: BlockTable, branch: int) -> None:
        """Where it starts, where it leaves what others have computed, and where its next turn will leave it."""
        table.stops = {table.found, branch, table.shared}
        if not table.seq.keeps_pages:
            table.stops |= {(table.seq.bootstrap_end - back) // self.page_size for back in (0, self._limits.margin)}
        if table.found and not self.pool.is_sealed(table.pages[table.found - 1]):
            for other in self.rolling.quotas:  # any that holds a page may come to write it
                for stop in other.stops | table.stops:
                    if 0 < stop <= min(table.found, other.shared) and other.pages[stop - 1] == table.pages[stop - 1]:
                        other.stops.add(stop)
                        table.stops.add(stop)

    def _complete(self, pages: list[int], start: int, end: int) -> int:
        """The place of the first unsealed page from `start` on, or `end`."""
        return bisect_left(pages, True, start, end, key=lambda page: not self.pool.is_sealed(page))

    def _follow(self, table: BlockTable) -> bool:
        """Move past the pages that others have completed. False if it lacks the rolling pages for that."""
        if (complete := self._complete(table.pages, table.sealed, table.shared)) == table.sealed:
            return True
        is_arriving = complete < table.shared and isinstance(self._writers.get(table.pages[complete]), KvTransfer)
        return not is_arriving and self.rolling.resume(table, complete)

    def _hand_over(self) -> None:
        """Those who wait take their rolling pages while the writer still holds them."""
        for table in self.rolling.quotas:
            self._follow(table)
