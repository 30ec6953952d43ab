"""Reads and writes safetensors files as byte ranges, so that the router can do it without torch."""

import math
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import msgspec

from disagg.weights.errors import UpdateFailed
from engine.identity import tensor_digest, weights_digest
from engine.machine.files import start_writeback

Shape = tuple[int, ...]

DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}  # torch's names, and the file's
ID_DTYPES = {"int32": "I32", "int64": "I64"}
_BYTE_DTYPES = {"uint8": "U8", "int8": "I8", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}
STORED_DTYPES = DTYPES | ID_DTYPES | _BYTE_DTYPES  # with those of quantized checkpoints
TORCH_NAMES = {stored: name for name, stored in STORED_DTYPES.items()}
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8, "I32": 4, "I64": 8} | dict.fromkeys(_BYTE_DTYPES.values(), 1)
LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000  # the format's limit
_ENTRY_BYTES = 192  # more than a header's entry needs beside its name, even if it comes under a longer one
_MOST_DIMENSIONS = 8  # no weight has more, and their product could take minutes
_ALIGNMENT = 4096
_CHUNK_BYTES = 4 << 20
_WRITEBACK_BYTES = 1 << 20  # a smaller tensor goes with the next


class Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


@dataclass(frozen=True)
class Stored:
    """A tensor in somebody else's file."""

    entry: Entry
    path: Path
    start: int
    stamp: tuple[int, int]  # of the file, when its header was read


def stamp_of(file: Path | int) -> tuple[int, int]:
    """Changes when the file does."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def list_tensors(paths: Iterable[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for path in paths:
        if not path.is_file():
            raise UpdateFailed(f"{path} is missing")
        try:
            listed = _read_header(path)
        except (struct.error, ValueError) as error:
            raise UpdateFailed(f"{path} is not a whole safetensors file: {error}") from None
        if twice := min(found.keys() & listed.keys(), default=None):
            raise UpdateFailed(f"{twice} is in both {found[twice].path} and {path}; remove the one that is out of date")
        found |= listed
    return found


def checkpoint_digest(tensors: Mapping[str, Stored]) -> str:
    """What a worker's `Checkpoint` makes of the same tensors."""
    digests = {}
    for name, stored in tensors.items():
        with stored.path.open("rb") as file:
            file.seek(stored.start)
            sizes = (min(_CHUNK_BYTES, left) for left in range(stored.entry.size, 0, -_CHUNK_BYTES))
            digests[name] = tensor_digest(f"torch.{TORCH_NAMES.get(stored.entry.dtype)}", map(file.read, sizes))
    return weights_digest(digests)


def _read_header(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        stamp = size, _ = stamp_of(file.fileno())
        (length,) = LENGTH.unpack(file.read(LENGTH.size))
        if length > min(size, _MAX_HEADER_BYTES):
            raise ValueError("it has no header")
        entries, data = parse_header(file.read(length)), LENGTH.size + length
    if cut := [name for name, entry in entries.items() if entry.data_offsets[1] > size - data]:
        raise ValueError(f"it ends before {cut[0]} does")
    return {name: Stored(entry, path, data + entry.data_offsets[0], stamp) for name, entry in entries.items()}


def parse_header(text: bytes) -> dict[str, Entry]:
    """Raises ValueError."""
    try:
        header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        entries = {name: msgspec.json.decode(raw, type=Entry) for name, raw in header.items() if name != "__metadata__"}
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    for name, entry in entries.items():
        is_known = entry.dtype in _ITEM_BYTES and len(entry.shape) <= _MOST_DIMENSIONS
        size = math.prod(entry.shape) * _ITEM_BYTES[entry.dtype] if is_known else entry.size
        if entry.data_offsets[0] < 0 or not 0 <= entry.size == size:
            raise ValueError(f"the bytes of {name} do not match its shape")
    return entries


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
            end = self._used + math.prod(shape) * _ITEM_BYTES[dtype]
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
            room = self._data - LENGTH.size
            os.pwrite(target.fileno(), LENGTH.pack(room) + msgspec.json.encode(self.entries).ljust(room), 0)


def _copy(source: int, target: int, start: int, size: int) -> None:
    """Stops short only if the source has shrunk, which its stamp then shows."""
    while size and (sent := os.sendfile(target, source, start, min(size, _CHUNK_BYTES))):
        start, size = start + sent, size - sent
        if sent >= _WRITEBACK_BYTES:
            start_writeback(target)
