"""The recurrent layers, in three launches, so that no program reads what another of its launch writes.

The first convolves each token and each replayed draft into scratch memory. The second takes a few columns of a head's
state through a span, in one warp's registers. The third moves each row's windows and drafts on.

A head's state is [value_dim, key_dim] here, and its window [taps - 1, width].
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import INT, REAL, Batch, Recurrence, State
from engine.device.cuda.kernels.bookkeeping import BEGIN, END, FIELDS, FUTURE, OFFSET, ROW
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles

_SLOT, _START, _STATE_WIDTH = map(tl.constexpr, (State.SLOT.value, State.START.value, len(State)))

_TILE = 512  # channels for each program
_COLUMNS, _RUN = tl.constexpr(4), tl.constexpr(32)  # a warp has eight lanes for each column, which take it in runs
_WARPS = 64  # that fill a processor


def recur(on: Launcher, out: Tensor, x: Tensor, layer: Recurrence, batch: Batch) -> None:
    rows, table, width = batch.rows, batch.spans.table, x.shape[1]
    tokens, spans = on.rows(out, x), on.rows(table)
    drafts = 0 if layer.drafts is None else layer.drafts.shape[1] // width
    # Queries, keys, values, decays and strengths. Before each span's tokens is room for the drafts that it replays.
    stride = tiles(layer.channels + 2 * layer.heads, 32) * 32
    convolved = on.scratch.take("convolved", tokens + spans * drafts, stride, REAL)
    firsts = on.scratch.take("first replayed", len(table), 1, INT)
    plan = table, batch.spans.count, rows.states, *strided(rows.rolling), firsts
    inputs = *strided(x), layer.drafts, width, *strided(layer.keys.window), *strided(layer.values.window)
    shape = {"HEADS": layer.heads, "KEY_HEADS": layer.key_heads, "KEY": layer.key_dim, "VALUE": layer.value_dim}
    shape |= {"DELTA": layer.delta_rule, "DRAFTS": drafts, "PAGE": rows.page_size}
    dim = power_of_two(max(layer.key_dim, layer.value_dim))
    units = max(_TILE // dim, 1)
    groups = tiles(2 * layer.key_heads, units) + tiles(layer.heads, units)
    tile = {"TAPS": layer.keys.weights.shape[1], "UNITS": units, "DIM": dim}

    least, most = layer.step_range
    filters = layer.keys.weights, layer.values.weights, layer.keys.bias, layer.values.bias
    gates = layer.log_rates, layer.step_bias, least, most if most < math.inf else None
    operands = *strided(convolved), batch.token_count, layer.positions, *plan, *inputs, *filters, *gates
    on.launch(_convolve, (tokens, groups), *operands, power_of_two(len(table)), **shape, **tile)

    programs, runs = layer.heads * tiles(layer.value_dim, _COLUMNS.value), tiles(layer.key_dim, _RUN.value)
    grid = programs, min(spans, tiles(on.runtime.processors * _WARPS, programs))
    scanned = *strided(out), *strided(convolved), *strided(layer.state), layer.skip, *plan
    on.launch(_scan, grid, *scanned, power_of_two(runs), **shape, num_warps=1)

    on.launch(_remember, (spans, groups), layer.positions, *plan, *inputs, **shape, **tile)


@triton.jit
def _read_span(table, index, states, rolling, rolling_stride, PAGE: tl.constexpr):
    """`final` is where its drafts begin, and `source` the page that it starts from, or -1 for zeros."""
    span = table + index * FIELDS
    row, begin, end = tl.load(span + ROW).to(tl.int64), tl.load(span + BEGIN), tl.load(span + END)
    final = tl.where(tl.load(span + FUTURE) != 0, begin + 1, end)
    slot = tl.load(states + row * _STATE_WIDTH + _SLOT)
    is_first = begin == tl.load(states + row * _STATE_WIDTH + _START)
    snapshot = tl.load(rolling + row * rolling_stride + begin // PAGE - 1, is_first & (begin > 0) & (begin < end), -1)
    source = tl.where(is_first, snapshot, slot).to(tl.int64)
    return row, begin, final, end, tl.load(span + OFFSET).to(tl.int64), is_first, source, slot.to(tl.int64)


@triton.jit
def _own_channels(
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    TAPS: tl.constexpr, UNITS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A unit is one head's queries, keys or values. A program has some of the first two kinds, or of the third."""
    KEY_GROUPS: tl.constexpr = (2 * KEY_HEADS + UNITS - 1) // UNITS
    is_key, lane = tl.program_id(1) < KEY_GROUPS, tl.arange(0, DIM)[None, :]
    unit = (tl.program_id(1) - tl.where(is_key, 0, KEY_GROUPS)) * UNITS + tl.arange(0, UNITS)[:, None]
    dim = tl.where(is_key, KEY, VALUE)
    inside = (unit < tl.where(is_key, 2 * KEY_HEADS, HEADS)) & (lane < dim)
    in_window = tl.where(is_key, unit % KEY_HEADS * 2 + unit // KEY_HEADS, unit) * (TAPS - 1) * dim + lane
    channel = unit * dim + lane
    return is_key, unit, dim, inside, channel, channel + tl.where(is_key, 0, 2 * KEY_HEADS * KEY), in_window


@triton.jit
def _projected(at, own, x_stride, saved, width, first, begin, column, inside, DRAFTS: tl.constexpr):
    """The inputs of a position that is the span's own or replayed. Zeros for an earlier one."""
    inputs = tl.load(own + (at - begin).to(tl.int64) * x_stride + column, inside & (at >= begin), 0.0)
    if DRAFTS > 0:
        inputs = tl.load(saved + (at - first) * width + column, inside & (at >= first) & (at < begin), inputs)
    return inputs


@triton.jit
def _softplus(x):
    """With log(1 + t) as 2 atanh(t / (2 + t)), which keeps the digits of a small t."""
    tail = tl.exp(-tl.abs(x))
    ratio = tail / (2 + tail)
    series = tl.zeros_like(x)
    for power in tl.static_range(15, 0, -2):
        series = series * (ratio * ratio) + 2.0 / power
    return tl.maximum(x, 0.0) + ratio * series


@triton.jit
def _convolve(
    out, out_stride, token_count, positions, table, count, states, rolling, rolling_stride, firsts,
    x, x_stride, drafts, width, key_window, key_stride, value_window, value_stride,
    key_weights, value_weights, key_bias, value_bias, log_rates, step_bias,
    LEAST: tl.constexpr, MOST: tl.constexpr, SPANS: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
    DRAFTS: tl.constexpr, PAGE: tl.constexpr, TAPS: tl.constexpr, UNITS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    token, every = tl.program_id(0), tl.arange(0, SPANS)
    if token >= tl.load(token_count):
        return
    offsets = tl.load(table + every * FIELDS + OFFSET, every < tl.load(count), token + 1)
    index = tl.sum((offsets <= token).to(tl.int32)) - 1
    row, begin, _, _, offset, is_first, source, _ = _read_span(table, index, states, rolling, rolling_stride, PAGE)
    first, position = tl.where(is_first, begin, tl.load(positions + row)), begin + (token - offset).to(tl.int32)
    tl.store(firsts + index, first, (position == begin) & (tl.program_id(1) == 0))
    is_key, unit, dim, inside, channel, column, in_window = _own_channels(
        HEADS, KEY_HEADS, KEY, VALUE, TAPS, UNITS, DIM
    )
    own, saved = x + offset * x_stride, x if drafts is None else drafts + row * DRAFTS * width
    window, stride = tl.where(is_key, key_window, value_window) + in_window, tl.where(is_key, key_stride, value_stride)
    weights = tl.where(is_key, key_weights, value_weights) + channel * TAPS
    snapshot = tl.load(rolling + row * rolling_stride + position // PAGE, (position + 1) % PAGE == 0, -1).to(tl.int64)
    for at in range(tl.where(position == begin, first, position), position + 1):
        y = tl.zeros((UNITS, DIM), tl.float32)
        if key_bias is not None:
            y = tl.load(tl.where(is_key, key_bias, value_bias) + channel, inside, 0.0)
        for tap in tl.static_range(TAPS):
            seen = at - (TAPS - 1) + tap
            inputs = _projected(seen, own, x_stride, saved, width, first, begin, column, inside, DRAFTS)
            kept = window + source * stride + (seen - first + TAPS - 1) * dim
            inputs = tl.load(kept, inside & (seen < first) & (source >= 0), inputs)
            y = tl.fma(inputs, tl.load(weights + tap, inside, 0.0), y)
            if tap > 0:
                tl.store(window + snapshot * stride + (tap - 1) * dim, inputs, inside & (snapshot >= 0) & (at >= begin))
        y = y / (1 + tl.exp(-y))
        if DELTA:
            scale = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6) * tl.where(unit < KEY_HEADS, KEY**-0.5, 1.0)
            y *= tl.where(is_key, scale, 1.0)
        target = out + (offset + (index + 1) * DRAFTS + at - begin) * out_stride
        tl.store(target + column, y, inside)

        gate, gated = 2 * KEY_HEADS * KEY + HEADS * VALUE + unit, (unit < HEADS) & ~is_key
        raw = _projected(at, own, x_stride, saved, width, first, begin, gate, gated, DRAFTS)
        step = tl.maximum(_softplus(raw + tl.load(step_bias + unit, gated, 0.0)), LEAST, tl.PropagateNan.ALL)
        if MOST is not None:
            step = tl.minimum(step, MOST, tl.PropagateNan.ALL)
        tl.store(target + gate, tl.exp(-tl.exp(tl.load(log_rates + unit, gated, 0.0)) * step), gated)
        if DELTA:
            step = 1 / (
                1 + tl.exp(-_projected(at, own, x_stride, saved, width, first, begin, gate + HEADS, gated, DRAFTS))
            )
        tl.store(target + gate + HEADS, step, gated)


@triton.jit
def _column_sums(cells):
    return tl.sum(tl.sum(cells, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _scan(
    out, out_stride, convolved, stride, pool, pool_stride, skip, table, count, states, rolling, rolling_stride, firsts,
    RUNS: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr, DRAFTS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (VALUE + _COLUMNS - 1) // _COLUMNS
    GATES: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    head = tl.program_id(0) // BLOCKS
    column = tl.program_id(0) % BLOCKS * _COLUMNS + tl.arange(0, _COLUMNS)[None, :, None]
    lane = tl.arange(0, RUNS)[:, None, None] * _RUN + tl.arange(0, _RUN)[None, None, :]
    output, query_at = head * VALUE + column, head // (HEADS // KEY_HEADS) * KEY + lane
    cells, inside = pool + output * KEY + lane, (column < VALUE) & (lane < KEY)
    gate_at = GATES + head + tl.zeros_like(column)  # as a tensor, it is loaded ahead like the others
    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        row, begin, final, end, offset, _, source, slot = _read_span(
            table, index, states, rolling, rolling_stride, PAGE
        )
        position = tl.load(firsts + index, begin < end, end)
        state = tl.load(cells + source * pool_stride, inside & (source >= 0) & (begin < end), 0.0)
        while position < end:  # as far as the next place where the state is stored
            ahead = tl.maximum(position, begin) // PAGE + tl.arange(0, 32)
            snapshots = tl.load(rolling + row * rolling_stride + ahead, (ahead + 1) * PAGE <= end, -1)
            boundary = (tl.min(tl.where(snapshots >= 0, ahead, tl.max(ahead))) + 1) * PAGE
            stop = tl.minimum(boundary, tl.where(position < final, final, end))
            for at in tl.range(position, stop, num_stages=4):
                inputs = convolved + (offset + (index + 1) * DRAFTS + at - begin) * stride
                query = tl.load(inputs + query_at, lane < KEY, 0.0)
                key = tl.load(inputs + KEY_HEADS * KEY + query_at, lane < KEY, 0.0)
                value = tl.load(inputs + 2 * KEY_HEADS * KEY + output, column < VALUE, 0.0)
                decay, strength = tl.load(inputs + gate_at), tl.load(inputs + gate_at + HEADS)
                update = (value - decay * _column_sums(key * state) if DELTA else value) * strength
                state = tl.fma(key, update, state * decay)
                read = _column_sums(query * state)
                if skip is not None:
                    read += value * tl.load(skip + head)
                tl.store(out + (offset + at - begin) * out_stride + output, read, (column < VALUE) & (at >= begin))
            snapshot = tl.max(tl.where((ahead + 1) * PAGE == stop, snapshots, -1)).to(tl.int64)
            tl.store(cells + slot * pool_stride, state, inside & (stop == final))
            tl.store(cells + snapshot * pool_stride, state, inside & (snapshot >= 0))
            position = stop


@triton.jit
def _remember(
    positions, table, count, states, rolling, rolling_stride, firsts,
    x, x_stride, drafts, width, key_window, key_stride, value_window, value_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
    DRAFTS: tl.constexpr, PAGE: tl.constexpr, TAPS: tl.constexpr, UNITS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    if index >= tl.load(count):
        return
    row, begin, final, end, offset, _, source, slot = _read_span(table, index, states, rolling, rolling_stride, PAGE)
    if begin >= end:
        return
    first = tl.load(firsts + index)
    tl.store(positions + row, final, tl.program_id(1) == 0)
    is_key, unit, dim, inside, _, column, in_window = _own_channels(HEADS, KEY_HEADS, KEY, VALUE, TAPS, UNITS, DIM)
    own, saved = x + offset * x_stride, x if drafts is None else drafts + row * DRAFTS * width
    window, stride = tl.where(is_key, key_window, value_window) + in_window, tl.where(is_key, key_stride, value_stride)
    for tap in tl.static_range(TAPS - 1):  # each moves towards the start
        seen = final - (TAPS - 1) + tap
        inputs = _projected(seen, own, x_stride, saved, width, first, begin, column, inside, DRAFTS)
        kept = window + source * stride + (seen - first + TAPS - 1) * dim
        inputs = tl.load(kept, inside & (seen < first) & (source >= 0), inputs)
        tl.debug_barrier()
        tl.store(window + slot * stride + tap * dim, inputs, inside)
    gate, gated = 2 * KEY_HEADS * KEY + HEADS * VALUE + unit, (unit < HEADS) & ~is_key
    for at in range(final, end):
        draft, target = own + (at - begin) * x_stride, saved + (at - final) * width
        tl.store(target + column, tl.load(draft + column, inside), inside)
        for kind in tl.static_range(2 if DELTA else 1):
            tl.store(target + gate + kind * HEADS, tl.load(draft + gate + kind * HEADS, gated), gated)


def group_norm(
    on: Launcher,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    size: int,
    eps: float,
    count: Tensor,
    gates: Tensor | None = None,
) -> None:
    columns, groups = power_of_two(size), x.shape[1] // size
    together = max(1024 // columns, 1)
    operands = *strided(out), *strided(x), *(strided(gates) if gates is not None else (None, None)), weight, eps, count
    shape = groups, size, len(weight) > size, together, columns
    on.launch(_group_norm, (on.rows(out, x), tiles(groups, together)), *operands, *shape, num_warps=8)


@triton.jit
def _group_norm(
    out, out_stride, x, x_stride, gates, gate_stride, weight, eps, count, groups,
    SIZE: tl.constexpr, OWN_WEIGHTS: tl.constexpr, GROUPS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    if row >= tl.load(count):
        return
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    column, inside = group * SIZE + lane, (group < groups) & (lane < SIZE)
    y = tl.load(x + row * x_stride + column, inside, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / SIZE + eps)
    y *= tl.load(weight + (column if OWN_WEIGHTS else lane + 0 * group), inside)
    if gates is not None:
        gate = tl.load(gates + row * gate_stride + column, inside)
        y *= gate / (1 + tl.exp(-gate))
    tl.store(out + row * out_stride + column, y, inside)
