"""Gives sequences their pages, and decides who writes each missing one: a sequence here, or another worker."""

from dataclasses import dataclass
from itertools import count

from engine.cache.pages import PagePool
from engine.limits import Limits
from engine.schedule.sequence import BlockTable, Sequence


@dataclass(eq=False)
class KvTransfer:
    """Missing pages that another worker sends. It lasts while any block table waits for one of them."""

    id: int
    seq: Sequence  # the first to miss them
    first: int  # the place of the next page to arrive in the sequence's chain
    pages: list[int]  # those still awaited


class PrefixCache:
    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.transfers: dict[int, KvTransfer] = {}
        self.transfer_threshold: int | None = None  # the fewest missing tokens worth it; None if nobody could send them
        self.page_size = limits.page_size
        self._limits = limits
        self._writers: dict[int, BlockTable | KvTransfer] = {}
        self._transfer_ids = count()

    def reserve(self, seq: Sequence, row: int, spare: int) -> BlockTable | None:
        """Pages for the sequence's whole token list and its first drafts, if that leaves `spare` available."""
        names = seq.page_names(0, seq.first_output // self.page_size, self.page_size)
        found = self.pool.find(names)
        first_drafts = 1 + self._limits.drafts if seq.samples and self._limits.drafts else 0
        missing = self._limits.pages_for(seq.bootstrap_end + first_drafts) - len(found)
        if missing + sum(not self.pool.is_held(page) for page in found) + spare > self.pool.available:
            return None
        self.pool.hold(found)
        pages = found + self.pool.allocate(missing)
        for index in range(len(found), len(names)):
            self.pool.promise(pages[index], names[index], after=pages[index - 1] if index else None)
        return BlockTable(seq, row, pages, shared=len(names), found=len(found))

    def release(self, table: BlockTable) -> None:
        for page in table.pages[table.sealed : table.shared]:
            if self._writers.get(page) is table:
                del self._writers[page]
        self.pool.release(table.pages)
        for transfer in list(self.transfers.values()):
            while transfer.pages and not self.pool.is_held(transfer.pages[-1]):
                del self._writers[transfer.pages.pop()]
            assert not transfer.pages or self.pool.is_held(transfer.pages[0]), "a transfer would write to a freed page"
            if not transfer.pages:
                del self.transfers[transfer.id]

    def catch_up(self, table: BlockTable) -> bool:
        """Skip the pages that others have completed. False while the next is still another's to write."""
        while table.sealed < table.shared and self.pool.is_sealed(table.pages[table.sealed]):
            table.sealed += 1
            table.planned = table.sealed * self.page_size
        if table.sealed >= table.shared:
            return True
        if table.pages[table.sealed] not in self._writers:
            self._claim(table)
        return self._writers[table.pages[table.sealed]] is table

    def seal(self, table: BlockTable, positions: int) -> None:
        """The block table's KV is final up to `positions`."""
        while (table.sealed + 1) * self.page_size <= positions:
            page = table.pages[table.sealed]
            names = [] if table.mixed else table.seq.page_names(table.sealed, table.sealed + 1, self.page_size)
            self.pool.seal(page, *names)
            self._writers.pop(page, None)
            table.sealed += 1

    def filled(self, transfer: KvTransfer, pages: int) -> None:
        """The transfer's next `pages` pages have been written."""
        for page in transfer.pages[:pages]:
            self.pool.seal(page)
            del self._writers[page]
        transfer.first, transfer.pages = transfer.first + pages, transfer.pages[pages:]
        if not transfer.pages:
            del self.transfers[transfer.id]

    def abandon(self, transfer: KvTransfer) -> None:
        """The rest will not come. Whoever waits for it claims it again."""
        for page in self.transfers.pop(transfer.id).pages:
            del self._writers[page]

    def _claim(self, table: BlockTable) -> None:
        seq, threshold = table.seq, self.transfer_threshold
        borrows = table.sealed < seq.pages_on_offer
        pages = table.pages[table.sealed : min(table.shared, seq.pages_on_offer) if borrows else table.shared]
        writer: BlockTable | KvTransfer = table
        if borrows or (threshold is not None and len(seq.tokens) - table.planned >= threshold and seq.may_fetch):
            transfer = writer = KvTransfer(next(self._transfer_ids), seq, table.sealed, pages)
            self.transfers[transfer.id] = transfer
        assert not any(page in self._writers or self.pool.is_sealed(page) for page in pages)
        self._writers.update(dict.fromkeys(pages, writer))
