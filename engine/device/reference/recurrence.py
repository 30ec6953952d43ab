"""The recurrent layers' kernels, one token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from engine.device.buffers import Batch, Convolution, Recurrence, Span, State


def recur(out: Tensor, x: Tensor, layer: Recurrence, batch: Batch) -> None:
    rows, pools = batch.rows, (layer.state, layer.keys.window, layer.values.window)
    drafts = (x[:0] if layer.drafts is None else layer.drafts).unflatten(1, (-1, x.shape[1]))
    for span in batch.spans.table[: int(batch.spans.count)].tolist():
        row, begin, end = span[Span.ROW], span[Span.BEGIN], span[Span.END]
        if begin == end:
            continue
        slot, is_first = int(rows.states[row, State.SLOT]), begin == rows.states[row, State.START]
        source = int(rows.rolling[row, begin // rows.page_size - 1]) if is_first else slot
        state = [pool[source].clone() if begin else torch.zeros_like(pool[slot]) for pool in pools]
        for accepted in range(0 if is_first else begin - int(layer.positions[row])):
            _advance(drafts[row, accepted], layer, *state)
        final = layer.positions[row] = begin + 1 if span[Span.FUTURE] else end
        for token, position in enumerate(range(begin, end), span[Span.OFFSET]):
            out[token] = _advance(x[token], layer, *state)
            if position >= final:
                drafts[row, position - final] = x[token]
            pages = [slot] if position + 1 == final else []
            if (position + 1) % rows.page_size == 0 and (page := rows.rolling[row, position // rows.page_size]) >= 0:
                pages.append(int(page))
            for pool, part in zip(pools, state, strict=True):
                pool[pages] = part


def group_norm(
    out: Tensor, x: Tensor, weight: Tensor, size: int, eps: float, count: Tensor, gates: Tensor | None = None
) -> None:
    for i in range(int(count)):
        groups = x[i].clone().view(-1, size)
        y = (groups * torch.rsqrt(groups.square().mean(dim=1, keepdim=True) + eps) * weight.view(-1, size)).flatten()
        out[i] = y if gates is None else y * silu(gates[i].clone())


def _advance(x: Tensor, layer: Recurrence, state: Tensor, key_window: Tensor, value_window: Tensor) -> Tensor:
    """Updates the three in place, and gives the token's output."""
    keys, values, gates = x.tensor_split([len(layer.keys.weights), layer.channels])
    # A window has its heads outermost, so a key head's queries and keys lie together.
    by_head = key_window.view(layer.key_heads, 2, layer.key_dim, -1).transpose(0, 1)
    pair = _convolved(keys, layer.keys, by_head).repeat_interleave(layer.heads // layer.key_heads, dim=1)
    value = _convolved(values, layer.values, value_window.view(layer.heads, layer.value_dim, -1))
    step = softplus(gates[: layer.heads] + layer.step_bias).clamp(*layer.step_range)[:, None]
    matrices = state.view(layer.heads, layer.key_dim, layer.value_dim)
    matrices *= torch.exp(-layer.log_rates.exp()[:, None] * step)[:, None]
    if layer.delta_rule:
        query, key = pair * torch.rsqrt(pair.square().sum(dim=2, keepdim=True) + 1e-6)
        query, strength = query * layer.key_dim**-0.5, gates[layer.heads :].clone().sigmoid()[:, None]
        update = strength * (value - (key[..., None] * matrices).sum(dim=1))
    else:
        (query, key), update = pair, step * value
    matrices += key[..., None] * update[:, None]
    read = (query[..., None] * matrices).sum(dim=1)
    return (read if layer.skip is None else read + layer.skip[:, None] * value).flatten()


def _convolved(x: Tensor, convolution: Convolution, window: Tensor) -> Tensor:
    inputs = torch.cat([window, x.view(*window.shape[:-1], 1)], dim=-1)
    window.copy_(inputs[..., 1:])
    y = (inputs.reshape(convolution.weights.shape) * convolution.weights).sum(dim=1)
    return silu(y if convolution.bias is None else y + convolution.bias).view(window.shape[:-1])
