"""The cuda device: Triton kernels, on a GPU or under Triton's interpreter. docs/cuda.md describes it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.device.cuda.gpu import Gpu
from engine.device.cuda.interpreter import Interpreter
from engine.device.cuda.kernels import (
    activation,
    attention,
    bookkeeping,
    exchange,
    experts,
    heads,
    indexer,
    latent,
    linear,
    low_rank,
    quantized,
    recurrence,
    rotation,
    rows,
    sampling,
    suffixes,
)
from engine.device.cuda.launcher import Launcher, Scratch, power_of_two
from engine.device.cuda.runtime import Launch, Runtime
from engine.device.interface import Device, Matrix, check_packing, in_pieces
from engine.device.quantized import Quantized, Source, floats
from engine.errors import LaunchError
from engine.machine.memory import MemoryTag
from engine.settings import ComputeSettings, ParallelSettings

_COLLECTIVES = exchange.all_gather_columns, exchange.all_gather_rows


class Operation(NamedTuple):
    """A call of the device, which `function` turns into launches."""

    function: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def open_cuda(
    settings: ComputeSettings, parallel: ParallelSettings, dtype: torch.dtype, interpreted: bool
) -> "CudaDevice":
    if interpreted:
        return CudaDevice(Interpreter(), dtype)
    index, sharers = choose_gpu(settings, parallel, torch.cuda.device_count())
    device = CudaDevice(gpu := Gpu(index, settings.enable_memory_saver), dtype)
    device.own_memory = gpu.memory, sharers
    return device


def choose_gpu(settings: ComputeSettings, parallel: ParallelSettings, gpus: int) -> tuple[int, int]:
    """This rank's GPU, and how many ranks use it. The caller has added its number on this host to `base_gpu_id`."""
    if (ranks := parallel.group_size // parallel.nnodes) > gpus:
        raise LaunchError(f"{ranks} ranks that share a model need a GPU each, but there are {gpus}")
    if gpus == 1:
        return 0, parallel.workers_per_host
    if settings.base_gpu_id >= gpus:
        raise LaunchError(
            f"a rank needs GPU {settings.base_gpu_id}, but there are {gpus}: start fewer, or lower --base-gpu-id"
        )
    return settings.base_gpu_id, 1


def _queued(function: Callable[..., None]) -> Callable[..., None]:
    def submit(device: "CudaDevice", *args: Any, **kwargs: Any) -> None:
        operations = [Operation(function, args, kwargs)]
        device.submit(operations, lambda: device.runtime.run(device.launches(operations, device.bucket)))

    return submit


class CudaDevice(Device):
    """A graph fixes its grids, so there is one for each bucket: a power of two that bounds a step's rows."""

    def __init__(self, runtime: Runtime, dtype: torch.dtype) -> None:
        self.name, self.dtype, self.weight_bytes = f"cuda/{runtime.name}", dtype, dtype.itemsize
        self.runtime, self.input_dtype, self.can_release = runtime, dtype, runtime.can_release
        self.forward_stream, self.schedule_stream, self.copy_stream = runtime.streams
        self.scratch = Scratch(runtime)
        self._recording: list[Operation] | None = None
        self._after_connect: list[Callable[[], None]] | None = []
        self.limit_rows(1 << 16)

    def reserve(self, size: int) -> None:
        self.runtime.reserve(size)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.runtime.zeros(shape, dtype)

    def releasable(self, tag: MemoryTag, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.runtime.releasable(tag, shape, dtype)

    def release(self, tag: MemoryTag) -> None:
        self.runtime.release(tag)

    def resume(self, tag: MemoryTag) -> None:
        self.runtime.resume(tag)

    def pack(self, weight: Source, up: Source | None = None, into: Matrix | None = None) -> Matrix:
        (outputs, inputs), gated = weight.shape, up is not None
        check_packing(weight, up, into)
        sources = [weight] if up is None else [weight, up]
        if coded := [each for each in sources if isinstance(each, Quantized)]:
            return quantized.pack(self.runtime, self.dtype, coded, linear.padded(outputs, inputs)[0], into)
        shape = 1 + gated, *linear.padded(outputs, inputs)
        data = into.data if into else self.releasable("weights", shape, self.dtype)
        for part, source in zip(data, sources, strict=True):
            self.runtime.fill(part[:outputs, :inputs], floats(source))
        return Matrix(data, outputs, inputs, gated)

    def limit_rows(self, most: int) -> None:
        self.bucket = power_of_two(most)
        # Largest first, so that scratch memory is seldom outgrown.
        self._buckets = [self.bucket >> shift for shift in range(self.bucket.bit_length())]

    def expect(self, rows: int) -> None:
        self.bucket = min(power_of_two(rows), self._buckets[0])

    def prepare(self, launch: Callable[[], object]) -> None:
        operations = self.record(launch)
        self.runtime.load([each for bucket in self._buckets for each in self.launches(operations, bucket)])

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        """Graphs are made now, so that no step waits for one. Those with collectives are made by `connect`."""
        operations, graphs = self.record(launch), dict[int, Callable[[], None]]()
        if self._after_connect is not None and any(each.function in _COLLECTIVES for each in operations):
            self._after_connect.append(partial(self._make_graphs, operations, graphs))
        else:
            self._make_graphs(operations, graphs)
        return lambda: self.submit(operations, lambda: graphs[self.bucket]())

    def _make_graphs(self, operations: list[Operation], graphs: dict[int, Callable[[], None]]) -> None:
        for bucket in self._buckets:
            graphs[bucket] = self.runtime.graph(self.launches(operations, bucket))

    def connect(self, store: Any, rank: int, ranks: int) -> None:
        self.runtime.connect(store, rank, ranks)
        waiting, self._after_connect = self._after_connect or [], None
        for make_graphs in waiting:
            make_graphs()

    def progress(self) -> int:
        return self.runtime.progress()

    def close(self) -> None:
        self.runtime.close()

    def submit(self, operations: list[Operation], run: Callable[[], None]) -> None:
        if self._recording is None:
            run()
        else:
            self._recording += operations

    def launches(self, operations: list[Operation], bucket: int) -> list[Launch]:
        launcher = Launcher(self.runtime, self.scratch, bucket)
        for function, args, kwargs in operations:
            function(launcher, *args, **kwargs)
        return launcher.launches

    def record(self, launch: Callable[[], object]) -> list[Operation]:
        outer, self._recording = self._recording, []
        try:
            launch()
            return self._recording
        finally:
            self._recording = outer

    embed = _queued(quantized.embed)
    rms_norm = _queued(rows.rms_norm)
    linear = in_pieces(_queued(linear.linear))
    add_low_rank = _queued(low_rank.add_low_rank)
    multiply = _queued(activation.multiply)
    rotate_and_store = _queued(rotation.rotate_and_store)
    attend = _queued(attention.attend)
    recur = _queued(recurrence.recur)
    group_norm = _queued(recurrence.group_norm)
    layer_norm = _queued(indexer.layer_norm)
    rotate = _queued(heads.rotate)
    linear_by_head = _queued(heads.linear_by_head)
    select_positions = _queued(indexer.select_positions)
    attend_latent = _queued(latent.attend_latent)
    gather = _queued(rows.gather)
    scatter = _queued(rows.scatter)
    spread = _queued(rows.spread)
    store_hidden = _queued(rows.store_hidden)
    load_previous_hidden = _queued(rows.load_previous_hidden)
    route = _queued(experts.route)
    run_experts = _queued(experts.run_experts)
    combine = _queued(experts.combine)
    all_gather_columns = _queued(exchange.all_gather_columns)
    all_gather_rows = _queued(exchange.all_gather_rows)
    restrict = _queued(sampling.restrict)
    sample = _queued(sampling.sample)
    resolve = _queued(bookkeeping.resolve)
    layout = _queued(bookkeeping.layout)
    publish = _queued(bookkeeping.publish)
    stash = _queued(bookkeeping.stash)
    trim = _queued(bookkeeping.trim)
    lay_out_blocks = _queued(bookkeeping.lay_out_blocks)
    stash_blocks = _queued(bookkeeping.stash_blocks)
    learn_suffixes = _queued(suffixes.learn_suffixes)
    draft_suffixes = _queued(suffixes.draft_suffixes)
