"""The tensors of a safetensors checkpoint, single or sharded."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import LaunchError
from engine.model.config import read_json

_WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Checkpoint:
    """Hands each tensor out with its shape checked, and knows which were never asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.on_read: Callable[[int], None] = lambda numbers: None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        self._digests: dict[str, str] = {}
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not a mapping)
                        self._files[name], self.shapes[name] = path, tuple(file.get_slice(name).get_shape())
            except (OSError, SafetensorError) as error:
                raise LaunchError(f"cannot read {path}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    @property
    def numbers(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def weight(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensor(name, *shape)
        if tensor.dtype not in _WEIGHT_DTYPES:
            raise LaunchError(f"{name} in {self.folder} is {tensor.dtype}; quantized checkpoints are not supported")
        return tensor

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise LaunchError(f"{self.folder} lacks the tensor {name}")
        if self.shapes[name] != shape:
            raise LaunchError(f"{name} in {self.folder} has shape {list(self.shapes[name])}; expected {list(shape)}")
        with safe_open(self._files[name], "pt") as file:  # mapped for this tensor alone, so that memory stays low
            tensor = file.get_tensor(name)
        self._digests[name] = f"{tensor.dtype}{xxhash.xxh3_128_hexdigest(tensor.view(-1).view(torch.uint8).numpy())}"
        self.on_read(tensor.numel())
        return tensor

    def finish(self, *ignored: str) -> str:
        """Refuse tensors that the model had no use for, unless their names end in `ignored`. Gives a digest."""
        unused = [name for name in self.shapes.keys() - self._digests if not name.endswith((".inv_freq", *ignored))]
        if unused:
            raise LaunchError(f"{self.folder} has {len(unused)} tensors that are not supported, such as {min(unused)}")
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise LaunchError(f"{folder} has no .safetensors weights; other formats are not supported")
