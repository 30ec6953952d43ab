"""Times launches, Triton's and torch's alike, as graphs between the device's events."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine.device.cuda import CudaDevice
from engine.device.cuda.runtime import Launch
from engine.weights.loader import upload


class Ceilings(NamedTuple):
    """What this GPU reaches, which is a little under its data sheet."""

    bytes_per_second: float  # read and written by a large copy
    flops: float  # of a large product in cuBLAS

    def seconds(self, moved: float, flops: float) -> float:
        return max(moved / self.bytes_per_second, flops / self.flops)


class Timer:
    def __init__(self, device: CudaDevice, rehearses: bool) -> None:
        self.device, self._rehearses = device, rehearses

    def seconds(self, launches: Sequence[Launch]) -> float:
        runtime, stream, times = self.device.runtime, self.device.forward_stream, []
        runtime.load(launches)
        runtime.run(launches)  # cuBLAS sets itself up in its first call, which no graph may hold
        replay = runtime.graph(launches)
        for _ in range(1 if self._rehearses else 7):
            replay()  # so that the GPU is busy while the host queues the timed one
            start = stream.record()
            replay()
            (end := stream.record()).wait()
            times.append(end.seconds_since(start))
        return statistics.median(times)

    def cublas_seconds(self, rows: int, weights: Sequence[Tensor]) -> float:
        """For all of some [outputs, inputs] matrices of one shape. It does the bare product: no gate, no residual."""
        outputs, inputs = weights[0].shape
        x, out = self.random(rows, inputs), self.device.zeros((rows, outputs), self.device.dtype)
        return self.seconds([partial(torch.mm, x, weight.T, out=out) for weight in weights])

    def ceilings(self) -> Ceilings:
        size = 64 if self._rehearses else 8192
        source, target = (self.device.zeros((8 * size, size), self.device.dtype) for _ in range(2))
        # In a graph, `copy_` is a node of its own kind, which may be slower than a kernel.
        copy = min(
            self.seconds([each]) for each in (partial(target.copy_, source), partial(torch.neg, source, out=target))
        )
        return Ceilings(2 * source.nbytes / copy, 2 * size**3 / self.cublas_seconds(size, [self.random(size, size)]))

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros would run faster than real numbers do."""
        return upload(self.device, torch.randn(shape).to(dtype or self.device.dtype))

    def fetch(self, tensor: Tensor) -> Tensor:
        self.device.forward_stream.copy(host := torch.empty(tensor.shape, dtype=tensor.dtype), tensor)
        self.device.forward_stream.record().wait()
        return host
