"""Reads from a GGUF file's header how many bytes its matrices take."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

from benchmarks.limits import NumberBytes

_STRING, _ARRAY = 8, 9
_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # of the other kinds of value
_ALIGNMENT = 32  # the default; another moves the last tensor's size by a few bytes


def number_bytes(path: Path) -> NumberBytes:
    """A tensor ends where the next begins, so this needs no table of the types, which differ between forks."""
    with path.open("rb") as file:
        try:
            magic, _, tensors, settings = _read(file, "4sIQQ")
            if magic != b"GGUF":
                raise ValueError
            for _ in range(settings):
                _string(file)
                _skip(file, *_read(file, "I"))
            found = sorted(_tensor(file) for _ in range(tensors))
            ends = [
                *(start for start, _, _ in found[1:]),
                path.stat().st_size - file.tell() - -file.tell() % _ALIGNMENT,
            ]
            sizes = {
                name: (end - start, math.prod(shape))
                for (start, name, shape), end in zip(found, ends, strict=True)
                if len(shape) > 1
            }
            if any(size <= 0 for size, _ in sizes.values()):
                raise ValueError
            head = sizes.get(b"output.weight") or sizes[b"token_embd.weight"]
            body = [size for name, size in sizes.items() if name.startswith(b"blk.")]
            return NumberBytes(sum(size for size, _ in body) / sum(count for _, count in body), head[0] / head[1])
        except (struct.error, ValueError, KeyError, ArithmeticError, MemoryError):
            raise ValueError(f"{path} is not a whole GGUF model") from None


def _tensor(file: BinaryIO) -> tuple[int, bytes, tuple[int, ...]]:
    name = _string(file)
    *shape, _, start = _read(file, f"{_read(file, 'I')[0]}QIQ")
    return start, name, tuple(shape)


def _skip(file: BinaryIO, kind: int) -> None:
    if kind == _STRING:
        _string(file)
    elif kind == _ARRAY:
        inner, count = _read(file, "IQ")
        for _ in range(count):
            _skip(file, inner)
    else:
        _read(file, f"{_WIDTHS[kind]}x")


def _string(file: BinaryIO) -> bytes:
    return file.read(*_read(file, "Q"))


def _read(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))
