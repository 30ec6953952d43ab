"""The adapters that a rank can serve. Their files stay mapped, and take the device's memory only while in a slot."""

import logging
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from engine.errors import LaunchError
from engine.limits import MOST_ADAPTER_BYTES, Limits
from engine.lora.file import AdapterError, AdapterFile, Copy
from engine.lora.matching import DTYPES, Factors, matched
from engine.lora.sites import slot_numbers
from engine.parts.naming import EMBEDDING, HEAD
from engine.weights.checkpoint import Checkpoint, OnRead
from engine.weights.loader import Loader
from engine.weights.tensors import ModelTensors

log = logging.getLogger(__name__)


class Adapters:
    def __init__(self, loader: Loader, limits: Limits, folder: Path) -> None:
        """`folder` is the model's at launch."""
        self._spec, self._sharding, self._dtype = loader.config, loader.sharding, loader.device.dtype
        self._limits, self._folder = limits, folder
        self._files: dict[str, AdapterFile] = {}

    def __contains__(self, id: object) -> bool:
        return id in self._files

    def __getitem__(self, id: str) -> AdapterFile:
        return self._files[id]

    def open(self, path: Path, on_read: OnRead = lambda numbers: None) -> str:
        """Gives the id of a file that will fit a slot. Raises AdapterError. Any thread may call it."""
        if not self._limits.adapters:
            raise AdapterError("this worker has set no memory aside for adapters; launch it with --enable-lora")
        try:  # unlike a mapping of Python's, this keeps no descriptor open
            mapped = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
        except (OSError, RuntimeError) as error:
            raise AdapterError(f"cannot read {path}: {error}") from None
        file = AdapterFile(mapped.numpy().data)
        if (id := file.digest()) not in self._files:
            factors, unserved = matched(file, self._spec, on_read)
            self._check_factors(factors, on_read)
            for name, copy in file.recipe.copies.items():
                self._check_copy(name, copy, on_read)
            if unserved:
                log.warning("%d modules of an adapter are in parts that text skips: %s", len(unserved), unserved[0])
            self._files[id] = file
        return id

    def close(self, id: str) -> None:
        """No later plan may name it."""
        self._files.pop(id, None)

    def _check_factors(self, factors: dict[str, Factors], on_read: OnRead) -> None:
        limits, dtype = self._limits, self._dtype
        for a, b, scale, module in factors.values():
            if len(a) > limits.adapter_rank:
                raise AdapterError(f"{module} has rank {len(a)}, but --max-lora-rank is {limits.adapter_rank}")
            if not torch.stack([a.abs().max().float(), b.abs().max().float() * scale]).to(dtype).isfinite().all():
                raise AdapterError(f"{module} has values that are not finite in {str(dtype).removeprefix('torch.')}")
            on_read(a.numel() + b.numel())
        ranks = {name: len(each.a) for name, each in factors.items()}
        size = slot_numbers(self._spec, self._sharding, lambda name: ranks.get(name, 0)) * dtype.itemsize
        if size > MOST_ADAPTER_BYTES:
            raise AdapterError(
                f"the adapter takes {size} bytes on a rank, and the limit is {MOST_ADAPTER_BYTES}; merge it into the"
                " model, and serve that"
            )
        if size > limits.adapter_bytes:
            raise AdapterError(
                f"the adapter takes {size / 2**20:.1f} MiB, but memory allows {limits.adapter_bytes / 2**20:.1f} for"
                f" each of {limits.adapters}; lower --max-loras-per-batch"
            )

    def _check_copy(self, stored: str, copy: Copy, on_read: OnRead) -> None:
        """It goes by the weights at launch, so that workers agree whatever updates they have had."""
        spec, name = self._spec, self._spec.naming.ours(stored)
        try:
            tensors = ModelTensors(Checkpoint(self._folder, on_read), spec)
            name = EMBEDDING if name == HEAD and HEAD not in tensors else name
            shape = spec.shapes.get(EMBEDDING if name == HEAD else name)
            ours = tensors.weight(name, *shape) if shape else None
        except LaunchError as error:
            raise AdapterError(f"cannot compare the adapter's copy of {stored} with the model's: {error}") from None
        # The trainer may have loaded the model in fewer bits than it saved the copy in.
        if ours is None or all(_digest(ours.to(loaded), copy) != copy.digest for loaded in DTYPES.values()):
            raise AdapterError(
                f"the adapter brings a {stored} of its own, which is not this model's; merge the adapter into the"
                " model that it was trained with, and serve that"
            )


def _digest(tensor: Tensor, like: Copy) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.to(DTYPES[like.dtype]).contiguous().view(-1).view(torch.uint8).numpy().data)
