"""Which requests may start, given that only so many LoRA adapters fit in one step. No torch, clock or socket.

A request that finds every slot taken closes one to younger requests, which therefore empties. Meanwhile others pass it.
"""

from collections import Counter
from collections.abc import Container

from engine.schedule.sequence import Sequence

MOST_PASSED = 256  # requests that wait for an adapter or routed experts, and that one round of admission looks past


class AdapterSlots:
    def __init__(self, slots: int, opened: Container[str] | None) -> None:
        """`opened` has the adapters that this rank can compute with. Without it, it can with any."""
        self.wanted: Counter[str] = Counter()  # by so many sequences, whether they run or wait
        self.running: dict[str, list[Sequence]] = {}
        self._slots, self._opened = slots, opened
        self._blocked: set[str] = set()
        self._closed: set[str] = set()

    def add(self, seq: Sequence) -> None:
        if adapter := seq.params.adapter:
            self.wanted[adapter] += 1

    def remove(self, seq: Sequence) -> None:
        if adapter := seq.params.adapter:
            self.wanted[adapter] -= 1
            if not self.wanted[adapter]:
                del self.wanted[adapter]

    def start(self, seq: Sequence) -> None:
        if adapter := seq.params.adapter:
            self.running.setdefault(adapter, []).append(seq)

    def stop(self, seq: Sequence) -> None:
        if adapter := seq.params.adapter:
            self.running[adapter].remove(seq)
            if not self.running[adapter]:
                del self.running[adapter]

    def begin_round(self) -> None:
        if self._blocked:
            self._blocked, self._closed = set(), set()

    def admits(self, adapter: str) -> bool:
        """In a round, it is asked about the waiting requests from the oldest on."""
        if self._opened is not None and adapter not in self._opened:
            return False
        if adapter in self.running:
            return adapter not in self._closed
        if len(self.running) < self._slots and not self._blocked:
            return True
        if adapter not in self._blocked:
            self._blocked.add(adapter)
            if candidates := [each for each in self.running if each not in self._closed]:
                self._closed.add(min(candidates, key=self._youngest))
        return False

    def _youngest(self, adapter: str) -> tuple[int, str]:
        """A closed slot gets no younger request, so the choice stays with slots that are emptying."""
        return max(seq.priority for seq in self.running[adapter])
