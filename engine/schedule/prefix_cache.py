"""Gives leases their pages, and decides who writes each missing one: a lease here, or a fill from elsewhere."""

from dataclasses import dataclass
from itertools import count

from engine.cache.pages import PagePool
from engine.limits import Limits
from engine.schedule.sequence import Job, Lease


@dataclass(eq=False)
class Fill:
    """Missing pages that another worker sends. It lasts while any lease waits for one of them."""

    id: int
    job: Job  # the first to miss them
    first: int  # the place of the next page to arrive in the job's chain
    pages: list[int]  # those still awaited


class PrefixCache:
    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.fills: dict[int, Fill] = {}
        self.fill_threshold: int | None = None  # the fewest missing tokens worth a fill; None if nobody could send it
        self.page_size = limits.page_size
        self._limits = limits
        self._writers: dict[int, Lease | Fill] = {}
        self._fill_ids = count()

    def reserve(self, job: Job, row: int, spare: int) -> Lease | None:
        """Pages for the job's whole token list and its first drafts, if that leaves `spare` available."""
        names = job.page_names(0, job.first_output // self.page_size, self.page_size)
        found = self.pool.find(names)
        first_drafts = 1 + self._limits.drafts if job.samples and self._limits.drafts else 0
        missing = self._limits.pages_for(job.bootstrap_end + first_drafts) - len(found)
        if missing + sum(not self.pool.is_held(page) for page in found) + spare > self.pool.available:
            return None
        self.pool.hold(found)
        pages = found + self.pool.allocate(missing)
        for index in range(len(found), len(names)):
            self.pool.promise(pages[index], names[index], after=pages[index - 1] if index else None)
        return Lease(job, row, pages, shared=len(names), found=len(found))

    def release(self, lease: Lease) -> None:
        for page in lease.pages[lease.sealed : lease.shared]:
            if self._writers.get(page) is lease:
                del self._writers[page]
        self.pool.release(lease.pages)
        for fill in list(self.fills.values()):
            while fill.pages and not self.pool.is_held(fill.pages[-1]):
                del self._writers[fill.pages.pop()]
            assert not fill.pages or self.pool.is_held(fill.pages[0]), "a fill would write to a freed page"
            if not fill.pages:
                del self.fills[fill.id]

    def catch_up(self, lease: Lease) -> bool:
        """Skip the pages that others have completed. False while the next is still another's to write."""
        while lease.sealed < lease.shared and self.pool.is_sealed(lease.pages[lease.sealed]):
            lease.sealed += 1
            lease.planned = lease.sealed * self.page_size
        if lease.sealed >= lease.shared:
            return True
        if lease.pages[lease.sealed] not in self._writers:
            self._claim(lease)
        return self._writers[lease.pages[lease.sealed]] is lease

    def seal(self, lease: Lease, positions: int) -> None:
        """The lease's KV is final up to `positions`."""
        while (lease.sealed + 1) * self.page_size <= positions:
            page = lease.pages[lease.sealed]
            names = [] if lease.mixed else lease.job.page_names(lease.sealed, lease.sealed + 1, self.page_size)
            self.pool.seal(page, *names)
            self._writers.pop(page, None)
            lease.sealed += 1

    def filled(self, fill: Fill, pages: int) -> None:
        """The fill's next `pages` pages have been written."""
        for page in fill.pages[:pages]:
            self.pool.seal(page)
            del self._writers[page]
        fill.first, fill.pages = fill.first + pages, fill.pages[pages:]
        if not fill.pages:
            del self.fills[fill.id]

    def abandon(self, fill: Fill) -> None:
        """The rest will not come. Whoever waits for it claims it again."""
        for page in self.fills.pop(fill.id).pages:
            del self._writers[page]

    def _claim(self, lease: Lease) -> None:
        job, threshold = lease.job, self.fill_threshold
        borrows = lease.sealed < job.pages_on_offer
        pages = lease.pages[lease.sealed : min(lease.shared, job.pages_on_offer) if borrows else lease.shared]
        writer: Lease | Fill = lease
        if borrows or (threshold is not None and len(job.tokens) - lease.planned >= threshold and job.may_fetch):
            fill = writer = Fill(next(self._fill_ids), job, lease.sealed, pages)
            self.fills[fill.id] = fill
        assert not any(page in self._writers or self.pool.is_sealed(page) for page in pages)
        self._writers.update(dict.fromkeys(pages, writer))
