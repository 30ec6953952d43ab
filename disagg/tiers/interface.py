"""What a tier is made of: somewhere to keep bytes, and threads that wait for it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Literal, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
Parts = tuple[bytes, memoryview]  # of one record, which are not joined so that a store can spare the copy


class Store(Protocol):
    """Records under keys of 32 hexadecimal digits. Each call may block, and may raise OSError."""

    capacity: int  # bytes

    def has(self, keys: Sequence[str]) -> list[bool]: ...

    def get(self, keys: Sequence[str], most: int) -> Iterable[bytes | None]:
        """Each record, cut off after `most` bytes."""

    def put(self, records: Mapping[str, Parts]) -> None:
        """Evicts the least recently used to make room. The records together are within the capacity."""

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Use them, in this order. Gives what `has` would."""

    def drop(self, keys: Sequence[str]) -> None: ...


class Runner(Protocol):
    def submit(self, job: Callable[[], T], /) -> Future[T]:
        """Jobs run one at a time, in order, and not in the caller's time."""


class Tier(NamedTuple):
    name: Literal["host", "store"]
    store: Store
    reader: Runner
    writer: Runner
