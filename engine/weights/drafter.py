"""A drafter's weights on a device, and how other weights take their place."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.device.buffers import INT, REAL
from engine.device.interface import Device
from engine.errors import LaunchError
from engine.weights.checkpoint import Checkpoint
from engine.weights.drafter_tensors import DRAFT_IDS, DrafterKind, DrafterTensors
from engine.weights.examine import examine_weights
from engine.weights.loader import Loader, upload


class ReducedVocabulary:
    """The tokens that a head can draft."""

    def __init__(self, device: Device, size: int, whole_size: int, outputs: int) -> None:
        self.size, self._device = size, device
        self._ids, self._logits = device.zeros((size,), INT), device.zeros((outputs, whole_size), REAL)

    def read(self, checkpoint: Checkpoint) -> Tensor:
        offsets, whole_size = checkpoint.tensor(DRAFT_IDS, self.size), self._logits.shape[1]
        ids = offsets.long() + torch.arange(self.size)
        if ids.min() < 0 or ids.max() >= whole_size or len(ids.unique()) < self.size:
            raise LaunchError(f"the head's d2t does not map onto distinct tokens of a vocabulary of {whole_size}")
        return ids.int()

    def load(self, checkpoint: Checkpoint) -> None:
        upload(self._device, self.read(checkpoint), self._ids)
        upload(self._device, torch.full(self._logits.shape, -torch.inf), self._logits)

    def widened(self, logits: Tensor, count: Tensor) -> Tensor:
        self._device.spread(self._logits, logits, self._ids, count)
        return self._logits


class DrafterWeights:
    def __init__(
        self,
        loader: Loader,
        kind: DrafterKind,
        arithmetic: str,
        copies: tuple[str, ...],
        vocabulary: ReducedVocabulary | None = None,
    ) -> None:
        """`loader` has loaded them all. Raises LaunchError if its checkpoint has others, except for `copies`."""
        self.loader, self._vocabulary, config = loader, vocabulary, loader.config
        self.launch_digest = loader.checkpoint.finish(*copies)
        shapes = {name: shape for each in loader.loaded for name, shape in each.tensors}
        shapes |= {DRAFT_IDS: (vocabulary.size,)} if vocabulary else {}
        fused = {name: (each.shape, list(each.cuts)) for name, each in config.fused.items()}
        naming, scheme = config.naming, config.quantization and replace(config.quantization, skipped=())
        self.tensors = DrafterTensors(kind, arithmetic, shapes, fused, naming.renames, naming.ignored, copies, scheme)

    def examine(self, checkpoint: Checkpoint) -> None:
        """Raises LaunchError unless `replace` can take it."""
        weights = {name: shape for name, shape in self.tensors.shapes.items() if name != DRAFT_IDS}
        examine_weights(checkpoint, self.loader, weights, {})
        if self._vocabulary:
            self._vocabulary.read(checkpoint)

    def replace(self, checkpoint: Checkpoint, in_order: bool) -> None:
        self.loader.reload(checkpoint, in_order)
        if self._vocabulary:
            self._vocabulary.load(checkpoint)
