"""The kernels of latent attention and its indexer, one row at a time."""

import torch
from torch import Tensor

from engine.device.buffers import Batch, Latents
from engine.device.interface import Matrix
from engine.device.reference.experts import highest, without_nan
from engine.device.reference.layers import attention_weights
from engine.device.reference.quantization import quantized_activations


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, count: Tensor) -> None:
    for i in range(int(count)):
        x[i] = torch.layer_norm(x[i].clone(), weight.shape, weight, bias, eps)


def rotate(out: Tensor, x: Tensor, rotation: Tensor, batch: Batch, interleaved: bool) -> None:
    half = x.shape[2] // 2
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    for i in range(int(batch.token_count)):
        (cos, sin), a, b = rotation[batch.positions[i]].chunk(2), x[i, :, first], x[i, :, second]
        out[i, :, first], out[i, :, second] = a * cos - b * sin, b * cos + a * sin


def linear_by_head(out: Tensor, x: Tensor, weight: Matrix, count: Tensor) -> None:
    matrices = weight.data.unflatten(0, (x.shape[1], -1))
    for i in range(int(count)):
        heads = quantized_activations(x[i]) if weight.quantized else x[i]
        out[i] = (matrices * heads[:, None]).sum(dim=-1)


def select_positions(queries: Tensor, weights: Tensor, keys: Tensor, layer: Latents, batch: Batch) -> None:
    assert layer.selection is not None
    for i in range(int(batch.token_count)):
        candidates = _candidates(layer, batch, i)
        # Summed for each position alone, so that equal keys rank equally.
        scores = (_vectors(keys, batch, i, candidates)[:, None] * queries[i]).sum(dim=-1)
        chosen = highest(without_nan((scores.relu() * weights[i]).sum(dim=-1)), layer.selection.shape[1])
        layer.selection[i, : len(chosen)] = candidates[chosen]


def attend_latent(out: Tensor, queries: Tensor, layer: Latents, batch: Batch, outputs_only: bool = False) -> None:
    tokens = batch.output_index[: int(batch.output_count)].tolist() if outputs_only else range(int(batch.token_count))
    for target, i in enumerate(tokens):
        seen = _candidates(layer, batch, i)
        keys = _vectors(layer.kv, batch, i, seen if layer.selection is None else layer.selection[i, : len(seen)])
        scores = queries[i].to(layer.kv.dtype).float().clone() @ keys.T * layer.scale
        weights = attention_weights(scores, layer.kv.dtype)
        out[target] = weights @ keys[:, : out.shape[2]]  # zeros if it sees nothing


def _candidates(layer: Latents, batch: Batch, token: int) -> Tensor:
    return torch.arange(layer.first, max(int(batch.positions[token]) + 1, layer.first))


def _vectors(slots: Tensor, batch: Batch, token: int, positions: Tensor) -> Tensor:
    size = batch.rows.page_size
    pages = batch.rows.pages[batch.token_rows[token], positions // size]
    return slots.unflatten(1, (size, -1))[pages, positions % size].float()
