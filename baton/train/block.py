"""A decoder block that can be trained, under the tensor names that heads are published with."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from baton.train.batches import Batch
from engine.layers.rope import rotation_table
from engine.parts.rope import Rope
from engine.parts.spec import ModelSpec


@dataclass(frozen=True)
class HeadShape:
    """A head's blocks are plain ones, whatever its target's are, with a KV head for each head."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    head_dim: int
    eps: float
    rope: Rope
    max_positions: int

    @classmethod
    def like(cls, target: ModelSpec) -> "HeadShape":
        first = target.attention
        sizes = target.vocab_size, target.hidden_size, target.intermediate_size, first.heads, first.head_dim
        return cls(*sizes, target.norm.eps, Rope(theta=(first.rope or Rope()).theta), target.max_positions)


class Norm(nn.Module):
    def __init__(self, config: HeadShape) -> None:
        super().__init__()
        self.weight, self._eps = nn.Parameter(torch.ones(config.hidden_size)), config.eps

    def forward(self, x: Tensor) -> Tensor:
        return normalised(x, self._eps) * self.weight


def normalised(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps)


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


class Block(nn.Module):
    """Keys and values are made apart from queries: every slot needs the former, and only some need an output."""

    def __init__(self, config: HeadShape, inputs: int) -> None:
        super().__init__()
        width, inner, attention = config.hidden_size, config.intermediate_size, config.heads * config.head_dim
        self.self_attn = nn.ModuleDict({f"{name}_proj": linear(inputs, attention) for name in "qkv"})
        self.self_attn["o_proj"] = linear(attention, width)
        self.mlp = nn.ModuleDict({f"{name}_proj": linear(width, inner) for name in ("gate", "up")})
        self.mlp["down_proj"] = linear(inner, width, gain=0.05)
        self.input_layernorm, self.post_attention_layernorm = Norm(config), Norm(config)
        self._heads = config.heads
        self._rotation = rotation_table(config.rope, config.head_dim, config.max_positions)

    def memory(self, x: Tensor, positions: Tensor) -> Tensor:
        """[slots, key or value, heads, head_dim]"""
        return torch.stack([self._rotated(self._split("k_proj", x), positions), self._split("v_proj", x)], dim=1)

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        return self._rotated(self._split("q_proj", x), positions)

    def forward(self, residual: Tensor, attended: Tensor) -> Tensor:
        residual = residual + self.self_attn["o_proj"](attended)
        x = self.post_attention_layernorm(residual)
        return residual + self.mlp["down_proj"](functional.silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x))

    def _split(self, projection: str, x: Tensor) -> Tensor:
        return self.self_attn[projection](x).float().unflatten(1, (self._heads, -1))

    def _rotated(self, heads: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self._rotation[positions, None].chunk(2, dim=-1)
        a, b = heads.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def attend(
    queries: Tensor, anchors: Tensor, memory: Tensor, batch: Batch, first: int = 1, chain: Sequence[Tensor] = ()
) -> Tensor:
    """Query i sees its sample's `memory` from position `first` up to slot `anchors[i]`, and row i of each of `chain`.

    `anchors` ascend.
    """
    counts = torch.bincount(batch.sample[anchors], minlength=len(batch.lengths)).tolist()
    per_query = (each.split(counts) for each in (queries, batch.positions[anchors, None], *chain))
    outputs = []
    with torch.autocast("cpu", enabled=False):
        for seen, query, newest, *links in zip(memory.split(batch.lengths), *per_query, strict=True):
            if not len(query):
                continue
            positions = torch.arange(1, len(seen) + 1)
            visible = (positions <= newest) & (positions >= newest.clamp(max=first))  # no query may see nothing
            mask = torch.cat([visible, *[torch.eye(len(query), dtype=torch.bool)] * len(links)], dim=1)
            keys, values = (torch.cat([seen, *links]) if links else seen).unbind(1)
            q, k, v = (each.transpose(0, 1)[None] for each in (query, keys, values))
            outputs.append(functional.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1))
    return torch.cat(outputs).flatten(1)
