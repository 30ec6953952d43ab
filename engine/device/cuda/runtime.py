"""What runs the kernels: a GPU, or Triton's interpreter on host memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.device.interface import Peers, Stream
from engine.machine.memory import MemoryTag


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    options: dict[str, object]

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.options)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.options)


Launch = KernelLaunch | Callable[[], object]


class Runtime(ABC):
    name: str
    capability: int  # 90 for sm90
    processors: int
    shared_memory: int  # bytes that a program may take for its tiles
    streams: Sequence[Stream]  # forward, schedule and copy
    kernels: dict[str, Any]  # those that are loaded, by their hash
    can_release = False

    def reserve(self, size: int) -> None:  # noqa: B027
        """Set aside so many bytes for `zeros`."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def releasable(self, tag: MemoryTag, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """These three are as in `Device`."""
        return self.zeros(shape, dtype)

    def release(self, tag: MemoryTag) -> None:  # noqa: B027
        pass

    def resume(self, tag: MemoryTag) -> None:  # noqa: B027
        pass

    @abstractmethod
    def fill(self, target: Tensor, source: Tensor) -> None:
        """Copy any host tensor of the same shape to the device, and wait until it is there."""

    @abstractmethod
    def load(self, launches: Sequence[Launch]) -> None:
        """Compile the kernels and load them, without running them."""

    @abstractmethod
    def run(self, launches: Sequence[Launch]) -> None:
        """Queue them on the forward stream."""

    @abstractmethod
    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """The result does what `run` would. They must be loaded."""

    @abstractmethod
    def connect(self, store: Any, rank: int, ranks: int) -> None: ...

    @abstractmethod
    def all_gather(self, peers: Peers, shares: Tensor) -> None:
        """A launch. Each rank has filled the row of its own number, and afterwards all have all."""

    @abstractmethod
    def all_reduce(self, peers: Peers, x: Tensor) -> None:
        """A launch. Afterwards each rank's integers are the sum of all the ranks'."""

    @abstractmethod
    def progress(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...
