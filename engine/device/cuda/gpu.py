"""A GPU, through torch. Every call of the CUDA runtime and of NCCL is in this file."""

import ctypes
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed
import triton
from torch import Tensor

from engine.device.cuda.launcher import compile_all
from engine.device.cuda.region import Region
from engine.device.cuda.runtime import Launch, Runtime
from engine.device.interface import Event, Peers, Stream
from engine.errors import LaunchError
from engine.machine.memory import MemoryTag

_POLL_SECONDS = 2e-5
_RESERVED_SHARED_MEMORY = 3 << 10  # for barriers and the like


class GpuEvent(Event):
    def __init__(self, stream: "GpuStream", downloads: list[tuple[Tensor, Tensor]]) -> None:
        self.native, self.downloads = torch.cuda.Event(enable_timing=True), downloads
        self._gpu = stream.gpu
        self.native.record(stream.native)

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is None:
            self.native.synchronize()
        else:
            deadline = time.monotonic() + timeout
            while not self.native.query():
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        self._gpu.progress()  # it delivers what was downloaded before this event, on any stream
        return True

    def seconds_since(self, earlier: Self) -> float:
        return earlier.native.elapsed_time(self.native) / 1000


class GpuStream(Stream):
    """Copies go through pinned memory, because one from or to pageable memory would hold the host up.

    torch caches pinned blocks, and reuses one only after the copies that it was part of have finished.
    """

    def __init__(self, gpu: "Gpu") -> None:
        self.gpu, self.native = gpu, torch.cuda.Stream(gpu.place)
        self._downloads: list[tuple[Tensor, Tensor]] = []  # since the last event: (target, pinned)
        self._ahead: deque[GpuEvent] = deque()
        self._reached = 0
        self._lock = threading.Lock()

    def record(self) -> Event:
        event, self._downloads = GpuEvent(self, self._downloads), []
        self._ahead.append(event)
        return event

    def wait(self, event: Event) -> None:
        assert isinstance(event, GpuEvent)
        self.native.wait_event(event.native)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """A source on the host is read now. A target on the host is written by a wait for a later event."""
        target, source = target.view(-1), source.view(-1)
        if source.is_cpu:
            source = self.gpu.pinned_like(source).copy_(source)
        if target.is_cpu:
            pinned = self.gpu.pinned_like(target)
            self._downloads.append((target, pinned))
            target = pinned
        with torch.cuda.stream(self.native):
            target.copy_(source, non_blocking=True)

    def download_rows(self, matrix: Tensor, rows: Sequence[int]) -> Tensor:
        """The result is the pinned memory itself, so the host copies nothing."""
        with torch.cuda.stream(self.native):
            gathered = matrix.index_select(0, self._sent(torch.tensor(rows)))
            return self.gpu.pinned_like(gathered).copy_(gathered, non_blocking=True)

    def upload_rows(self, matrix: Tensor, rows: Sequence[int], source: Tensor) -> None:
        with torch.cuda.stream(self.native):
            matrix.index_copy_(0, self._sent(torch.tensor(rows)), self._sent(source))

    def _sent(self, source: Tensor) -> Tensor:
        target = torch.empty(source.shape, dtype=source.dtype, device=self.gpu.place)
        return target.copy_(self.gpu.pinned_like(source).copy_(source), non_blocking=True)

    def settle(self) -> int:
        """Deliver the downloads that have arrived. Gives the number of events reached so far."""
        with self._lock:
            while self._ahead and self._ahead[0].native.query():
                downloads = self._ahead.popleft().downloads
                for target, pinned in downloads:
                    target.copy_(pinned)
                downloads.clear()
                self._reached += 1
            return self._reached


