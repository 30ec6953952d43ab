"""The native threads, and the streams and events through which Python gives them work.

Native code owns no memory that outlives a kernel. A call is bytes, a graph is calls joined, and an event is an integer.
"""

import atexit
import ctypes
import math
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Self

from torch import Tensor

from engine.device.cpu import arguments
from engine.device.cpu.arguments import Fields
from engine.device.cpu.busy_flags import FLAG_SLOTS, open_busy_flags
from engine.device.cpu.library import load_library
from engine.device.interface import Event, KernelTime, Stream
from engine.errors import LaunchError

_LONGEST_SLEEP = 0.2  # seconds; Python handles signals only between native calls
_KERNEL_TIME = struct.Struct("Pqq")


class Runtime:
    def __init__(self, tier: str, threads: int, cores: int, busy_flags: Path) -> None:
        self.library = load_library()
        self.closed = False
        self.host_failure: BaseException | None = None
        self._tier = tier.encode()
        self._kernels: dict[str, Fields] = {}
        self._flags = (ctypes.c_int64 * FLAG_SLOTS).from_buffer(open_busy_flags(busy_flags))
        self.handle: int = self.library.open(threads, cores, self._flags, FLAG_SLOTS)
        if not self.handle:
            raise LaunchError(f"cannot start {threads} compute threads: lower --threads")
        weakref.finalize(self, self.library.free, self.handle).atexit = False
        self.streams = tuple(NativeStream(self, self.library.stream(self.handle, index)) for index in range(3))
        atexit.register(self.close)  # queued work must not outlive the tensors that it points into

    def encode(self, name: str, *fields: Fields) -> Fields:
        """One call of a kernel."""
        return self.call_of(name, arguments.join(*fields))

    def call_of(self, name: str, packed: Fields) -> Fields:
        if name not in self._kernels:
            kernel = self.library.find_kernel(self._tier, name.encode(), len(packed.data))
            if not kernel:
                raise LookupError(f"no kernel named {name} takes {len(packed.data)} bytes of arguments")
            self._kernels[name] = arguments.integers(kernel)
        return Fields(self._kernels[name].data + packed.data, packed.owners)

    def encode_host_call(self, function: Callable[[], object]) -> Fields:
        return self.encode("call_host", self.host_call(function))

    def host_call(self, function: Callable[[], object]) -> Fields:
        """A function as a kernel's argument."""
        work = self, function
        return arguments.integers(_CALLBACK_ADDRESS, id(work), owner=work)

    def raise_failure(self) -> None:
        if self.host_failure is not None:
            raise RuntimeError("work on a stream failed") from self.host_failure
        if problem := self.library.failure(self.handle):
            raise RuntimeError(f"work on a stream failed: {problem.decode()}")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.library.close(self.handle)
        atexit.unregister(self.close)
        for stream in self.streams:
            stream.in_flight.clear()


class NativeEvent(Event):
    def __init__(self, stream: "NativeStream") -> None:
        self.stream = stream
        self.nanoseconds = ctypes.c_int64(0)  # the stream writes the time here
        self.address = ctypes.addressof(self.nanoseconds)

    def wait(self, timeout: float | None = None) -> bool:
        runtime = self.stream.runtime
        left = math.inf if timeout is None else timeout
        deadline = time.monotonic() + left
        while not self.nanoseconds.value and left > 0:
            runtime.library.wait(self.stream.handle, self.address, min(left, _LONGEST_SLEEP))
            left = deadline - time.monotonic()
        reached = bool(self.nanoseconds.value)
        runtime.raise_failure()
        return reached

    def seconds_since(self, earlier: Self) -> float:
        return (self.nanoseconds.value - earlier.nanoseconds.value) / 1e9


class NativeStream(Stream):
    def __init__(self, runtime: Runtime, handle: int) -> None:
        self.runtime = runtime
        self.handle = handle
        self.in_flight: deque[Fields] = deque()  # kept alive until a later submission finds them finished
        self._released = 0
        self._lock = threading.Lock()

    def submit(self, graph: Fields) -> None:
        with self._lock:
            if self.runtime.closed:
                raise RuntimeError("the device is closed")
            self.in_flight.append(graph)
            finished = self.runtime.library.submit(self.handle, graph.data, len(graph.data))
            while self._released < finished:
                self._released += 1
                self.in_flight.popleft()

    def record(self) -> NativeEvent:
        event = NativeEvent(self)
        self.submit(self.runtime.call_of("record", arguments.integers(event.address, owner=event)))
        return event

    def wait(self, event: Event) -> None:
        assert isinstance(event, NativeEvent)
        if not event.nanoseconds.value:
            self.submit(
                self.runtime.call_of("wait", arguments.integers(event.address, event.stream.handle, owner=event))
            )

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.submit(self._encode_copy(target, source))

    def prepare_copies(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        return partial(self.submit, arguments.join(*(self._encode_copy(*pair) for pair in pairs)))

    def call(self, function: Callable[[], object]) -> None:
        self.submit(self.runtime.encode_host_call(function))

    def read_clock(self) -> tuple[Event, int]:
        (event := self.record()).wait()
        return event, event.nanoseconds.value

    def take_kernel_times(self) -> list[KernelTime]:
        count = ctypes.c_int64()
        address = self.runtime.library.take_kernel_times(self.handle, ctypes.byref(count))
        times = _KERNEL_TIME.iter_unpack(ctypes.string_at(address or 0, count.value * _KERNEL_TIME.size))
        named = ((_kernel_name(name), start, end) for name, start, end in times)
        return [each for each in named if each[0] != "record"]  # an event is a point, and spans end in the middle of it

    def _encode_copy(self, target: Tensor, source: Tensor) -> Fields:
        alike = target.dtype == source.dtype and target.numel() == source.numel()
        if not (alike and target.is_contiguous() and source.is_contiguous()):
            raise ValueError("a copy needs contiguous tensors of one dtype and size")
        fields = arguments.integers(target.data_ptr(), source.data_ptr(), target.nbytes, owner=(target, source))
        return self.runtime.call_of("copy", fields)


@cache
def _kernel_name(address: int) -> str:
    return ctypes.string_at(address).decode()


def _run_host_function(work: tuple[Runtime, Callable[[], object]]) -> bool:
    runtime, function = work
    try:
        function()
    except BaseException as error:  # raised by the next wait; later events must still be reached
        runtime.host_failure = runtime.host_failure or error
        return False
    return True


_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.py_object)(_run_host_function)
_CALLBACK_ADDRESS = ctypes.cast(_CALLBACK, ctypes.c_void_p).value or 0
