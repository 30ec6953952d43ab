"""The model's kernels. Each row is computed alone: torch gives a row different bits in different batches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.activation import SIGMOID, SILU, SQUARED_RELU, Activation
from engine.device.buffers import Attention, Batch
from engine.device.interface import Matrix
from engine.device.low_rank import LowRank
from engine.device.reference.low_rank import add_to_row
from engine.device.reference.quantization import quantized_activations


def embed(out: Tensor, table: Matrix, batch: Batch) -> None:
    gather(out, table.data, batch.token_ids, batch.token_count)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float, count: Tensor, add: bool = False) -> None:
    for i in range(int(count)):
        y = _normalised(x[i], weight, eps)
        out[i] = out[i] + y if add else y


def linear(
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    count: Tensor,
    bias: Tensor | None = None,
    add: bool = False,
    scale: float = 1.0,
    activation: Activation = SILU,
    delta: LowRank | None = None,
) -> None:
    for i in range(int(count)):
        row = quantized_activations(x[i]) if weight.quantized else x[i]
        y = torch.mv(weight.data, row.clone())  # the clone fixes the alignment, which BLAS's sums depend on
        if delta:
            add_to_row(y, x[i], delta, i)
        if bias is not None:
            y = y + bias
        if weight.gated:
            gate, up = y.chunk(2)
            y = _activated(gate, up, activation)
        elif not activation.gated:
            y = _activated(y, y, activation)
        out[i] = out[i] + y * scale if add else y * scale


def multiply(
    out: Tensor,
    x: Tensor,
    by: Tensor | float,
    count: Tensor,
    activation: Activation | None = None,
    soft_cap: float = 0.0,
    add: bool = False,
) -> None:
    factors = torch.as_tensor(by, dtype=x.dtype)
    for i in range(int(count)):
        factor = factors[i] if factors.dim() == 2 else factors
        y = _capped(_activated(x[i], factor, activation) if activation else x[i] * factor, soft_cap)
        out[i] = out[i] + y if add else y


def rotate_and_store(qkv: Tensor, layer: Attention, batch: Batch) -> None:
    for i, row, position in _tokens(batch):
        heads = qkv[i].view(-1, layer.head_dim)
        heads[: layer.heads] = _rotated(heads[: layer.heads], layer.q_norm, layer, position)
        if layer.stores:
            k, v = heads[layer.heads :].split(layer.kv_heads)
            if layer.v_norm is not None:
                v = _normalised(v, layer.v_norm, layer.eps)
            page, slot = _place(batch, row, position)
            _pages(layer)[page, :, :, slot] = torch.stack([_rotated(k, layer.k_norm, layer, position), v], dim=1)


def attend(out: Tensor, qkv: Tensor, layer: Attention, batch: Batch, outputs_only: bool = False) -> None:
    tokens = list(_tokens(batch))
    if outputs_only:
        tokens = [tokens[i] for i in batch.output_index[: int(batch.output_count)].tolist()]
    page_size = batch.rows.page_size
    for target, (i, row, position) in enumerate(tokens):
        oldest = max(layer.first, position + 1 - layer.window if layer.window else 0)
        seen = torch.arange(min(oldest, position + 1), position + 1)
        kv = _pages(layer)[batch.rows.pages[row, seen // page_size], :, :, seen % page_size].float()
        keys, values = kv.permute(2, 1, 0, 3).contiguous()  # each [kv_heads, seen, head_dim]
        q = qkv[i, : layer.heads * layer.head_dim].clone().view(layer.kv_heads, -1, layer.head_dim)
        scores = q.to(layer.kv.dtype).float() @ keys.mT * (layer.scale or layer.head_dim**-0.5)
        weights = attention_weights(_capped(scores, layer.soft_cap), layer.kv.dtype, layer.sinks)
        out[target] = (weights @ values).flatten()  # zeros if it sees nothing


def attention_weights(scores: Tensor, dtype: torch.dtype, sinks: Tensor | None = None) -> Tensor:
    """A softmax whose terms are rounded to `dtype`, as queries are: both are factors in a product with the KV."""
    if not scores.shape[-1]:
        return scores
    peaks = scores.amax(-1, keepdim=True)
    terms = (scores - peaks).exp().to(dtype).float()
    return terms / (terms.sum(-1, keepdim=True) + (0 if sinks is None else (sinks.view_as(peaks) - peaks).exp()))


def gather(out: Tensor, x: Tensor, index: Tensor | None, count: Tensor) -> None:
    live = int(count)
    out[:live] = x[:live] if index is None else x[index[:live]]


def scatter(out: Tensor, x: Tensor, index: Tensor, count: Tensor) -> None:
    for i in range(int(count)):
        out[index[i]] = x[i]


def spread(out: Tensor, x: Tensor, columns: Tensor, count: Tensor) -> None:
    out[: int(count), columns] = x[: int(count)]


def store_hidden(slots: Tensor, x: Tensor, batch: Batch) -> None:
    for i, row, position in _tokens(batch):
        page, slot = _place(batch, row, position)
        slots[page].view(batch.rows.page_size, -1)[slot] = x[i]


def load_previous_hidden(out: Tensor, slots: Tensor, batch: Batch) -> None:
    for i, row, position in _tokens(batch):
        page, slot = _place(batch, row, max(position - 1, 0))
        out[i] = slots[page].view(batch.rows.page_size, -1)[slot] if position else 0


def _tokens(batch: Batch) -> Iterator[tuple[int, int, int]]:
    live = int(batch.token_count)
    return zip(range(live), batch.token_rows[:live].tolist(), batch.positions[:live].tolist(), strict=True)


def _place(batch: Batch, row: int, position: int) -> tuple[int, int]:
    index, slot = divmod(position, batch.rows.page_size)
    return int(batch.rows.pages[row, index]), slot


def _pages(layer: Attention) -> Tensor:
    """[pages, kv_heads, key or value, slot, head_dim]"""
    return layer.kv.unflatten(1, (layer.kv_heads, 2, -1, layer.head_dim))


def _normalised(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight


def _activated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == SILU:
        return torch.nn.functional.silu(gate) * up
    if activation == SIGMOID:
        return torch.sigmoid(gate) * up
    if activation == SQUARED_RELU:
        return gate.relu().square()
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(gate * (activation.slope + activation.cubic * gate * gate)) * (up + activation.shift)


def _capped(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def _rotated(heads: Tensor, norm: Tensor | None, layer: Attention, position: int) -> Tensor:
    if norm is not None:
        heads = _normalised(heads, norm, layer.eps)
    if layer.rotation is None:
        return heads
    cos, sin = layer.rotation[position].chunk(2)
    a, b, rest = heads.tensor_split([len(cos), 2 * len(cos)], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
