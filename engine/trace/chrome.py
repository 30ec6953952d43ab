"""Times one rank's spans, and writes them as Chrome trace events."""

import json
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from engine.device.interface import Device, Event, Stream
from engine.schedule.plan import Plan
from engine.trace.file import TraceFile
from engine.trace.tracer import Span, StreamName, Tracer

_WRITE_NANOSECONDS = 100_000_000  # between writes: about what a rank that is killed loses
_MOST_SPANS = 1 << 17  # not yet written; past that the oldest are dropped
_CLOSING_SECONDS = 0.5
_HOST = 1

Arguments = dict[str, int]
_Timed = tuple[int, str, int, int, Arguments | None]  # its track, name, start and end


class _StreamTrack:
    """A stream's spans lie between two events, and get their times once the device has passed both."""

    def __init__(self, number: int, stream: Stream) -> None:
        self.number, self.stream = number, stream
        self.queued: deque[tuple[str, Event, Event, Arguments | None]] = deque()
        self._latest, self._latest_time = stream.read_clock()
        stream.take_kernel_times()

    def take_finished(self) -> Iterator[_Timed]:
        while self.queued and self.queued[0][2].wait(0):
            name, start, end, arguments = self.queued.popleft()
            yield self.number, name, self._time_of(start), self._time_of(end), arguments
        for name, began, ended in self.stream.take_kernel_times():
            yield self.number, name, began, ended, None

    def _time_of(self, event: Event) -> int:
        """Counted from the event before, because a GPU gives a long interval coarsely."""
        self._latest_time += round(1e9 * event.seconds_since(self._latest))
        self._latest = event
        return self._latest_time


class ChromeTracer(Tracer):
    def __init__(self, path: str, most_bytes: int, rank: str, device: Device) -> None:
        streams = {"forward": device.forward_stream, "schedule": device.schedule_stream, "copy": device.copy_stream}
        self._tracks = {name: _StreamTrack(number, streams[name]) for number, name in enumerate(streams, _HOST + 1)}
        self._pid = os.getpid()
        names = [("process_name", _HOST, rank), ("thread_name", _HOST, "host")]
        names += [("thread_name", track.number, f"{name} stream") for name, track in self._tracks.items()]
        events = (
            {"ph": "M", "pid": self._pid, "tid": tid, "name": kind, "args": {"name": name}} for kind, tid, name in names
        )
        self._file = TraceFile(path, most_bytes, "".join(f",{json.dumps(event)}\n" for event in events))
        self._spans: deque[_Timed] = deque(maxlen=_MOST_SPANS)
        self._next_write = 0
        self._step = {"step": 0}  # the latest to be launched

    def host(self, name: str, pages: int | None = None) -> Span:
        return self._time_host(name, {} if pages is None else {"pages": pages})

    def launch(self, plan: Plan, after_pause: bool) -> Span:
        number = self._step["step"] + 1
        self._step = {"step": number, "rows": len(plan.work), "tokens": plan.tokens, "after_pause": int(after_pause)}
        return self._time_host("launch", self._step)

    def waiting(self, name: str) -> Span:
        if (now := time.monotonic_ns()) >= self._next_write:
            self._next_write = now + _WRITE_NANOSECONDS
            self._write()
        return self.host(name)

    @contextmanager
    def queued(self, stream: StreamName, name: str, count: int | None = None) -> Iterator[None]:
        track = self._tracks[stream]
        start = track.stream.record()
        yield
        track.queued.append((name, start, track.stream.record(), self._step if count is None else {"count": count}))

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        with suppress(RuntimeError):  # the device has failed, and that error is already on its way
            while not self._write() and time.monotonic() < deadline:
                time.sleep(0.005)

    @contextmanager
    def _time_host(self, name: str, arguments: Arguments) -> Iterator[None]:
        start, cpu_start = time.monotonic_ns(), time.thread_time_ns()
        try:
            yield
        finally:
            cpu = {"cpu_us": (time.thread_time_ns() - cpu_start) // 1000}
            self._spans.append((_HOST, name, start, time.monotonic_ns(), arguments | cpu))

    def _write(self) -> bool:
        with self.host("write trace"):
            for track in self._tracks.values():
                self._spans.extend(track.take_finished())
            if written := self._file.add(self._lines()):
                self._spans.clear()
        return written

    def _lines(self) -> Iterator[str]:
        opening = f',{{"ph":"X","pid":{self._pid},"tid":'
        for track, name, start, end, arguments in self._spans:
            rest = "" if arguments is None else f',"args":{json.dumps(arguments, separators=(",", ":"))}'
            yield f'{opening}{track},"name":"{name}","ts":{start / 1000:.3f},"dur":{(end - start) / 1000:.3f}{rest}}}\n'
