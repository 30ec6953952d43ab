"""Rotates queries and keys, and writes keys and values to their pages: [kv_heads, key or value, slot, head_dim]."""

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import Attention, Batch
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles

_TOKENS = tl.constexpr(16)


def rotate_and_store(on: Launcher, qkv: Tensor, layer: Attention, batch: Batch) -> None:
    grid = tiles(on.rows(qkv, batch.positions), _TOKENS.value), layer.heads + layer.kv_heads * layer.stores
    pages = *strided(layer.kv), *strided(batch.rows.pages)
    tokens = batch.token_rows, batch.positions, batch.token_count
    encoding = layer.rotation, layer.q_norm, layer.k_norm, layer.v_norm, layer.eps
    shape = layer.heads, layer.kv_heads, batch.rows.page_size, layer.head_dim, power_of_two(layer.head_dim // 2)
    turned = 0 if layer.rotation is None else layer.rotation.shape[1]
    on.launch(_rotate_and_store, grid, *strided(qkv), *pages, *tokens, *encoding, *shape, turned)


# Sharding changes these. Were the kernel compiled for their alignment, a norm's sum might change its order with them.
@triton.jit(do_not_specialize=["stride", "kv", "page_stride", "heads", "kv_heads"])
def _rotate_and_store(
    qkv, stride, kv, page_stride, tables, table_stride, token_rows, positions, count, rotation, q_norm, k_norm,
    v_norm, eps, heads, kv_heads, PAGE: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    """A lane holds two numbers of a head: a pair that turns together, or two of those past the first TURNED."""
    token, head = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None], tl.program_id(1)
    pair = tl.arange(0, PAIRS)[None, :]
    first, second = pair, pair + DIM // 2
    if TURNED < DIM:
        first = tl.where(pair < TURNED // 2, pair, pair + TURNED // 2)
        second = tl.where(pair < TURNED // 2, pair + TURNED // 2, second)
    live = token < tl.load(count)
    inside, position = live & (pair < DIM // 2), tl.load(positions + token, live, 0)
    vector = qkv + token * stride + head * DIM
    if head < heads:
        a, b = _normed(vector, q_norm, eps, first, second, inside, DIM)
        a, b = _rotated(a, b, rotation, position, pair, live, TURNED)
        tl.debug_barrier()
        tl.store(vector + first, a, inside)
        tl.store(vector + second, b, inside)
    else:
        a, b = _normed(vector, k_norm, eps, first, second, inside, DIM)
        a, b = _rotated(a, b, rotation, position, pair, live, TURNED)
        c, d = _normed(vector + kv_heads * DIM, v_norm, eps, first, second, inside, DIM)
        c, d = c.to(kv.dtype.element_ty).to(tl.float32), d.to(kv.dtype.element_ty).to(tl.float32)
        # In attention, a value that is not finite would spoil even the tokens that give it a weight of 0. So the key
        # carries the damage instead: a key's score is selected away where it is not seen.
        finite = (tl.abs(c) < float("inf")) & (tl.abs(d) < float("inf"))
        row = tl.load(token_rows + token, live, 0).to(tl.int64)
        page = tl.load(tables + row * table_stride + position // PAGE, live, 0).to(tl.int64)
        key = kv + page * page_stride + ((head - heads) * 2 * PAGE + position % PAGE) * DIM
        tl.store(key + first, tl.where(finite, a, float("nan")), inside)
        tl.store(key + second, b, inside)
        tl.store(key + PAGE * DIM + first, tl.where(finite, c, 0.0), inside)
        tl.store(key + PAGE * DIM + second, tl.where(finite, d, 0.0), inside)


@triton.jit
def _normed(vector, norm, eps, first, second, inside, DIM: tl.constexpr):
    a, b = tl.load(vector + first, inside, 0.0), tl.load(vector + second, inside, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + eps)
        a = a * scale * tl.load(norm + first, second < DIM)
        b = b * scale * tl.load(norm + second, second < DIM)
    return a, b


@triton.jit
def _rotated(a, b, rotation, position, pair, live, TURNED: tl.constexpr):
    if TURNED:
        angles, turns = rotation + position * TURNED + pair, live & (pair < TURNED // 2)
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + TURNED // 2, turns, 0.0)
        a, b = a * cos - b * sin, b * cos + a * sin
    return a, b
