"""The pages of one identity in a store. These calls block, so they are jobs for a tier's threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from disagg.tiers import page_format
from disagg.tiers.interface import Store
from engine.schedule.tier_requests import PageKey

_LOOKUP_KEYS = 256  # asked for at a time


class Chain(NamedTuple):
    """The pages of a sequence from place `first` on."""

    first: int
    names: list[bytes]

    @property
    def end(self) -> int:
        return self.first + len(self.names)

    def keys(self, places: range, rolling: bool = False) -> list[PageKey]:
        return [PageKey(self.names[index - self.first], rolling) for index in places if self.first <= index < self.end]


class Found(NamedTuple):
    end: int  # the last place from which a sequence can go on
    kv_end: int  # further, if rolling pages are missing there


class Fetched(NamedTuple):
    pages: int  # the leading ones that were there and whole
    payload: memoryview  # as for `Payloads.write`
    damage: str = ""


@dataclass(frozen=True)
class StoredPages:
    store: Store
    identity: str
    sizes: tuple[int, int]  # of a KV page and a rolling page. Those of no bytes are not stored.
    needed: Callable[[int], range]  # the rolling pages that it takes to go on after so many KV pages
    generation: int = 0  # pages of another are out of reach

    def find(self, chain: Chain) -> Found:
        kv_end = chain.first if self.sizes[0] else chain.end
        while kv_end < chain.end:
            there = self.store.has(self._keys(chain.keys(range(kv_end, kv_end + _LOOKUP_KEYS))))
            kv_end += [*there, False].index(False)
            if not all(there):
                break
        if not self.sizes[1] or kv_end == chain.first:
            return Found(kv_end, kv_end)
        there = self.store.has(self._keys(chain.keys(range(chain.first, kv_end), rolling=True)))
        end = whole_from = 0
        for place, is_there in enumerate(there, chain.first + 1):
            whole_from = whole_from if is_there else place
            end = place if self.needed(place).start >= whole_from else end
        return Found(end, kv_end)

    def read(self, chain: Chain, places: range) -> Fetched:
        """Some pages of a restore that ends with the chain, as far as they pass every check."""
        needed, stop, damage = self.needed(chain.end), places.stop, ""
        runs: list[tuple[int, list[memoryview]]] = []
        for rolling, start in ((False, places.start), (True, max(places.start, needed.start))):
            if self.sizes[rolling] and start < stop:
                runs.append((start, pages := []))
                try:
                    for page in self._checked(chain.keys(range(start, stop), rolling)):
                        pages.append(page)
                except page_format.Damaged as error:
                    damage = str(error)
                stop = start + len(pages)
        if damage:  # the rest may be no better, and what stayed in the store would never be written again
            rest = chain.keys(range(stop, chain.end)) + chain.keys(range(max(stop, needed.start), chain.end), True)
            with suppress(OSError):
                self.store.drop(self._keys(rest))
        payload = bytearray().join(page for start, pages in runs for page in pages[: max(0, stop - start)])
        return Fetched(stop - places.start, memoryview(payload), damage)

    def write(self, keys: list[PageKey], data: memoryview) -> int:
        """Pages of one kind, but for those that are there already. Gives the bytes written."""
        size, store_keys = self.sizes[keys[0].rolling], self._keys(keys)
        missing = [index for index, is_there in enumerate(self.store.touch(store_keys)) if not is_there]
        records = {
            store_keys[index]: page_format.encode(self.identity, keys[index], data[index * size : (index + 1) * size])
            for index in missing[: self.store.capacity // (page_format.OVERHEAD + size)]
        }
        if records:
            self.store.put(records)
        return len(records) * size

    def touch(self, keys: list[PageKey]) -> list[PageKey]:
        """Gives those that are missing."""
        return [key for key, is_there in zip(keys, self.store.touch(self._keys(keys)), strict=True) if not is_there]

    def _checked(self, keys: list[PageKey]) -> Iterator[memoryview]:
        size = self.sizes[keys[0].rolling]
        for key, record in zip(keys, self.store.get(self._keys(keys), page_format.OVERHEAD + size + 1), strict=True):
            if record is None:
                return
            yield page_format.decode(record, self.identity, key, size)

    def _keys(self, keys: Sequence[PageKey]) -> list[str]:
        return [page_format.store_key(key, self.sizes[key.rolling], self.generation) for key in keys]
