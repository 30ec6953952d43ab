"""Reads and writes safetensors files as byte ranges, so that the router can do it without torch."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from disagg.weights.errors import UpdateFailed
from engine.identity import tensor_digest, weights_digest
from engine.machine.files import Stamp, stamp_of, start_writeback
from engine.parts.naming import Shape
from engine.weights.header import ITEM_BYTES, LENGTH, TORCH_NAMES, Entry, encode_header, read_header

_ENTRY_BYTES = 192  # more than a header's entry needs beside its name, even if it comes under a longer one
_ALIGNMENT = 4096
_CHUNK_BYTES = 4 << 20
_WRITEBACK_BYTES = 1 << 20  # a smaller tensor goes with the next


@dataclass(frozen=True)
class Stored:
    """A tensor in somebody else's file."""

    entry: Entry
    path: Path
    start: int
    stamp: Stamp  # of the file, when its header was read


def list_tensors(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise UpdateFailed(f"{path} is missing")
    try:
        with path.open("rb") as file:
            stamp, header = stamp_of(file.fileno()), read_header(file)
    except ValueError as error:
        raise UpdateFailed(f"{path} is not a whole safetensors file: {error}") from None
    return {name: Stored(entry, path, header.place(name).start, stamp) for name, entry in header.entries.items()}


def checkpoint_digest(tensors: Mapping[str, Stored]) -> str:
    """What a worker's `Checkpoint` makes of the same tensors."""
    digests = {}
    for name, stored in tensors.items():
        with stored.path.open("rb") as file:
            file.seek(stored.start)
            sizes = (min(_CHUNK_BYTES, left) for left in range(stored.entry.size, 0, -_CHUNK_BYTES))
            digests[name] = tensor_digest(f"torch.{TORCH_NAMES.get(stored.entry.dtype)}", map(file.read, sizes))
    return weights_digest(digests)


class Writer:
    """Lays tensors out in the order that they come, after room for a header that is written last."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        """`names` are all that may come."""
        self.path = path
        self.entries: dict[str, Entry] = {}
        room = LENGTH.size + sum(len(name.encode()) + _ENTRY_BYTES for name in names)
        self._data = math.ceil(room / _ALIGNMENT) * _ALIGNMENT
        self._used = 0

    def place(self, name: str, dtype: str, shape: Shape) -> int:
        """Where in the file the tensor's bytes go. One that comes again goes where it was."""
        if name not in self.entries:
            end = self._used + math.prod(shape) * ITEM_BYTES[dtype]
            self.entries[name], self._used = Entry(dtype, shape, (self._used, end)), end
        elif self.entries[name].dtype != dtype:
            raise UpdateFailed(f"{name} came as both {self.entries[name].dtype} and {dtype} in one update")
        return self._data + self.entries[name].data_offsets[0]

    def finish(self, copied: Mapping[str, Stored]) -> None:
        """Add the tensors that come from other files, and the header. The caller must sync the file."""
        with self.path.open("r+b") as target:
            in_order = sorted(copied, key=lambda name: (copied[name].path, copied[name].start))
            for (path, stamp), names in groupby(in_order, lambda name: (copied[name].path, copied[name].stamp)):
                with path.open("rb") as source:
                    for name in names:
                        stored = copied[name]
                        os.lseek(target.fileno(), self.place(name, stored.entry.dtype, stored.entry.shape), os.SEEK_SET)
                        _copy(source.fileno(), target.fileno(), stored.start, stored.entry.size)
                    if stamp_of(source.fileno()) != stamp:
                        raise UpdateFailed(f"{path} changed while it was being read")
            os.pwrite(target.fileno(), encode_header(self.entries, size=self._data), 0)


def _copy(source: int, target: int, start: int, size: int) -> None:
    """Stops short only if the source has shrunk, which its stamp then shows."""
    while size and (sent := os.sendfile(target, source, start, min(size, _CHUNK_BYTES))):
        start, size = start + sent, size - sent
        if sent >= _WRITEBACK_BYTES:
            start_writeback(target)
