"""A spec's weights, from a checkpoint to the device's layout."""

import math
import random
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby

import torch
from torch import Tensor

from engine.device.interface import Device, Matrix
from engine.device.memory import lazy_zeros
from engine.device.quantized import Quantized, Source, floats, joined
from engine.errors import LaunchError
from engine.formats import Format, rounded_format
from engine.identity import digest_of
from engine.machine.memory import return_freed_memory
from engine.parts.naming import EMBEDDING, HEAD
from engine.parts.part import Weight, weight
from engine.parts.spec import ModelSpec
from engine.weights.checkpoint import Checkpoint
from engine.weights.rounding import rounded
from engine.weights.sharding import WHOLE, Sharding
from engine.weights.tensors import ModelTensors

_RUNS = 32  # in which an update's weights are shuffled; neighbours may be cut from one fused tensor
_SCALES_SHARE = 1.07  # our formats repeat scales that a checkpoint has once for a row or a block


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
        self._stored_formats: dict[Weight, Format | None] = {}

    @cached_property
    def has_own_head(self) -> bool:
        """The first checkpoint decides."""
        return not self.config.tied_embeddings or self.heads_differ(self._tensors)

    @property
    def number_format(self) -> str:
        """With everything, beside the tensors, that decides the values of the weights that it has loaded."""
        formats = [self._stored_format(each) for each in self.loaded if each.is_matrix]
        if not (self.config.quantization and any(formats)):
            return self.device.number_format
        stored = f"{self.config.quantization.method} {digest_of(self.config.quantization, formats)[:8]}"
        return f"{self.device.number_format}, stored as {stored}"

    def weight_bytes(self, sharding: Sharding = WHOLE) -> int:
        """Of a rank's memory."""
        whole = self.config.weights + ([self.config.head] if HEAD in self._tensors else [])
        weights = [piece for each in whole for piece in self._pieces(each)]
        numbers = ((each, each.numbers / sharding.split(each.axis).ranks) for each in weights)
        return int(sum(count * self.device.number_bytes(self._format(each)) for each, count in numbers))

    def drafter_bytes(self, checkpoints: Iterable[Checkpoint]) -> int:
        """About what these take on the same device, going by their tensors alone."""
        total = 0.0
        for checkpoint in checkpoints:
            for name, shape in checkpoint.shapes.items():
                if not (dtype := checkpoint.dtype(name)).is_floating_point or dtype.itemsize == 1:
                    total += math.prod(shape) * dtype.itemsize * _SCALES_SHARE
                else:
                    is_sensitive = "layer" not in name
                    format = self._rounding(shape[-1], is_sensitive) if len(shape) > 1 else None
                    total += math.prod(shape) * self.device.number_bytes(format)
        return int(total)

    def is_loaded_on_host(self) -> bool:
        """Whether another worker holds these weights already, going by one of the last matrices to be loaded."""
        last = [each for each in self.config.layers[-1][0].weights() if each.is_matrix][-1]
        last = self._pieces(last)[-1]
        return self.device.finds_packed(lambda: _stacked(self._sources(last, self._rows(last, self._tensors))))

    def reload(self, checkpoint: Checkpoint, in_order: bool) -> None:
        """Put another checkpoint of the same shapes where the first went. A group's ranks must read it `in_order`."""
        self.checkpoint, self._tensors = checkpoint, ModelTensors(checkpoint, self.config)
        weights, size = list(self.loaded), -(-len(self.loaded) // _RUNS)
        runs = [weights[start : start + size] for start in range(0, len(weights), size)]
        # A host's workers reload at once. In one order, one would pack each matrix while the others waited for it.
        if not in_order and self.device.room_to_share() >= self._packed_bytes():
            random.Random().shuffle(runs)
        self.load([each for run in runs for each in run])

    def check_quantized(self, tensors: ModelTensors) -> None:
        """Reads an update's quantized matrices. Raises LaunchError unless `reload` can take them as they are."""
        for each in self.loaded:
            if any(tensors.is_quantized(name) for name, _ in each.tensors):
                self._check(each, self._rows(each, tensors))
        tensors.release()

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

    def load(self, weights: Collection[Weight]) -> None:
        """One that is on the device already keeps its addresses."""
        self._check_experts(weights)
        for each in weights:
            for piece in (pieces := self._pieces(each)):
                self.loaded[piece] = None
                self._load(piece)
            if len(pieces) > 1:
                packed = tuple(self.matrices[piece] for piece in pieces)
                outputs = sum(piece.outputs for piece in packed)
                self.matrices[each] = Matrix(packed[0].data, outputs, packed[0].inputs, pieces=packed)
        self._tensors.release()

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        self.load([each := weight(name, outputs, inputs)])
        return self.matrices[each]

    def vector(self, name: str, size: int | None = None) -> Tensor:
        self.load([each := weight(name, size or self.config.hidden_size)])
        return self.vectors[each]

    def _packed_bytes(self) -> int:
        return sum(matrix.data.nbytes for matrix in self.matrices.values())

    def _check_experts(self, weights: Iterable[Weight]) -> None:
        """One kernel runs all of a layer's."""
        formats: dict[tuple[str, str], Format | None] = {}
        for each in weights:
            if (kin := each.expert_kin) and formats.setdefault(kin, format := self._format(each)) != format:
                raise LaunchError(f"{kin[0]} in {self.checkpoint.folder} has {kin[1]} in more than one format")

    def _load(self, each: Weight) -> None:
        if each.is_matrix and not each.expert and self._stored_format(each):
            return_freed_memory()  # decoding the one before has left holes, which would add up to the peak
        rows = self._rows(each, self._tensors)  # even another rank's: the checkpoint's digest must cover it
        if not each.is_matrix:
            vector = torch.cat([floats(row) for row in rows]).float()
            vector = vector + each.offset if each.offset else vector
            self.vectors[each] = upload(self.device, vector, self.vectors.get(each))
        elif self.sharding.holds(each):
            rows = self._sources(each, rows)
            first, up = rows if each.gated else (_stacked(rows), None)
            self.matrices[each] = self.device.pack(first, up, self.matrices.get(each))

    def _pieces(self, each: Weight) -> list[Weight]:
        """Stacked tensors that differ in format are matrices of their own."""
        if not each.is_matrix or each.gated or self._stored_format(each) or each in self.loaded:
            return [each]
        runs = groupby(each.tensors, lambda tensor: self._tensors.format(tensor[0], *tensor[1]))
        return [replace(each, tensors=tuple(run)) for _, run in runs]

    def _stored_format(self, each: Weight) -> Format | None:
        """The first checkpoint decides. A gate and an up projection that differ in format are taken as floats."""
        if each not in self._stored_formats:
            formats = {self._tensors.format(name, *shape) for name, shape in each.tensors}
            self._stored_formats[each] = formats.pop() if len(formats) == 1 and not each.by_head else None
        return self._stored_formats[each]

    def _format(self, each: Weight) -> Format | None:
        """None leaves it to the device."""
        if not each.is_matrix or each.by_head:
            return None
        return self._stored_format(each) or self._rounding(each.inputs, each.is_sensitive)

    def _rounding(self, inputs: int, is_sensitive: bool) -> Format | None:
        return rounded_format(self.device.quantization, inputs, is_sensitive) if self.device.quantization else None

    def _sources(self, each: Weight, rows: list[Source]) -> list[Source]:
        """In the matrix's format. An update may bring floats for one that was quantized."""
        format, order = self._format(each), self._check(each, rows)
        rows = rows if self._stored_format(each) else [floats(row) for row in rows]
        return [rounded(row, format, order) if format and isinstance(row, Tensor) else row for row in rows]

    def _check(self, each: Weight, rows: list[Source]) -> Tensor | None:
        """Gives the order of the inputs, which those that stay quantized must share."""
        if not (format := self._stored_format(each)):
            return None
        coded = {name: row for (name, _), row in zip(each.tensors, rows, strict=True) if isinstance(row, Quantized)}
        first, order = next(((name, row.order) for name, row in coded.items()), ("", None))
        for name, row in coded.items():
            if row.format != format:
                raise LaunchError(f"{name} is {row.format}, but the served model has it in {format}")
            if order is not None and row.order is not None and not torch.equal(row.order, order):
                raise LaunchError(f"{name} and {first} are multiplied as one matrix, but their g_idx differ")
        return order

    def _rows(self, each: Weight, tensors: ModelTensors) -> list[Source]:
        """This rank's, of each tensor."""
        split, rows = self.sharding.split(None if each.expert else each.axis), []
        for name, shape in each.tensors:
            is_tied = name == HEAD and self.config.tied_embeddings and HEAD not in tensors
            source = tensors.source(EMBEDDING if is_tied else name, *shape)[split.own(shape[0])]
            source = each.by_head.taken_from(floats(source)) if each.by_head else source
            rows.append(_padded(source, self._vocab_size - shape[0]) if each.by_token else source)
        return rows


def _padded(source: Source, extra: int) -> Source:
    def pad(table: Tensor) -> Tensor:
        if extra <= 0:
            return table[: len(table) + extra]
        return torch.cat([table, table.new_zeros(extra, *table.shape[1:])])

    return source.map(pad) if isinstance(source, Quantized) else pad(source)


def _stacked(parts: list[Source]) -> Source:
    if len(parts) == 1:
        return parts[0]
    if coded := [part for part in parts if isinstance(part, Quantized)]:
        return joined(coded, _concatenated)
    return _concatenated([floats(part) for part in parts])


def _concatenated(parts: list[Tensor]) -> Tensor:
    """In a mapping of its own: malloc would keep the memory of most layers' for good."""
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return torch.cat(parts, out=lazy_zeros((sum(map(len, parts)), parts[0].shape[1]), dtype, huge_pages=True))


def upload(device: Device, tensor: Tensor, into: Tensor | None = None) -> Tensor:
    target = device.zeros(tuple(tensor.shape), tensor.dtype) if into is None else into
    source = tensor.contiguous()
    device.copy_stream.copy(target, source)
    device.copy_stream.record().wait()
    return target