class Gpu(Runtime):
    def __init__(self, index: int, can_release: bool = False) -> None:
        """With `can_release`, weights and pools lie outside torch's allocator."""
        self.place = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        if properties.major < 8:
            raise LaunchError(f"{properties.name} is below compute capability 8.0, which cuda needs: use --device cpu")
        torch.cuda.set_device(index)
        self.capability = 10 * properties.major + properties.minor
        self.name = f"sm{self.capability}/triton-{triton.__version__}"
        self.memory, self.processors = properties.total_memory, properties.multi_processor_count
        limits = triton.runtime.driver.active.utils.get_device_properties(index)
        self.shared_memory = limits["max_shared_mem"] - _RESERVED_SHARED_MEMORY
        self.streams = self._streams = GpuStream(self), GpuStream(self), GpuStream(self)
        self._forward, self._copies = self._streams[0].native, self._streams[2].native
        self._recording = torch.cuda.Stream(self.place)
        self._nccl: Any = None
        self.kernels, self.can_release = {}, can_release
        self._regions: dict[MemoryTag, Region] = {}

    def pinned_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)

    def reserve(self, size: int) -> None:
        """torch keeps the freed block and cuts later tensors from it. Its own blocks would lose a tenth to experts."""
        if not self.can_release:
            with self._allocating():
                torch.empty((size,), dtype=torch.uint8, device=self.place)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with self._allocating():
            return torch.zeros(shape, dtype=dtype, device=self.place)

    def releasable(self, tag: MemoryTag, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not (self.can_release and (size := math.prod(shape) * dtype.itemsize)):
            return self.zeros(shape, dtype)
        with self._allocating():
            if tag not in self._regions:
                self._copies.synchronize()  # which makes the context current
                self._regions[tag] = Region(ctypes.CDLL("libcuda.so.1"), self.place.index, self.memory)
            return self._regions[tag].take(size).zero_().view(dtype).view(shape)

    def release(self, tag: MemoryTag) -> None:
        if region := self._regions.get(tag):
            torch.cuda.synchronize(self.place)
            region.release()
            torch.cuda.empty_cache()  # of pages on their way, and of conversions

    def resume(self, tag: MemoryTag) -> None:
        if region := self._regions.get(tag):
            with self._allocating():
                region.resume().zero_()  # kernels multiply a matrix's padding, and a page's unused slots, by 0

    @contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._copies):
                yield
        except torch.OutOfMemoryError:
            raise LaunchError(
                f"GPU {self.place.index} is out of memory: lower --mem-fraction-static, or if workers that were started"
                " apart share it, give each --workers-per-host"
            ) from None
        self._copies.synchronize()

    def fill(self, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self._copies):
            target.copy_(source)
        self._copies.synchronize()

    def load(self, launches: Sequence[Launch]) -> None:
        for kernel in compile_all(launches):
            try:
                kernel[1, 1, 1]  # indexing loads the binary, and gives a launcher that we don't call
            except triton.OutOfResources as error:
                raise LaunchError(f"this model's kernels do not fit the GPU: {error}") from None
            self.kernels[kernel.hash] = kernel

    def run(self, launches: Sequence[Launch]) -> None:
        with torch.cuda.stream(self._forward):
            for launch in launches:
                launch()

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        if not launches:
            return lambda: None
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the whole device. Relaxed, as events are still queried and freed.
        with torch.cuda.stream(self._recording):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                for launch in launches:
                    launch()
            finally:
                graph.capture_end()
        return lambda: self.run([graph.replay])

    def connect(self, store: Any, rank: int, ranks: int) -> None:
        backend: Any = torch.distributed.ProcessGroupNCCL
        options = backend.Options()
        options._timeout = timedelta(days=7)  # the group's deadline is on progress, not on time
        self._nccl, self._rank = backend(store, rank, ranks, options), rank
        # The first collective makes the communicator, which cannot happen inside a capture.
        shares = self.zeros((ranks, 1), torch.float32)
        self.run([lambda: self._gather(shares)])
        self._forward.synchronize()

    def all_gather(self, peers: Peers, shares: Tensor) -> None:
        self._gather(shares)

    def all_reduce(self, peers: Peers, x: Tensor) -> None:
        self._nccl.allreduce([x]).wait()

    def progress(self) -> int:
        """A GPU does not count its kernels, so this counts events. Every step records several."""
        with torch.cuda.device(self.place):  # or another thread's first query would make a context on GPU 0
            return sum(stream.settle() for stream in self._streams)

    def close(self) -> None:
        if self._nccl:  # a collective may be waiting for a rank that has gone, and a wait for it would never end
            return
        for stream in self._streams:
            stream.record().wait()

    def _gather(self, shares: Tensor) -> None:
        self._nccl._allgather_base(shares.view(-1), shares[self._rank]).wait()  # holds up the stream, not the host
