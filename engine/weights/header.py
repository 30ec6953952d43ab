"""The header of a safetensors file, which says where each tensor's bytes lie.

The library keeps that to itself. It cannot stream a file, and without torch it copies all the tensors under the GIL,
which would stall a router's streams.
"""

import math
import os
import struct
from collections.abc import Callable, Mapping
from typing import Annotated, BinaryIO, NamedTuple

import msgspec
from msgspec import Meta

DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}  # torch's names, and the file's
ID_DTYPES = {"int32": "I32", "int64": "I64"}
_BYTE_DTYPES = {"uint8": "U8", "int8": "I8", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}
STORED_DTYPES = DTYPES | ID_DTYPES | _BYTE_DTYPES  # with those of quantized checkpoints
TORCH_NAMES = {stored: name for name, stored in STORED_DTYPES.items()}
ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8, "I32": 4, "I64": 8} | dict.fromkeys(_BYTE_DTYPES.values(), 1)
LENGTH = struct.Struct("<Q")  # of the JSON that follows it

_METADATA = "__metadata__"
_MOST_BYTES = 100_000_000  # the format's limit
_MOST_DIMENSIONS = 8  # no weight has more, and their product could take minutes
_Count = Annotated[int, Meta(ge=0, lt=2**48)]


class Entry(msgspec.Struct, frozen=True):
    dtype: str  # which may be one that we have no use for
    shape: Annotated[tuple[_Count, ...], Meta(max_length=_MOST_DIMENSIONS)]
    data_offsets: tuple[_Count, _Count]

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class Header(NamedTuple):
    entries: dict[str, Entry]  # in the order of their bytes, which leave no gap
    metadata: bytes  # JSON
    size: int  # the offsets count from its end

    def place(self, name: str) -> slice:
        """Of a tensor's bytes in the file."""
        return slice(*(self.size + offset for offset in self.entries[name].data_offsets))


def read_header(file: BinaryIO) -> Header:
    """Raises ValueError unless the file is whole."""
    return _whole(lambda start, size: os.pread(file.fileno(), size, start), os.fstat(file.fileno()).st_size)


def header_of(data: memoryview) -> Header:
    """As `read_header`, of a file in memory."""
    return _whole(lambda start, size: data[start : start + size], len(data))


def parse_header(text: bytes | memoryview) -> Header:
    """From its JSON. Raises ValueError."""
    try:
        raw = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        metadata = bytes(raw.pop(_METADATA, b"{}"))
        entries = {name: msgspec.json.decode(each, type=Entry) for name, each in raw.items()}
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    entries, end = dict(sorted(entries.items(), key=lambda each: each[1].data_offsets)), 0
    for name, entry in entries.items():
        size = math.prod(entry.shape) * ITEM_BYTES[entry.dtype] if entry.dtype in ITEM_BYTES else entry.size
        if not 0 <= entry.size == size:
            raise ValueError(f"the bytes of {name:.120} do not match its shape")
        if entry.data_offsets[0] != end:
            raise ValueError(f"the bytes of {name:.120} do not follow those of the tensor before it")
        end += size
    return Header(entries, metadata, LENGTH.size + len(text))


def encode_header(entries: Mapping[str, Entry], metadata: object = None, size: int = 0) -> bytes:
    """Padded to `size` bytes at least, and so that the widest numbers after it are aligned."""
    text = msgspec.json.encode(entries if metadata is None else {_METADATA: metadata, **entries})
    text = text.ljust(max(size - LENGTH.size, len(text) + -len(text) % 8))
    return LENGTH.pack(len(text)) + text


def _whole(read: Callable[[int, int], bytes | memoryview], size: int) -> Header:
    length = int.from_bytes(read(0, LENGTH.size), "little")
    if length > min(size - LENGTH.size, _MOST_BYTES):
        raise ValueError("it has no header")
    header = parse_header(read(LENGTH.size, length))
    if (listed := header.size + sum(entry.size for entry in header.entries.values())) < size:
        raise ValueError("it has more bytes than its header lists")
    if listed > size:
        cut = next(name for name in header.entries if header.place(name).stop > size)
        raise ValueError(f"it ends before {cut:.120} does")
    return header
