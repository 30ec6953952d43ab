"""A decoder's weights, from their Hugging Face names to the device's layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.device.interface import Device, Matrix
from engine.model.checkpoint import Checkpoint
from engine.model.config import ModelConfig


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
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class DecoderWeights:
    config: ModelConfig
    embedding: Matrix
    blocks: list[BlockWeights]
    norm: Tensor
    head: Matrix


class Loader:
    """The one way from a checkpoint to a device."""

    def __init__(self, device: Device, checkpoint: Checkpoint, config: ModelConfig) -> None:
        self.device, self.checkpoint, self.config = device, checkpoint, config

    def decoder(self, vocab_size: int | None = None) -> DecoderWeights:
        """With `vocab_size`, the vocabulary is cut or padded to it: models that share a tokenizer pad differently."""
        config = self.config

        def vocabulary(name: str) -> Tensor:
            table = self.checkpoint.weight(name, config.vocab_size, config.hidden_size)
            extra = (vocab_size or config.vocab_size) - config.vocab_size
            return torch.nn.functional.pad(table, (0, 0, 0, extra)) if extra else table

        table = vocabulary("model.embed_tokens.weight")
        head = embedding = self.device.pack(table)
        if not config.tied_embeddings or "lm_head.weight" in self.checkpoint:
            stored = vocabulary("lm_head.weight")
            if not torch.equal(stored, table):  # some tied checkpoints hold the matrix twice
                head = self.device.pack(stored)
        blocks = [self.block(f"model.layers.{index}.") for index in range(config.layers)]
        return DecoderWeights(config, embedding, blocks, self.vector("model.norm.weight"), head)

    def block(self, prefix: str, inputs: int | None = None, input_norm: bool = True) -> BlockWeights:
        """`inputs` is the width that the attention reads, if it is not the hidden size."""
        config, weight = self.config, self.checkpoint.weight
        hidden, inner, attention = config.hidden_size, config.intermediate_size, f"{prefix}self_attn."
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {f"{attention}q_proj": queries, f"{attention}k_proj": keys, f"{attention}v_proj": keys}
        qkv = torch.cat([weight(f"{name}.weight", size, inputs or hidden) for name, size in parts.items()])
        biases = [weight(f"{name}.bias", size) for name, size in parts.items() if config.qkv_bias]
        gate, up = (weight(f"{prefix}mlp.{name}_proj.weight", inner, hidden) for name in ("gate", "up"))
        return BlockWeights(
            input_norm=self.vector(f"{prefix}input_layernorm.weight") if input_norm else None,
            qkv=self.device.pack(qkv),
            qkv_bias=upload(self.device, torch.cat(biases).float()) if biases else None,
            q_norm=self.vector(f"{attention}q_norm.weight", config.head_dim) if config.qk_norm else None,
            k_norm=self.vector(f"{attention}k_norm.weight", config.head_dim) if config.qk_norm else None,
            output=self.matrix(f"{attention}o_proj.weight", hidden, queries),
            output_bias=self.vector(f"{attention}o_proj.bias") if config.output_bias else None,
            mlp_norm=self.vector(f"{prefix}post_attention_layernorm.weight"),
            gate_up=self.device.pack(gate, up),
            down=self.matrix(f"{prefix}mlp.down_proj.weight", hidden, inner),
        )

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self.device.pack(self.checkpoint.weight(name, outputs, inputs))

    def vector(self, name: str, size: int | None = None) -> Tensor:
        return upload(self.device, self.checkpoint.weight(name, size or self.config.hidden_size).float())


def upload(device: Device, tensor: Tensor) -> Tensor:
    target, source = device.zeros(tuple(tensor.shape), tensor.dtype), tensor.contiguous()
    device.copy_stream.copy(target, source)
    device.copy_stream.record().wait()
    return target
