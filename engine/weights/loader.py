"""A spec's weights, from a checkpoint to the device's layout."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from engine.device.interface import Device, Matrix
from engine.device.memory import lazy_zeros
from engine.parts.naming import EMBEDDING, HEAD
from engine.parts.part import Weight, weight
from engine.parts.spec import ModelSpec
from engine.weights.checkpoint import Checkpoint
from engine.weights.sharding import WHOLE, Sharding
from engine.weights.tensors import ModelTensors


@dataclass(frozen=True)
class DecoderWeights:
    config: ModelSpec
    embedding: Matrix
    norm: Tensor
    head: Matrix
    loader: "Loader"  # has those of the parts


class Loader:
    """The one way from a checkpoint to a device."""

    def __init__(self, device: Device, checkpoint: Checkpoint, config: ModelSpec, sharding: Sharding = WHOLE) -> None:
        self.device, self.checkpoint, self.config, self.sharding = device, checkpoint, config, sharding
        self.matrices: dict[Weight, Matrix] = {}  # this rank's
        self.vectors: dict[Weight, Tensor] = {}
        self.loaded: dict[Weight, None] = {}  # in order, with those that other ranks hold
        self._tensors = ModelTensors(checkpoint, config)
        self._vocab_size = config.vocab_size

    @cached_property
    def has_own_head(self) -> bool:
        """The first checkpoint decides."""
        return not self.config.tied_embeddings or self.heads_differ(self._tensors)

    def numbers(self, sharding: Sharding) -> float:
        """How many a rank holds."""
        head = [self.config.head] if HEAD in self._tensors else []
        return sum(each.numbers / sharding.split(each.axis).ranks for each in self.config.weights + head)

    def is_loaded_on_host(self) -> bool:
        """Whether another worker holds these weights already, going by one of the last matrices to be loaded."""
        last = [each for each in self.config.layers[-1][0].weights() if each.is_matrix][-1]
        return self.device.finds_packed(lambda: _stacked(self._rows(last)))

    def reload(self, checkpoint: Checkpoint) -> None:
        """Put another checkpoint of the same shapes where the first went."""
        self.checkpoint, self._tensors = checkpoint, ModelTensors(checkpoint, self.config)
        self.load(list(self.loaded))

    def heads_differ(self, tensors: ModelTensors) -> bool:
        """Some tied checkpoints hold the matrix twice, and a few of those have two that differ."""
        if HEAD not in tensors or EMBEDDING not in tensors:
            return False
        shape = self.config.vocab_size, self.config.hidden_size
        return not torch.equal(tensors.weight(HEAD, *shape), tensors.weight(EMBEDDING, *shape))

    def decoder(self, vocab_size: int | None = None) -> DecoderWeights:
        """With `vocab_size`, the vocabulary is cut or padded to it: models that share a tokenizer pad differently."""
        config, self._vocab_size = self.config, vocab_size or self.config.vocab_size
        head = config.head if self.has_own_head else config.embedding
        self.load(dict.fromkeys([config.embedding, head, *config.weights]))
        embedding, norm = self.matrices[config.embedding], self.vectors[config.norm.weight]
        return DecoderWeights(config, embedding, norm, self.matrices[head], self)

    def load(self, weights: Iterable[Weight]) -> None:
        """One that is on the device already keeps its addresses."""
        for each in weights:
            self.loaded[each] = None
            rows = self._rows(each)  # even another rank's: the checkpoint's digest must cover it all the same
            if not each.is_matrix:
                vector = torch.cat(rows).float()
                vector = vector + each.offset if each.offset else vector
                self.vectors[each] = upload(self.device, vector, self.vectors.get(each))
            elif self.sharding.holds(each):
                first, up = rows if each.gated else (_stacked(rows), None)
                self.matrices[each] = self.device.pack(first, up, self.matrices.get(each))
        self._tensors.release()

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        self.load([each := weight(name, outputs, inputs)])
        return self.matrices[each]

    def vector(self, name: str, size: int | None = None) -> Tensor:
        self.load([each := weight(name, size or self.config.hidden_size)])
        return self.vectors[each]

    def _rows(self, each: Weight) -> list[Tensor]:
        """This rank's, of each tensor."""
        split, rows = self.sharding.split(None if each.expert else each.axis), []
        for name, shape in each.tensors:
            is_tied = name == HEAD and self.config.tied_embeddings and HEAD not in self._tensors
            tensor = self._tensors.weight(EMBEDDING if is_tied else name, *shape)[split.own(shape[0])]
            tensor = each.by_head.taken_from(tensor) if each.by_head else tensor
            extra = self._vocab_size - shape[0] if each.by_token else 0
            rows.append(torch.nn.functional.pad(tensor, (0, 0, 0, extra)) if extra else tensor)
        return rows


def _stacked(parts: list[Tensor]) -> Tensor:
    """In a mapping of its own: malloc would keep the memory of most layers' for good."""
    if len(parts) == 1:
        return parts[0]
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return torch.cat(parts, out=lazy_zeros((sum(map(len, parts)), parts[0].shape[1]), dtype, huge_pages=True))


def upload(device: Device, tensor: Tensor, into: Tensor | None = None) -> Tensor:
    target = device.zeros(tuple(tensor.shape), tensor.dtype) if into is None else into
    source = tensor.contiguous()
    device.copy_stream.copy(target, source)
    device.copy_stream.record().wait()
    return target
