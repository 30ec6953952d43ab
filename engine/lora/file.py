"""An adapter as it goes from a router to the ranks: one safetensors file, with the same bytes for the same content.

Its tensors are `MODULE.A`, [rank, inputs], and `MODULE.B`, [outputs, rank], under PEFT's names for the modules.
"""

import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, cast

import msgspec
import xxhash
from msgspec import Meta, Struct

from engine.errors import LaunchError

VERSION = 1
Dtype = Literal["BF16", "F16", "F32"]  # as safetensors names them
NUMBER_BYTES = {"BF16": 2, "F16": 2, "F32": 4}

_LENGTH = struct.Struct("<Q")
_Size = Annotated[int, Meta(ge=1, lt=2**31)]


class AdapterError(LaunchError):
    """An adapter cannot be served. The message is one line and says why."""


class Stored(NamedTuple):
    dtype: Dtype
    shape: tuple[int, ...]
    data: memoryview


class Copy(Struct, frozen=True):
    """Of a matrix of the base model, which PEFT saved beside the adapter."""

    dtype: Dtype
    digest: str


class Recipe(Struct, frozen=True):
    """What decides an adapter's arithmetic beside its tensors. The fields are PEFT's, but for `copies`."""

    r: _Size = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, _Size] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: tuple[str, ...] = ()
    copies: dict[str, Copy] = {}

    def rank_and_scale(self, key: str) -> tuple[int, float]:
        """Of a module or a parameter. The first pattern that matches the end of its name decides."""

        def matches(pattern: str) -> bool:
            return bool(re.match(rf"(.*\.)?({pattern})$", key))

        rank = next((value for pattern, value in self.rank_pattern.items() if matches(pattern)), self.r)
        alpha = next((value for pattern, value in self.alpha_pattern.items() if matches(pattern)), self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


class _Metadata(Struct):
    baton_adapter: str  # the version
    recipe: str = ""


class _Header(Struct):
    dtype: str
    shape: tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...]
    data_offsets: tuple[int, int]


class AdapterFile:
    def __init__(self, source: Path | memoryview) -> None:
        """Raises AdapterError."""
        try:
            self.data = memoryview(source.read_bytes()) if isinstance(source, Path) else source
            described, self.tensors = split(self.data)
            metadata = msgspec.json.decode(described, type=_Metadata)
            if metadata.baton_adapter != str(VERSION):
                raise ValueError(f"it has version {metadata.baton_adapter}, and this release reads {VERSION}")
            self.recipe = msgspec.json.decode(metadata.recipe, type=Recipe)
            for name, (dtype, shape, _) in self.tensors.items():
                if dtype not in NUMBER_BYTES or len(shape) != 2 or 0 in shape:
                    raise ValueError(f"{name} is not a matrix of floats")
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise AdapterError(f"cannot read a staged adapter: {error}") from None

    def digest(self) -> str:
        """The adapter's id."""
        return xxhash.xxh3_128_hexdigest(self.data)


def write_adapter_file(path: Path, recipe: Recipe, tensors: Mapping[str, Stored]) -> str:
    """Gives the adapter's id."""
    names = sorted(tensors, key=lambda name: (-NUMBER_BYTES[tensors[name].dtype], name))  # so that all are aligned
    headers: dict[str, object] = {"__metadata__": _Metadata(str(VERSION), msgspec.json.encode(recipe).decode())}
    end = 0
    for name in names:
        dtype, shape, data = tensors[name]
        headers[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end := end + len(data))}
    header, digest = msgspec.json.encode(headers), xxhash.xxh3_128()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        for piece in (memoryview(_LENGTH.pack(len(header)) + header), *(tensors[name].data for name in names)):
            file.write(piece)
            digest.update(piece)
    return digest.hexdigest()


def split(data: memoryview) -> tuple[bytes, dict[str, Stored]]:
    """A safetensors file's metadata, as JSON, and views of its tensors. Raises ValueError.

    The library would copy them all under the GIL, and so stall a router's streams for a second or more.
    """
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        headers = msgspec.json.decode(data[_LENGTH.size : start], type=dict[str, msgspec.Raw])
        metadata, body = bytes(headers.pop("__metadata__", b"{}")), data[start:]
        tensors = {name: _stored(raw, body) for name, raw in sorted(headers.items())}
    except (struct.error, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not a safetensors file: {error}") from None
    if sum(len(each.data) for each in tensors.values()) != len(body):
        raise ValueError("its size is not that of its tensors")
    return metadata, tensors


def _stored(raw: msgspec.Raw, body: memoryview) -> Stored:
    header = msgspec.json.decode(raw, type=_Header)
    data = body[slice(*header.data_offsets)]
    if header.dtype in NUMBER_BYTES and len(data) != math.prod(header.shape) * NUMBER_BYTES[header.dtype]:
        raise ValueError("it is cut short")
    return Stored(cast(Dtype, header.dtype), header.shape, data)  # each caller refuses other types
