"""The KV pool and the prefix cache: which pages are free, shared, complete or evictable."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def chain_start(identity: str, cache_salt: str) -> bytes:
    return hashlib.blake2b(f"{identity}/{cache_salt}".encode(), digest_size=16).digest()


def chain_next(previous: bytes, tokens: Sequence[int]) -> bytes:
    """A page's name covers the weights, the salt and every token up to its end."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A page can be promised under a name before it is complete, so that requests which miss it wait together.

    Only a sealed page is read, or outlives its holders. It is never written again.
    """

    def __init__(self, pages: int) -> None:
        self.total = pages
        self._free: list[int] = []
        self._untouched = 0  # pages from here on have never been used, and cost no memory yet
        self.holders: dict[int, int] = {}  # how many block tables hold each page that any does
        self._sealed: set[int] = set()
        self._parents: dict[int, int | None] = {}  # of each promised page: the one that it will be written after
        self._names: dict[int, bytes] = {}
        self._by_name: dict[bytes, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # sealed and not held, least recently used first

    @property
    def in_use(self) -> int:
        return len(self.holders)

    @property
    def cached(self) -> int:
        return len(self._evictable)

    @property
    def available(self) -> int:
        return self.total - self.in_use

    @property
    def blank(self) -> int:
        return len(self._free) + self.total - self._untouched

    def findable(self) -> list[tuple[bytes, int]]:
        """The sealed pages that have names."""
        return [(name, page) for name, page in self._by_name.items() if page in self._sealed]

    def is_held(self, page: int) -> bool:
        return page in self.holders

    def is_sealed(self, page: int) -> bool:
        return page in self._sealed

    def named(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def find(self, names: Sequence[bytes]) -> list[int]:
        """The pages for the longest prefix of `names`: sealed ones, then promised ones.

        Names move between equal pages, so a chain of names can cross between chains of pages. It is cut where that
        meets a promise, because writers rely on this: whoever holds an unsealed page also holds the one before it.
        """
        pages: list[int] = []
        for name in names:
            page, previous = self._by_name.get(name), pages[-1] if pages else None
            if page is None or (previous in self._parents if page in self._sealed else self._parents[page] != previous):
                break
            pages.append(page)
        return pages

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available
        pages = [self._take_blank() for _ in range(count)]
        self.hold(pages)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so a chain is evicted from its end, and what stays is still a prefix
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._sealed and page in self._names:
                self._evictable[page] = None
            else:
                self._recycle(page)

    def demote(self, page: int, keep: bool) -> None:
        """Release a page that nobody is likely to want. It is the first to be evicted or, unless `keep`, free."""
        self.release([page])
        if page in self._evictable:
            self._evictable.move_to_end(page, last=False)
            if not keep:
                self._recycle(page)

    def promise(self, page: int, name: bytes, after: int | None) -> None:
        """Say what a held page is going to contain."""
        self._name(page, name)
        self._parents[page] = after

    def seal(self, page: int, name: bytes | None = None) -> None:
        """A held page is complete. Without `name`, it keeps the one that it was promised under, if it still has it."""
        assert page in self.holders and page not in self._sealed
        if name:
            self._name(page, name)
        self._parents.pop(page, None)
        self._sealed.add(page)

    def forget(self) -> None:
        """Empty the cache. A page that is held stays with its holders, and nobody else will find it."""
        for page in list(self._evictable):
            self._recycle(page)
        self._names.clear()
        self._by_name.clear()

    def _name(self, page: int, name: bytes) -> None:
        """It replaces any other page of that name."""
        other = self._by_name.get(name, page)
        if other in self._evictable:
            self._recycle(other)
        self._names.pop(other, None)
        self._names[page], self._by_name[name] = name, page

    def _take_blank(self) -> int:
        if not self._free and self._untouched < self.total:
            self._untouched += 1
            return self._untouched - 1
        if not self._free:
            self._recycle(next(iter(self._evictable)))
        return self._free.pop()

    def _recycle(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._sealed.discard(page)
        self._parents.pop(page, None)
        if (name := self._names.pop(page, None)) is not None:
            del self._by_name[name]
        self._free.append(page)
