"""A rank's two pools as plain memory, for a back end that moves pages without the executor."""

from collections.abc import Callable, Sequence

import torch
import xxhash
from torch import Tensor

_SUMMED_BYTES = 8 << 20  # at a time on a GPU, where the sum needs five times that in scratch


class PoolMemory:
    def __init__(self, kv: Tensor, rolling: Tensor, settle: Callable[[], object]) -> None:
        """Each has a row for each page. `settle` waits until the device is done with the pages of committed steps."""
        self._pools, self._settle = (kv, rolling), settle
        self.gpu = kv.device.index if kv.is_cuda else None

    def extent(self, rolling: bool) -> tuple[int, int, int]:
        pool = self._pools[rolling]
        return pool.data_ptr(), len(pool), pool.shape[1] * pool.itemsize

    def settle(self) -> None:
        self._settle()

    def checksums(self, pages: Sequence[int], rolling: bool) -> list[int]:
        """Taken where the pages are. Those of a GPU differ from those of host memory, as do the identities."""
        if not pages:
            return []
        if self.gpu is not None:
            return weighted_sums(self._pools[rolling], pages)
        rows = self._pools[rolling].view(torch.uint8).numpy()
        return [xxhash.xxh3_64_intdigest(rows[page].data) for page in pages]


def weighted_sums(pool: Tensor, pages: Sequence[int]) -> list[int]:
    """Each page's 32-bit words, times odd numbers that follow from their places, summed modulo 2**64.

    It runs on torch's own stream, which the engine's do not wait for.
    """
    words, most = pool.view(torch.int32), _SUMMED_BYTES // 4
    rows = torch.tensor(pages, device=pool.device)
    sums = torch.zeros(len(pages), dtype=torch.int64, device=pool.device)
    for start in range(0, words.shape[1], most):
        piece = words[:, start : start + most]
        weights = torch.arange(start + 1, start + 1 + piece.shape[1], device=pool.device) * 0x2545F4914F6CDD1D
        weights = (weights ^ (weights >> 29)) * 0x5851F42D4C957F2D | 1
        for some, total in zip(rows.split(step := most // piece.shape[1]), sums.split(step), strict=True):
            total += (piece.index_select(0, some) * weights).sum(1)
    return [each % 2**64 for each in sums.tolist()]
