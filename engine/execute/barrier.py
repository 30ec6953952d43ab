"""The write-after-read barrier: nothing rewrites a row or a page table that a step in flight still reads."""

from collections import Counter

from engine.device.interface import Device, Event, Stream


class Barrier:
    def __init__(self, device: Device, counters: Counter[str]) -> None:
        self._device, self._counters = device, counters
        self._shared_read_done: Event | None = None
        self._launched = False

    def arm(self, shared_read_done: Event | None) -> None:
        """A step was launched, and its last reader recorded this."""
        self._shared_read_done, self._launched = shared_read_done, True

    def hold(self, writer: Stream) -> None:
        """Make `writer` wait for the last step's reads. The host does not wait."""
        if not self._launched:
            return
        self._launched = False
        event = self._shared_read_done or self._device.forward_stream.record()
        if self._shared_read_done is None or not event.wait(0):
            writer.wait(event)
            self._counters["war_barrier_event" if self._shared_read_done else "war_barrier_fence"] += 1
