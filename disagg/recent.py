from collections import OrderedDict
from collections.abc import Iterable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(OrderedDict[K, V]):
    """The latest keys to be noted, oldest first. With None for every value, it is a set."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most

    def note(self, keys: Iterable[K], value: V) -> int:
        """Gives how many of the oldest it has forgotten to make room."""
        for key in keys:
            self[key] = value
            self.move_to_end(key)
        for _ in range(excess := max(0, len(self) - self.most)):
            self.popitem(last=False)
        return excess
