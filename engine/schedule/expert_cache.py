"""Remembers which experts a page's tokens went to, by the page's name. No torch, clock or socket.

KV says nothing of that. So a request that asks for its experts takes a page from the cache, a tier or another worker
only if its rows are here, and computes the rest itself.
"""

from collections import OrderedDict

from engine.schedule.sequence import BlockTable, ExpertRows, Sequence

EXPERT_CACHE_BYTES = 256 << 20  #: Bytes of routed experts that a rank remembers for cached pages
_PAGE_BYTES = 256  # that Python spends on an entry


class ExpertCache:
    def __init__(self, page_size: int, capacity: int = EXPERT_CACHE_BYTES) -> None:
        self._page_size, self._capacity, self._room = page_size, capacity, capacity
        self._pages: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first

    def shareable(self, seq: Sequence, names: list[bytes]) -> list[bytes]:
        """Its leading `names`, up to the first page whose rows it needs and that are not here."""
        places = range(self._first_page(seq, len(names)), len(names))
        return names[: next((place for place in places if names[place] not in self._pages), len(names))]

    def is_coming(self, seq: Sequence, names: list[bytes], older: list[BlockTable]) -> bool:
        """Whether one of `older` is about to compute that page. Samples of one prompt then compute it only once."""
        place, size = len(self.shareable(seq, names)), self._page_size
        return place < len(names) and any(
            max(table.sealed, table.shared) <= place < table.seq.bootstrap_end // size
            and table.seq.page_names(place, place + 1, size) == [names[place]]
            for table in older
            if table.experts and not table.mixed
        )

    def recall(self, seq: Sequence, names: list[bytes]) -> ExpertRows:
        """What it starts with, given its `shareable` pages."""
        assert seq.first_routed is not None
        rows, size = ExpertRows(seq.first_routed), self._page_size
        for place in reversed(range(self._first_page(seq, len(names)), len(names))):  # a chain is evicted from its end
            self._pages.move_to_end(names[place])
            width = len(page := self._pages[names[place]]) // size
            rows.add_known(place * size, [page[at : at + width] for at in range(0, len(page), width)])
        return rows

    def seal(self, rows: ExpertRows, place: int, name: bytes | None = None) -> None:
        """Keep a complete page's rows, if it has a name and they were all computed here."""
        page = rows.take_computed(range(place * self._page_size, (place + 1) * self._page_size))
        if page and name and name not in self._pages:
            self._pages[name] = page
            self._room -= len(page) + _PAGE_BYTES
            while self._room < 0:
                self._room += len(self._pages.popitem(last=False)[1]) + _PAGE_BYTES

    def forget(self) -> None:
        self._pages.clear()
        self._room = self._capacity

    def _first_page(self, seq: Sequence, pages: int) -> int:
        return pages if (first := seq.first_routed) is None else first // self._page_size
