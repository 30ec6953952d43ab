"""Host memory for the devices that compute on the CPU."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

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
