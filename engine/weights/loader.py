"""A decoder's weights, from their Hugging Face names to the device's layout."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from engine.device.interface import Device, Matrix
from engine.device.memory import lazy_zeros
from engine.families.config import Experts, ModelConfig
from engine.weights.checkpoint import Checkpoint
from engine.weights.sharding import WHOLE, Sharding, Split

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class DenseWeights:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class ExpertWeights:
    router: Matrix
    normalise: bool
    experts: dict[int, DenseWeights]  # this rank's


@dataclass(frozen=True)
class BlockWeights:
    input_norm: Tensor | None  # an EAGLE head's first block has none
    qkv: Matrix
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    output: Matrix
    output_bias: Tensor | None
    mlp_norm: Tensor
    mlp: DenseWeights | ExpertWeights


@dataclass(frozen=True)
class DecoderWeights:
    config: ModelConfig
    embedding: Matrix
    blocks: list[BlockWeights]
    norm: Tensor
    head: Matrix
    sharding: Sharding  # of the blocks; every rank has the rest whole


class Loader:
    """The one way from a checkpoint to a device."""

    def __init__(self, device: Device, checkpoint: Checkpoint, config: ModelConfig, sharding: Sharding = WHOLE) -> None:
        self.device, self.checkpoint, self.config, self.sharding = device, checkpoint, config, sharding
        # What it has put on the device, in order. A reload goes round them once.
        self._matrices: deque[Matrix] = deque()
        self._vectors: deque[Tensor] = deque()
        self._overwrites = False

    @cached_property
    def has_own_head(self) -> bool:
        """The first checkpoint decides."""
        return not self.config.tied_embeddings or self.heads_differ(self.checkpoint)

    def numbers(self, sharding: Sharding) -> float:
        """How many of the checkpoint's a rank holds."""
        return sum(math.prod(shape) * sharding.share_of(name) for name, shape in self.checkpoint.shapes.items())

    def is_loaded_on_host(self) -> bool:
        """Whether another worker holds these weights already, going by one of the last matrices to be loaded."""
        config = self.config
        name = f"model.layers.{config.layers - 1}.self_attn.o_proj.weight"
        shape = config.hidden_size, config.heads * config.head_dim
        return self.device.finds_packed(lambda: self._rows(name, self.sharding.attention, *shape))

    def reload(self, checkpoint: Checkpoint) -> None:
        """Put another checkpoint of the same shapes where `decoder` put the first."""
        self.checkpoint, self._overwrites = checkpoint, True
        self.decoder()

    def heads_differ(self, checkpoint: Checkpoint) -> bool:
        """Some tied checkpoints hold the matrix twice, and a few of those have two that differ."""
        if HEAD not in checkpoint or EMBEDDING not in checkpoint:
            return False
        shape = self.config.vocab_size, self.config.hidden_size
        return not torch.equal(checkpoint.weight(HEAD, *shape), checkpoint.weight(EMBEDDING, *shape))

    def decoder(self, vocab_size: int | None = None) -> DecoderWeights:
        """With `vocab_size`, the vocabulary is cut or padded to it: models that share a tokenizer pad differently."""
        config = self.config

        def vocabulary(name: str) -> Tensor:
            table = self.checkpoint.weight(name, config.vocab_size, config.hidden_size)
            extra = (vocab_size or config.vocab_size) - config.vocab_size
            return torch.nn.functional.pad(table, (0, 0, 0, extra)) if extra else table

        head = embedding = self._pack(vocabulary(EMBEDDING))
        if self.has_own_head:
            head = self._pack(vocabulary(EMBEDDING if config.tied_embeddings and HEAD not in self.checkpoint else HEAD))
        sparse = config.experts.layers if config.experts else ()
        blocks = [self.block(f"model.layers.{index}.", sparse=index in sparse) for index in range(config.layers)]
        return DecoderWeights(config, embedding, blocks, self.vector("model.norm.weight"), head, self.sharding)

    def block(
        self, prefix: str, inputs: int | None = None, input_norm: bool = True, sparse: bool = False
    ) -> BlockWeights:
        """`inputs` is the width that the attention reads, if it is not the hidden size."""
        config, split, attention = self.config, self.sharding.attention, f"{prefix}self_attn."
        hidden, queries, keys = config.hidden_size, config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {f"{attention}q_proj": queries, f"{attention}k_proj": keys, f"{attention}v_proj": keys}
        qkv = _stacked([self._rows(f"{name}.weight", split, size, inputs or hidden) for name, size in parts.items()])
        biases = [self._rows(f"{name}.bias", split, size) for name, size in parts.items() if config.qkv_bias]
        return BlockWeights(
            input_norm=self.vector(f"{prefix}input_layernorm.weight") if input_norm else None,
            qkv=self._pack(qkv),
            qkv_bias=self._upload(torch.cat(biases).float()) if biases else None,
            q_norm=self.vector(f"{attention}q_norm.weight", config.head_dim) if config.qk_norm else None,
            k_norm=self.vector(f"{attention}k_norm.weight", config.head_dim) if config.qk_norm else None,
            output=self._pack(self._rows(f"{attention}o_proj.weight", split, hidden, queries)),
            output_bias=self.vector(f"{attention}o_proj.bias")[split.own(hidden)] if config.output_bias else None,
            mlp_norm=self.vector(f"{prefix}post_attention_layernorm.weight"),
            mlp=(
                self._experts(f"{prefix}mlp.", config.experts)
                if sparse and config.experts
                else self._dense(f"{prefix}mlp.", config.intermediate_size, self.sharding.mlp)
            ),
        )

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self._pack(self.checkpoint.weight(name, outputs, inputs))

    def vector(self, name: str, size: int | None = None) -> Tensor:
        return self._upload(self.checkpoint.weight(name, size or self.config.hidden_size).float())

    def _dense(self, prefix: str, inner: int, split: Split) -> DenseWeights:
        gate, up, down = self._dense_tensors(prefix, inner, split)
        return DenseWeights(self._pack(gate, up), self._pack(down))

    def _dense_tensors(self, prefix: str, inner: int, split: Split) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.config.hidden_size
        gate, up = (self._rows(f"{prefix}{name}_proj.weight", split, inner, hidden) for name in ("gate", "up"))
        return gate, up, self._rows(f"{prefix}down_proj.weight", split, hidden, inner)

    def _experts(self, prefix: str, experts: Experts) -> ExpertWeights:
        own = {}
        for index in range(experts.count):
            if index in range(experts.count)[self.sharding.mlp.own(experts.count)]:
                own[index] = self._dense(f"{prefix}experts.{index}.", experts.size, Split())
            else:  # the checkpoint's digest must cover it all the same
                self._dense_tensors(f"{prefix}experts.{index}.", experts.size, Split())
        router = self.matrix(f"{prefix}gate.weight", experts.count, self.config.hidden_size)
        return ExpertWeights(router, experts.normalise, own)

    def _rows(self, name: str, split: Split, *shape: int) -> Tensor:
        return self.checkpoint.weight(name, *shape)[split.own(shape[0])]

    def _pack(self, weight: Tensor, up: Tensor | None = None) -> Matrix:
        self._matrices.append(self.device.pack(weight, up, self._matrices.popleft() if self._overwrites else None))
        return self._matrices[-1]

    def _upload(self, tensor: Tensor) -> Tensor:
        self._vectors.append(upload(self.device, tensor, self._vectors.popleft() if self._overwrites else None))
        return self._vectors[-1]


def _stacked(parts: list[Tensor]) -> Tensor:
    """In a mapping of its own: malloc would keep the memory of most layers' for good."""
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return torch.cat(parts, out=lazy_zeros((sum(map(len, parts)), parts[0].shape[1]), dtype, huge_pages=True))


def upload(device: Device, tensor: Tensor, into: Tensor | None = None) -> Tensor:
    target = device.zeros(tuple(tensor.shape), tensor.dtype) if into is None else into
    source = tensor.contiguous()
    device.copy_stream.copy(target, source)
    device.copy_stream.record().wait()
    return target
