"""An adapter as it goes from a router to the ranks: one safetensors file, with the same bytes for the same content.

Its tensors are `MODULE.A`, [rank, inputs], and `MODULE.B`, [outputs, rank], under PEFT's names for the modules.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, cast, get_args

import msgspec
import xxhash
from msgspec import Meta, Struct

from engine.errors import LaunchError
from engine.lora.patterns import check_patterns, matches
from engine.weights.header import ITEM_BYTES, Entry, encode_header, header_of

VERSION = 1
Dtype = Literal["BF16", "F16", "F32"]  # as safetensors names them
FLOATS = get_args(Dtype)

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

    def __post_init__(self) -> None:
        check_patterns(self.rank_pattern | self.alpha_pattern)

    def rank_and_scale(self, key: str) -> tuple[int, float]:
        """Of a module or a parameter. The first pattern that matches the end of its name decides."""
        rank = next((value for pattern, value in self.rank_pattern.items() if matches(pattern, key)), self.r)
        alpha = next((value for pattern, value in self.alpha_pattern.items() if matches(pattern, key)), self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


class _Metadata(Struct):
    baton_adapter: str  # the version
    recipe: str = ""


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
                if dtype not in FLOATS or len(shape) != 2 or 0 in shape:
                    raise ValueError(f"{name} is not a matrix of floats")
            if not self.tensors or self.tensors.keys() != {f"{name}.{half}" for name in self.modules for half in "AB"}:
                raise ValueError("its tensors are not pairs of factors")
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise AdapterError(f"cannot read a staged adapter: {error}") from None

    @property
    def modules(self) -> list[str]:
        return sorted({name[:-2] for name in self.tensors})

    def digest(self) -> str:
        """The adapter's id."""
        return xxhash.xxh3_128_hexdigest(self.data)


def write_adapter_file(path: Path, recipe: Recipe, tensors: Mapping[str, Stored]) -> str:
    """Gives the adapter's id."""
    names = sorted(tensors, key=lambda name: (-ITEM_BYTES[tensors[name].dtype], name))  # so that all are aligned
    entries, end, digest = {}, 0, xxhash.xxh3_128()
    for name in names:
        dtype, shape, data = tensors[name]
        entries[name] = Entry(dtype, shape, (end, end := end + len(data)))
    header = encode_header(entries, _Metadata(str(VERSION), msgspec.json.encode(recipe).decode()))
    with path.open("wb") as file:
        for piece in (memoryview(header), *(tensors[name].data for name in names)):
            file.write(piece)
            digest.update(piece)
    return digest.hexdigest()


def split(data: memoryview) -> tuple[bytes, dict[str, Stored]]:
    """A safetensors file's metadata, as JSON, and views of its tensors, of whatever types. Raises ValueError."""
    header = header_of(data)
    return header.metadata, {
        name: Stored(cast(Dtype, entry.dtype), entry.shape, data[header.place(name)])
        for name, entry in sorted(header.entries.items())
    }
