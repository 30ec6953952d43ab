"""Turns the device's operations into launches, for one bound on the number of live rows."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.jit import JITCallable

from engine.device.cuda.runtime import KernelLaunch, Launch, Runtime
from engine.device.interface import Peers
from engine.machine.cores import usable_cores

TALLEST_GRID = 65535  # programs, along any axis but the first

_parsing, _parse = threading.RLock(), JITCallable.parse


def _parse_alone(function: JITCallable) -> Any:
    """Python 3.11 raises a SystemError if a thread parses while a collection has paused another's parse."""
    with _parsing:
        return _parse(function)


JITCallable.parse = _parse_alone


def compile_all(launches: Iterable[Launch]) -> list[Any]:
    """The distinct kernels that they run, compiled side by side."""
    kernels = [launch for launch in launches if isinstance(launch, KernelLaunch)]

    def compile_in_threads() -> None:
        with ThreadPoolExecutor(usable_cores()) as pool, triton.AsyncCompileMode(pool):
            for kernel in kernels:
                kernel.compile()

    copy_context().run(compile_in_threads)  # after an error, triton 3.6 would leave the mode on for good
    return list({id(each): each for each in map(KernelLaunch.compile, kernels)}.values())


class Scratch:
    """Memory that kernels pass results through. They all run on one stream, so each name needs one buffer."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._buffers: dict[tuple[str, torch.dtype], list[Tensor]] = {}  # graphs may still use the outgrown ones
        self._tables: dict[tuple[int, ...], Tensor] = {}

    def take(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        buffers = self._buffers.setdefault((name, dtype), [])
        if not buffers or len(buffers[-1]) < rows * width:
            buffers.append(self._runtime.zeros((rows * width,), dtype))
        return buffers[-1][: rows * width].view(rows, width)

    def table(self, *values: int) -> Tensor:
        """Constants, as int64 in device memory."""
        if values not in self._tables:
            self._tables[values] = self._runtime.zeros((len(values),), torch.int64)
            self._runtime.fill(self._tables[values], torch.tensor(values))
        return self._tables[values]


@dataclass
class Launcher:
    """The bound sizes grids and picks tiles. Kernels read the true count from device memory."""

    runtime: Runtime
    scratch: Scratch
    bound: int
    launches: list[Launch] = field(default_factory=list)
    planned: set[str] = field(default_factory=set)  # what has been worked out from the batch since its last layout

    def rows(self, *buffers: Tensor) -> int:
        """The most rows that can be live in all of `buffers`."""
        return min(self.bound, *map(len, buffers))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        # Left to itself, the compiler might fuse a multiply and an add in one variant of a kernel and not in another.
        self.launches.append(KernelLaunch(kernel, grid, arguments, {**options, "enable_fp_fusion": False}))

    def all_gather(self, peers: Peers, shares: Tensor) -> None:
        self.launches.append(lambda: self.runtime.all_gather(peers, shares))

    def all_reduce(self, peers: Peers, x: Tensor) -> None:
        self.launches.append(lambda: self.runtime.all_reduce(peers, x))


def strided(matrix: Tensor) -> tuple[Tensor, int]:
    """A matrix as kernels take it: its address and the distance between its rows."""
    if matrix.dim() != 2 or (matrix.shape[1] > 1 and matrix.stride(1) != 1):
        raise ValueError(f"expected contiguous rows, got shape {tuple(matrix.shape)} with strides {matrix.stride()}")
    return matrix, matrix.stride(0)


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()
