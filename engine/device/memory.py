"""Host memory for the devices that compute on the CPU."""

import ctypes
import math
import mmap
from contextlib import suppress
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from engine.machine.memory import MemoryTag

_SMALL = 1 << 16


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """Zeros that the kernel backs with memory only when they are first written. Huge pages are faster to fill."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL:
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages:
        with suppress(OSError):  # not every kernel has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def discard(tensor: Tensor) -> None:
    """Give back the whole pages of a contiguous tensor in private memory. They are zeros when next touched."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    libc = ctypes.CDLL(None, use_errno=True)
    if start < end and libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), "cannot give memory back")


class Releasable:
    """Host tensors by their tags, for as long as others keep them."""

    def __init__(self) -> None:
        self._tensors: WeakValueDictionary[tuple[MemoryTag, int], Tensor] = WeakValueDictionary()

    def add(self, tag: MemoryTag, tensor: Tensor) -> Tensor:
        self._tensors[tag, id(tensor)] = tensor
        return tensor

    def release(self, tag: MemoryTag) -> None:
        for (its_tag, _), tensor in list(self._tensors.items()):
            if its_tag == tag:
                discard(tensor)
