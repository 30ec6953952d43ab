"""What has been done to the fleet, and so what may have happened to a request while it was open."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Version(NamedTuple):
    label: str
    checkpoint: int
    in_place: bool = False  # requests that were decoding kept the KV of the weights before


class Timeline(Generic[T]):
    """While a value is being changed, a request may meet the old or the new. One thread writes, and any may read."""

    def __init__(self, first: T) -> None:
        self.values = [first]
        self._changed_at: list[float] = []

    @contextmanager
    def changing(self, value: T) -> Iterator[None]:
        self.values.append(value)
        yield
        self._changed_at.append(time.monotonic())

    def since(self, moment: float) -> list[T]:
        return self.values[sum(each < moment for each in self._changed_at) :]


@dataclass(frozen=True)
class Window:
    """The life of one request."""

    versions: list[Version]  # that may have served it, oldest first
    adapters: list[str | None]  # the contents that its adapter's name stood for: "" is the base model, and None nothing
    may_abort: bool = False
    may_break: bool = False  # a router was down


class History:
    def __init__(self, adapters: Iterable[str]) -> None:
        self.versions = Timeline(Version("default", 0))
        self.adapters = {name: Timeline[str | None](None if name else "") for name in ("", *adapters)}
        self.aborts, self.outages = Timeline(None), Timeline(None)

    def since(self, moment: float, adapter: str) -> Window:
        happened = (len(each.since(moment)) > 1 for each in (self.aborts, self.outages))
        return Window(self.versions.since(moment), self.adapters[adapter].since(moment), *happened)
