"""The reference device: plain torch, one row at a time. It defines each kernel and needs no compiler."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from engine.device.host import HostDevice
from engine.device.interface import Matrix, in_pieces
from engine.device.quantized import Source, floats, format_of
from engine.device.reference import bookkeeping, experts, latent, layers, low_rank, recurrence, sampling, suffixes
from engine.device.reference.quantization import quantized_weights
from engine.device.reference.stream import ThreadStream
from engine.formats import Format
from engine.machine.cores import processor_model


def _queued(kernel: Callable[..., None]) -> Callable[..., None]:
    def launch(device: "ReferenceDevice", *args: Any, **kwargs: Any) -> None:
        device.call_among_kernels(partial(kernel, *args, **kwargs))

    return launch


class ReferenceDevice(HostDevice):
    weight_bytes = 4
    splits_exactly = False

    def __init__(self, dtype: torch.dtype = torch.bfloat16, quantized: bool = False) -> None:
        # Its sums and functions are the host libraries', which choose their code by the processor.
        host = f"{torch.backends.cpu.get_cpu_capability().lower()}/{processor_model()}"
        self.name = f"reference/{host}/torch-{torch.__version__}/numpy-{np.__version__}"
        self.dtype, self.quantized = dtype, quantized
        self._streams = ThreadStream(), ThreadStream(), ThreadStream()
        self.forward_stream, self.schedule_stream, self.copy_stream = self._streams
        self._captured: list[Callable[[], object]] | None = None

    def call_among_kernels(self, function: Callable[[], object]) -> None:
        (self._streams[0].call if self._captured is None else self._captured.append)(function)

    def pack(self, weight: Source, up: Source | None = None, into: Matrix | None = None) -> Matrix:
        data, format = torch.cat([floats(each) for each in (weight, up) if each is not None]), format_of(weight)
        data = data if format else data.to(self.dtype).float()
        if quantized := self.quantized and not format:
            data = quantized_weights(data)
        return Matrix(
            into.data.copy_(data) if into else self._releasable.add("weights", data),
            outputs=weight.shape[0],
            inputs=weight.shape[1],
            gated=up is not None,
            quantized=format.rounds_inputs if format else quantized,
            format=format,
        )

    def number_bytes(self, format: Format | None) -> float:
        return self.weight_bytes

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        kernels: list[Callable[[], object]] = []
        self._captured = kernels
        try:
            launch()
        finally:
            self._captured = None

        def replay() -> None:
            for kernel in kernels:
                self.call_among_kernels(kernel)

        return replay

    def progress(self) -> int:
        return sum(stream.finished for stream in self._streams)

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    embed = _queued(layers.embed)
    rms_norm = _queued(layers.rms_norm)
    linear = in_pieces(_queued(layers.linear))
    add_low_rank = _queued(low_rank.add_low_rank)
    multiply = _queued(layers.multiply)
    rotate_and_store = _queued(layers.rotate_and_store)
    attend = _queued(layers.attend)
    recur = _queued(recurrence.recur)
    group_norm = _queued(recurrence.group_norm)
    layer_norm = _queued(latent.layer_norm)
    rotate = _queued(latent.rotate)
    linear_by_head = _queued(latent.linear_by_head)
    select_positions = _queued(latent.select_positions)
    attend_latent = _queued(latent.attend_latent)
    gather = _queued(layers.gather)
    scatter = _queued(layers.scatter)
    spread = _queued(layers.spread)
    store_hidden = _queued(layers.store_hidden)
    load_previous_hidden = _queued(layers.load_previous_hidden)
    route = _queued(experts.route)
    run_experts = _queued(experts.run_experts)
    combine = _queued(experts.combine)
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
