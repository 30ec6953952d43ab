"""The adapters on a device. A step finds those that it needs in slots, which stay at their addresses."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.cache.workspace import Workspace
from engine.device.buffers import INT, REAL
from engine.device.low_rank import WIDTH_STEP, padded_factors
from engine.lora.adapters import Adapters
from engine.lora.file import AdapterFile
from engine.lora.matching import Factors, matched
from engine.lora.sites import Site, Sites
from engine.weights.loader import Loader

_ID_BYTES = 32
_KEEP_ALIVE_SECONDS = 0.05  # between signs of life while a slot is filled


class Ranks(Protocol):
    rank: int

    def broadcast(self, data: bytes | memoryview = b"", root: int = 0) -> bytearray: ...

    def exchange(self, mine: bytes) -> list[bytes]: ...


class SlotMemory(NamedTuple):
    """As `LowRank` has them."""

    factors: Tensor
    places: Tensor  # for all the rank's sites
    of_rows: Tensor  # the slot of each running request


class Slots:
    """All ranks of a group make the same choices, and the one that asks for an adapter sends it to the others."""

    def __init__(
        self,
        space: Workspace,
        loader: Loader,
        adapters: Adapters,
        ranks: Ranks | None = None,
        keep_alive: Callable[[], object] = lambda: None,
    ) -> None:
        """Filling slots can hold the loop for longer than a worker may be silent, so it calls `keep_alive`."""
        self.space, self._sharding, self._spec = space, loader.sharding, loader.config
        self.fills = self.progress = 0
        self._adapters, self._ranks, self._keep_alive, self._kept_alive = adapters, ranks, keep_alive, 0.0
        self._count = space.limits.adapters * space.limits.pooled_ranks  # the MLP meets the tokens of all those
        self._held: dict[str, int] = {}  # the least recently used comes first
        self._of_rows = [0] * space.limits.rows

    @cached_property
    def sites(self) -> Sites:
        return Sites(self._spec, self._sharding)

    @cached_property
    def memory(self) -> SlotMemory:
        """Made on first use, so that an engine without adapters pays nothing."""
        device, limits = self.space.device, self.space.limits
        numbers = max(limits.adapter_bytes // device.dtype.itemsize // WIDTH_STEP, 1) * WIDTH_STEP
        factors = device.releasable("weights", (self._count, numbers), device.dtype)
        places = device.zeros((self._count, 2 * len(self.sites.all)), INT)
        return SlotMemory(factors, places, device.zeros((limits.rows, 1), REAL))

    def assign(self, rows: Sequence[int], ids: Sequence[str]) -> None:
        """For the next step: each row's adapter, or "". The copies are queued behind the steps that read the slots."""
        wanted = self._wanted(dict.fromkeys(filter(None, ids)))
        assert len(wanted) <= self._count, "a plan has more adapters than there are slots"
        for id in wanted:
            if id in self._held:
                self._held[id] = self._held.pop(id)
        for id, owner in wanted.items():
            if id not in self._held:
                slot = len(self._held) + 1 if len(self._held) < self._count else self._held.pop(next(iter(self._held)))
                self._fill(slot, self._file(id, owner))
                self._held[id] = slot
        of_rows = self._of_rows.copy()
        for row, id in zip(rows, ids, strict=True):
            of_rows[row] = self._held.get(id, 0)
        if of_rows != self._of_rows:
            self._of_rows = of_rows
            self.space.device.forward_stream.copy(self.memory.of_rows, torch.tensor(of_rows, dtype=REAL)[:, None])

    def forget(self) -> None:
        """The slots' memory may be cleared: each is filled again before it is read. All ranks must do so at once."""
        self._held.clear()

    def _wanted(self, own: dict[str, None]) -> dict[str, int]:
        """Each with a rank that has it open."""
        if not (self._ranks and self._sharding.pools_tokens):
            return dict.fromkeys(own, 0)
        everyones = self._ranks.exchange(" ".join(own).ljust((_ID_BYTES + 1) * self.space.limits.adapters).encode())
        return {id: rank for rank, ids in enumerate(everyones) for id in ids.decode().split()}

    def _file(self, id: str, owner: int) -> AdapterFile:
        if not self._ranks:
            return self._adapters[id]
        own = self._adapters[id].data if self._ranks.rank == owner else b""
        return AdapterFile(memoryview(self._ranks.broadcast(own, owner)))

    def _fill(self, slot: int, file: AdapterFile) -> None:
        stream, (factors, _) = self.space.device.forward_stream, matched(file, self._spec, self._advance)
        pieces, places, end = [], [], 0
        for site in self.sites.all:
            if own := factors.get(site.tensor):
                pieces.append(self._laid_out(own, site))
                places += [end, padded_factors(len(own.a), 0, 0)[0]]
                end += len(pieces[-1])
                self._advance(len(pieces[-1]))
            else:
                places += [0, 0]
        if pieces:
            stream.copy(self.memory.factors[slot - 1, :end], torch.cat(pieces))
        stream.copy(self.memory.places[slot - 1], torch.tensor(places, dtype=INT))
        self.fills += 1

    def _advance(self, numbers: int) -> None:
        self.progress += numbers
        if (now := time.monotonic()) - self._kept_alive >= _KEEP_ALIVE_SECONDS:
            self._kept_alive = now
            self._keep_alive()

    def _laid_out(self, factors: Factors, site: Site) -> Tensor:
        device, a, b = self.space.device, factors.a, factors.b[site.rows].float() * factors.scale
        if site.transposed:
            a, b = b.T, a.T
        rank, inputs, outputs = padded_factors(len(a), site.inputs, site.outputs)
        padded_a, padded_b = (torch.zeros(shape, dtype=device.dtype) for shape in ((rank, inputs), (outputs, rank)))
        padded_a[: len(a), : site.inputs], padded_b[: site.outputs, : len(a)] = a, b
        return device.lay_out_factors(padded_a, padded_b)
