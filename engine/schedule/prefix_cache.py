"""Gives sequences their pages, and decides who writes each missing one: a sequence here, a tier or another worker."""

from dataclasses import dataclass
from itertools import count

from engine.cache.pages import PagePool
from engine.limits import Limits
from engine.schedule.expert_cache import ExpertCache
from engine.schedule.rolling_pages import RollingPages
from engine.schedule.sequence import BlockTable, Sequence
from engine.schedule.tier_requests import PageKey, TierRequests


@dataclass(eq=False)
class KvTransfer:
    """Missing pages that another worker or a tier sends. It lasts while any block table waits for one of them."""

    id: int
    seq: Sequence  # the first to miss them
    first: int  # the place of the next page to arrive in the sequence's chain
    pages: list[int]  # those still awaited
    tier: int | None = None

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class PrefixCache:
    rolling: RollingPages | None = None

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.pools = [self.pool]
        self.transfers: dict[int, KvTransfer] = {}  # from other workers
        self.restores: dict[int, KvTransfer] = {}  # from the tiers
        self.tiers: TierRequests | None = None
        self.transfer_threshold: int | None = None  # the fewest missing tokens worth it; None if nobody could send them
        self.page_size = limits.page_size
        self._limits = limits
        self._experts = ExpertCache(limits.page_size)
        self._writers: dict[int, BlockTable | KvTransfer] = {}
        self._transfer_ids = count()

    def reserve(self, seq: Sequence, row: int, spare: int) -> BlockTable | None:
        """Pages for the sequence's whole token list and its first drafts, if that leaves `spare` available."""
        names = self._names(seq)
        return self._reserve(seq, row, spare, names, self.pool.find(names))

    def awaits_experts(self, seq: Sequence, older: list[BlockTable]) -> bool:
        """Whether it could share more pages if it let those compute their routed experts first."""
        return self._experts.is_coming(seq, self._names_before_outputs(seq), older)

    def forget(self) -> None:
        for pool in self.pools:
            pool.forget()
        self._experts.forget()
        if self.tiers:
            self.tiers.flushes += 1
            del self.tiers.sealed[:], self.tiers.used[:]

    def release(self, table: BlockTable) -> None:
        for page in table.pages[table.sealed : table.shared]:
            if self._writers.get(page) is table:
                del self._writers[page]
        if self.tiers:
            self.tiers.end_lookup(table)
            self.tiers.used += self._keys(table, range(table.sealed))[::-1]
        self.pool.release(table.pages)
        for transfer in self._arriving():
            while transfer.pages and not self.pool.is_held(transfer.pages[-1]):
                del self._writers[transfer.pages.pop()]
            assert not transfer.pages or self.pool.is_held(transfer.pages[0]), "a transfer would write to a freed page"
            if not transfer.pages:
                self._close(transfer)

    def catch_up(self, table: BlockTable) -> bool:
        """Skip the pages that others have completed. False while the next is still another's to write."""
        while table.sealed < table.shared and self.pool.is_sealed(table.pages[table.sealed]):
            table.sealed += 1
            table.planned = table.sealed * self.page_size
        if table.sealed >= table.shared:
            return True
        if table.pages[table.sealed] not in self._writers:
            self._claim(table)
        return self._writers.get(table.pages[table.sealed]) is table

    def stranded(self) -> list[BlockTable]:
        """Those whose KV pages others have written, but which can never go on from them for lack of rolling pages."""
        return []

    def seal(self, table: BlockTable, positions: int) -> None:
        """The block table's KV is final up to `positions`."""
        while (table.sealed + 1) * self.page_size <= positions:
            page = table.pages[table.sealed]
            names = [] if table.mixed else table.seq.page_names(table.sealed, table.sealed + 1, self.page_size)
            self.pool.seal(page, *names)
            if table.experts:
                self._experts.seal(table.experts, table.sealed, *names)
            if self.tiers:
                self.tiers.sealed += map(PageKey, names)
            self._writers.pop(page, None)
            table.sealed += 1

    def filled(self, transfer: KvTransfer, pages: int) -> None:
        """The transfer's next `pages` pages have been written."""
        for page in transfer.pages[:pages]:
            self.pool.seal(page)
            del self._writers[page]
        if self.tiers:
            names = transfer.seq.page_names(transfer.first, transfer.first + pages, self.page_size)
            self.tiers.sealed += map(PageKey, names)
        transfer.first += pages
        del transfer.pages[:pages]
        if not transfer.pages:
            self._close(transfer)

    def abandon(self, transfer: KvTransfer) -> None:
        """The rest will not come. Whoever waits for it claims it again."""
        self._close(transfer)
        for page in transfer.pages:
            del self._writers[page]

    def _arriving(self) -> list[KvTransfer]:
        return [*self.transfers.values(), *self.restores.values()]

    def _close(self, transfer: KvTransfer) -> None:
        del (self.transfers if transfer.tier is None else self.restores)[transfer.id]

    def _keys(self, table: BlockTable, places: range, rolling: bool = False) -> list[PageKey]:
        names = [] if table.mixed else table.seq.page_names(places.start, places.stop, self.page_size)
        return [PageKey(name, rolling) for name in names]

    def _names(self, seq: Sequence) -> list[bytes]:
        """Of the pages that it can share."""
        names = self._names_before_outputs(seq)
        return names if seq.first_routed is None else self._experts.shareable(seq, names)

    def _names_before_outputs(self, seq: Sequence) -> list[bytes]:
        return seq.page_names(0, seq.first_output // self.page_size, self.page_size)

    def _length(self, seq: Sequence) -> int:
        first_drafts = 1 + self._limits.drafts if seq.samples and self._limits.drafts else 0
        return self._limits.pages_for(seq.bootstrap_end + first_drafts)

    def _reserve(self, seq: Sequence, row: int, spare: int, names: list[bytes], found: list[int]) -> BlockTable | None:
        missing = self._length(seq) - len(found)
        if missing + sum(not self.pool.is_held(page) for page in found) + spare > self.pool.available:
            return None
        self.pool.hold(found)
        pages = found + self.pool.allocate(missing)
        for index in range(len(found), len(names)):
            self.pool.promise(pages[index], names[index], after=pages[index - 1] if index else None)
        experts = None if seq.first_routed is None else self._experts.recall(seq, names)
        return BlockTable(seq, row, pages, shared=len(names), found=len(found), experts=experts)

    def _claim(self, table: BlockTable) -> None:
        if self.tiers and self.tiers.can_look_up and table.stored is None and table.seq.may_restore:
            self.tiers.lookups.setdefault(table.pages[table.sealed], table)
            return
        offers = ((tier, end) for tier, end in enumerate(table.stored or ()) if self._can_restore(table, end))
        tier, end = next(offers, None) or (None, self._transfer_end(table))
        pages = table.pages[table.sealed : end or table.shared]
        writer: BlockTable | KvTransfer = table
        if end:
            transfer = writer = KvTransfer(next(self._transfer_ids), table.seq, table.sealed, pages, tier)
            (self.transfers if tier is None else self.restores)[transfer.id] = transfer
        assert not any(page in self._writers or self.pool.is_sealed(page) for page in pages)
        self._writers.update(dict.fromkeys(pages, writer))

    def _can_restore(self, table: BlockTable, end: int) -> bool:
        return end > table.sealed

    def _transfer_end(self, table: BlockTable) -> int | None:
        """Up to which page another worker is to send those that are missing. None if they are computed here."""
        seq, threshold = table.seq, self.transfer_threshold
        if table.sealed < seq.pages_on_offer:
            return min(table.shared, seq.pages_on_offer)
        is_worth_it = threshold is not None and len(seq.tokens) - table.planned >= threshold
        return table.shared if is_worth_it and seq.may_fetch else None
