"""Memory for weights. Decoding reads all of them every step, and is faster with fewer address translations."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_BLOCK = 32 * _HUGE_PAGE
_CACHE_LINE = 64


class Arena:
    """Packs tensors side by side on huge pages. A block is freed when the last tensor in it is."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if size > _BLOCK // 2:
            return _huge_pages(size).view(dtype)
        if size > len(self._free):
            self._free = _huge_pages(_BLOCK)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype)


def _huge_pages(size: int) -> Tensor:
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % _HUGE_PAGE :][:size]
