"""The host tier: records in this process's memory. One thread makes all its calls."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from disagg.tiers.interface import Parts


class MemoryStore:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.records: OrderedDict[str, bytes] = OrderedDict()  # least recently used first

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [key in self.records for key in keys]

    def get(self, keys: Sequence[str], most: int) -> list[bytes | None]:
        return [record and record[:most] for record in map(self.records.get, keys)]

    def put(self, records: Mapping[str, Parts]) -> None:
        self.drop(list(records))
        for key, parts in records.items():
            self.used += sum(map(len, parts))
            while self.used > self.capacity:
                self.used -= len(self.records.popitem(last=False)[1])
            self.records[key] = b"".join(parts)

    def touch(self, keys: Sequence[str]) -> list[bool]:
        for key in filter(self.records.__contains__, keys):
            self.records.move_to_end(key)
        return self.has(keys)

    def drop(self, keys: Sequence[str]) -> None:
        self.used -= sum(len(self.records.pop(key, b"")) for key in keys)
