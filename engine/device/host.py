"""What the devices that compute in host memory share: a collective is a host function among their kernels."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from engine.device.interface import Device, Peers
from engine.device.memory import Releasable, lazy_zeros
from engine.machine.memory import MemoryTag


class HostDevice(Device):
    @abstractmethod
    def call_among_kernels(self, function: Callable[[], object]) -> None:
        """Like a kernel, it goes to the forward stream or into the graph being captured."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return lazy_zeros(shape, dtype)

    def releasable(self, tag: MemoryTag, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._releasable.add(tag, self.zeros(shape, dtype))

    def release(self, tag: MemoryTag) -> None:
        self._releasable.release(tag)

    @cached_property
    def _releasable(self) -> Releasable:
        return Releasable()

    def all_gather_columns(self, peers: Peers, x: Tensor, edges: Sequence[int], count: Tensor) -> None:
        self.call_among_kernels(lambda: peers.all_gather([x[: int(count), a:b] for a, b in pairwise(edges)]))

    def all_gather_rows(self, peers: Peers, x: Tensor, edges: Tensor, per_token: int = 1) -> None:
        self.call_among_kernels(lambda: peers.all_gather([x[a:b] for a, b in pairwise(edges.tolist())]))
