"""Collects one rank's spans by wrapping its methods, so that a rank without a tracer runs none of this."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from engine.device.interface import Device, Event, Stream
from engine.trace.file import TraceFile

_WRITE_NANOSECONDS = 100_000_000  # between writes: about what a rank that is killed loses
_MOST_SPANS = 1 << 17  # not yet written; past that the oldest are dropped
_CLOSING_SECONDS = 0.5
_HOST = 1

Arguments = dict[str, int]
Span = tuple[int, str, int, int, Arguments | None]  # its track, name, start and end


class _StreamTrack:
    """A stream's spans lie between two events, and get their times once the device has passed both."""

    def __init__(self, number: int, name: str, stream: Stream) -> None:
        self.number, self.name, self._stream = number, name, stream
        self.queued: deque[tuple[str, Event, Event, Arguments | None]] = deque()
        self._latest, self._latest_time = stream.read_clock()
        stream.take_kernel_times()

    def take_finished(self) -> Iterator[Span]:
        while self.queued and self.queued[0][2].wait(0):
            name, start, end, arguments = self.queued.popleft()
            yield self.number, name, self._time_of(start), self._time_of(end), arguments

    def take_kernels(self) -> list[Span]:
        return [(self.number, name, start, end, None) for name, start, end in self._stream.take_kernel_times()]

    def _time_of(self, event: Event) -> int:
        """Counted from the event before, because a GPU gives a long interval coarsely."""
        self._latest_time += round(1e9 * event.seconds_since(self._latest))
        self._latest = event
        return self._latest_time


class Tracer:
    def __init__(self, path: str, most_bytes: int, rank: str, device: Device) -> None:
        self._tracks = {
            stream: _StreamTrack(number, f"{name} stream", stream)
            for number, (name, stream) in enumerate(
                [
                    ("forward", device.forward_stream),
                    ("schedule", device.schedule_stream),
                    ("copy", device.copy_stream),
                ],
                start=_HOST + 1,
            )
        }
        self._pid = os.getpid()
        names = [("process_name", _HOST, rank), ("thread_name", _HOST, "host")]
        names += [("thread_name", track.number, track.name) for track in self._tracks.values()]
        events = (
            {"ph": "M", "pid": self._pid, "tid": tid, "name": kind, "args": {"name": name}} for kind, tid, name in names
        )
        self._file = TraceFile(path, most_bytes, "".join(f",{json.dumps(event)}\n" for event in events))
        self._spans: deque[Span] = deque(maxlen=_MOST_SPANS)
        self._next_write = 0
        self.time_calls(self, "_write", "write trace")

    def time_calls(
        self, owner: object, method: str, name: str, describe: Callable[..., Arguments] | None = None
    ) -> None:
        """Make each call of the method a span of the host. `describe` gets the call's arguments."""
        function = getattr(owner, method)

        def timed(*arguments: Any, **named: Any) -> Any:
            described = describe(*arguments, **named) if describe else {}
            start, cpu_start = time.monotonic_ns(), time.thread_time_ns()
            try:
                return function(*arguments, **named)
            finally:
                described["cpu_us"] = (time.thread_time_ns() - cpu_start) // 1000
                self._spans.append((_HOST, name, start, time.monotonic_ns(), described))

        setattr(owner, method, timed)

    def time_waits(self, owner: object, method: str, name: str) -> None:
        """The same for a method in which the host has nothing to do. The trace is written on the way in."""
        self.time_calls(owner, method, name)
        wait = getattr(owner, method)

        def write_and_wait(*arguments: Any) -> Any:
            if (now := time.monotonic_ns()) >= self._next_write:
                self._next_write = now + _WRITE_NANOSECONDS
                self._write()
            return wait(*arguments)

        setattr(owner, method, write_and_wait)

    def time_queued_work(
        self, owner: object, method: str, name: str, describe: Callable[..., tuple[Stream, Arguments]]
    ) -> None:
        """Make the work that each call queues a span of the stream that `describe` names."""
        function = getattr(owner, method)

        def timed(*arguments: Any) -> Any:
            stream, described = describe(*arguments)
            start, result = stream.record(), function(*arguments)
            self._tracks[stream].queued.append((name, start, stream.record(), described))
            return result

        setattr(owner, method, timed)

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not self._write() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> bool:
        for track in self._tracks.values():
            self._spans.extend(track.take_finished())
            self._spans.extend(track.take_kernels())
        if written := self._file.add(self._lines()):
            self._spans.clear()
        return written

    def _lines(self) -> Iterator[str]:
        opening = f',{{"ph":"X","pid":{self._pid},"tid":'
        for track, name, start, end, arguments in self._spans:
            rest = "" if arguments is None else f',"args":{json.dumps(arguments, separators=(",", ":"))}'
            yield f'{opening}{track},"name":"{name}","ts":{start / 1000:.3f},"dur":{(end - start) / 1000:.3f}{rest}}}\n'
