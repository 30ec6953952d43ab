"""The tensors of a checkpoint, single or sharded."""

import math
import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import LaunchError
from engine.identity import tensor_digest, weights_digest
from engine.weights.files import merge_shards
from engine.weights.header import DTYPES, TORCH_NAMES, read_header
from engine.weights.torch_file import TorchFileError, read_torch_file

_WEIGHT_DTYPES = [getattr(torch, name) for name in DTYPES]
_UNSCALED = "but has no scales that a quantization_config in config.json accounts for"

LazyTensor = tuple[str, tuple[int, ...], Callable[[], Tensor]]  # a tensor's name and shape, and what reads it
OnRead = Callable[[int], object]  # takes the size of each tensor that has been read, in numbers


class Checkpoint:
    """Hands each tensor out with its shape checked, and knows which were never asked for."""

    def __init__(self, source: Path | Iterable[LazyTensor], on_read: OnRead = lambda numbers: None) -> None:
        """`source` is a folder, or the tensors of an update."""
        self.folder = source if isinstance(source, Path) else "the update"
        self.keeps_digests = True
        self._on_read = on_read
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._digests: dict[str, str] = {}
        if isinstance(source, Path):
            source = _list_folder(source)
        for name, shape, reader in source:
            self.shapes[name], self._readers[name] = shape, reader

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def drop(self, is_ignored: Callable[[str], bool]) -> None:
        self.shapes = {name: shape for name, shape in self.shapes.items() if not is_ignored(name)}

    @property
    def numbers(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def dtype(self, name: str) -> torch.dtype:
        reader = self._readers[name]
        return reader.dtype if isinstance(reader, _Safetensor) and reader.dtype else reader().dtype

    def weight(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensor(name, *shape)
        if tensor.dtype not in _WEIGHT_DTYPES:
            raise LaunchError(f"{name} in {self.folder} is {tensor.dtype}, {_UNSCALED}")
        return tensor

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            is_packed = any(name.removesuffix("weight") + each in self for each in ("qweight", "weight_packed"))
            hint = "; it is quantized, but config.json has no quantization_config for that" * is_packed
            raise LaunchError(f"{self.folder} lacks the tensor {name}{hint}")
        if self.shapes[name] != shape:
            raise LaunchError(f"{name} in {self.folder} has shape {list(self.shapes[name])}; expected {list(shape)}")
        tensor = self._readers[name]()
        if self.keeps_digests:
            self._digests[name] = tensor_digest(str(tensor.dtype), [tensor.view(-1).view(torch.uint8).numpy().data])
        self._on_read(tensor.numel())
        return tensor

    @property
    def unread(self) -> list[str]:
        return [name for name in self.shapes if name not in self._digests]

    def finish(self, *ignored: str) -> str:
        """Refuse tensors that the model had no use for, unless their names end in `ignored`. Gives a digest."""
        unused = [name for name in self.unread if not name.endswith(ignored)]
        if unused:
            raise LaunchError(f"{self.folder} has {len(unused)} tensors that are not supported, such as {min(unused)}")
        return weights_digest(self._digests)


def _list_folder(folder: Path) -> list[LazyTensor]:
    return list(merge_shards(folder, lambda path: {each[0]: each for each in list_file(path)}).values())


def list_file(path: Path) -> list[LazyTensor]:
    try:
        return _list_torch(path) if path.suffix == ".bin" else _list_safetensors(path)
    except (OSError, ValueError, RuntimeError, TorchFileError) as error:
        raise LaunchError(f"cannot read {path}: {str(error).splitlines()[0]}") from None


@dataclass(frozen=True)
class _Safetensor:
    path: Path
    name: str
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    place: slice  # of its bytes in the file

    def __call__(self) -> Tensor:
        """Mapped for this tensor alone, so that memory stays low. `safe_open` would parse the header each time."""
        start, stop, skipped = self.place.start, self.place.stop, self.place.start % mmap.ALLOCATIONGRANULARITY
        try:
            if not self.dtype or start == stop or start % self.dtype.itemsize:
                with safe_open(self.path, "pt") as whole:
                    return whole.get_tensor(self.name)
            with self.path.open("rb", buffering=0) as file:
                size = skipped + stop - start
                memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start - skipped)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise LaunchError(f"cannot read {self.name} from {self.path}: {error}") from None
        return torch.frombuffer(memory, dtype=self.dtype, offset=skipped).view(self.shape)


def _list_safetensors(path: Path) -> list[LazyTensor]:
    with path.open("rb") as file:
        header, entries = read_header(file), list[LazyTensor]()
    for name, each in sorted(header.entries.items()):
        dtype = getattr(torch, TORCH_NAMES[each.dtype]) if each.dtype in TORCH_NAMES else None
        entries.append((name, each.shape, _Safetensor(path, name, dtype, each.shape, header.place(name))))
    return entries


def _list_torch(path: Path) -> list[LazyTensor]:
    tensors = read_torch_file(path)
    if not all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in tensors.items()):
        raise TorchFileError("it holds more than named tensors; save the model's state_dict() alone")
    return [(name, tuple(tensor.shape), tensor.contiguous) for name, tensor in tensors.items()]
