"""Sampling by position. After the scores, each kernel has one program for each output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import INT, REAL, Batch, Details, IntParam, MaskMode, RealParam, Samples
from engine.device.cuda.kernels.rows import own_tile, row_tiles
from engine.device.cuda.kernels.scores import TEMPERATURE, measure, own_output, process
from engine.device.cuda.kernels.selection import ALL_TIES, UNIT, keep, keep_likeliest, members, total_mass
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles
from engine.request import MAX_PROBES, MAX_TOP_LOGPROBS

_TOP_K, _TOP_LOGPROBS = tl.constexpr(IntParam.TOP_K.value), tl.constexpr(IntParam.TOP_LOGPROBS.value)
_NOISE_LOW, _NOISE_HIGH = tl.constexpr(IntParam.NOISE_LOW.value), tl.constexpr(IntParam.NOISE_HIGH.value)
_MASK_MODE, _PROBE_COUNT = tl.constexpr(IntParam.MASK_MODE.value), tl.constexpr(IntParam.PROBE_COUNT.value)
_TOP_P, _MIN_P = tl.constexpr(RealParam.TOP_P.value), tl.constexpr(RealParam.MIN_P.value)
_SUPPORT, _TOPS, _PROBES = map(tl.constexpr, (MaskMode.SUPPORT.value, MAX_TOP_LOGPROBS, MAX_PROBES))
_LARGEST_GAP = tl.constexpr(torch.finfo(REAL).max)
_MOST_LANES = 4096


def restrict(on: Launcher, logits: Tensor, allowed: Tensor, outputs: Tensor, count: Tensor) -> None:
    grid, shape = row_tiles(on.rows(allowed, outputs), logits.shape[1])
    on.launch(_restrict, grid, *strided(logits), *strided(allowed), outputs, count, logits.shape[1], **shape)


@triton.jit
def _restrict(logits, stride, allowed, mask_stride, outputs, count, vocab, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    mask, token, live, inside = own_tile(count, vocab, ROWS, COLUMNS)
    banned = (tl.load(allowed + mask * mask_stride + token // 32, inside, 0) >> token % 32) & 1 == 0
    tl.store(logits + tl.load(outputs + mask, live, 0).to(tl.int64) * stride + token, -float("inf"), inside & banned)


def sample(on: Launcher, out: Samples, logits: Tensor, batch: Batch, details: Details | None = None) -> None:
    count, vocab, rows = on.rows(logits, batch.output_index), logits.shape[1], batch.rows
    lanes = min(max(power_of_two(vocab), 128), _MOST_LANES)
    shape = {"LANES": lanes, "num_warps": max(lanes // 256, 4), "num_stages": 1}
    gaps, ids = on.scratch.take("gaps", count, vocab, REAL), on.scratch.take("ids", count, vocab, INT)
    masses, sizes = on.scratch.take("masses", count, 1, torch.int64), on.scratch.take("sizes", count, 1, INT)
    spare, recorded = on.scratch.take("lanes", count, lanes, REAL), on.scratch.take("recorded", 1, 1, INT)
    outputs = batch.output_count, batch.output_index, batch.token_rows, batch.positions, rows.ints, rows.reals
    sources = *strided(logits), *strided(rows.tokens), rows.bias_ids, rows.bias_values, rows.stop_ids
    on.launch(process, (count, tiles(vocab, lanes)), outputs, gaps, ids, vocab, *sources, **shape)
    on.launch(measure, (count,), outputs, gaps, masses, vocab, recorded, **shape)
    state = outputs, gaps, ids, masses, vocab
    on.launch(_list_top, (count,), *state, spare, out.top_ids, out.top_logprobs, **shape)
    on.launch(_choose, (count,), *state, spare, sizes, out.ids, out.logprobs, *strided(rows.tokens), **shape)
    if details:
        records = details.words, details.starts, recorded, details.bitmap_words
        on.launch(_record, (count,), *state, sizes, out.ids, rows.probe_ids, *records, **shape)


@triton.jit
def _logprob(gap, mass):
    return (-gap.to(tl.float64) - tl.log(mass.to(tl.float64) / UNIT)).to(tl.float32)


@triton.jit
def _list_top(outputs, all_gaps, all_ids, masses, vocab, spare, top_ids, top_logprobs, LANES: tl.constexpr):
    if tl.program_id(0) >= tl.load(outputs[0]):
        return
    output, _, _, ints, _, _ = own_output(outputs)
    wanted, mass = tl.minimum(tl.load(ints + _TOP_LOGPROBS), vocab), tl.load(masses + output)
    if (wanted == 0) | (mass == 0):
        return
    gaps, ids, at = all_gaps + output * vocab, all_ids + output * vocab, tl.arange(0, _TOPS)
    size = keep_likeliest(gaps, ids, vocab, vocab, wanted, spare + output * LANES, False, LANES)
    token, gap = members(gaps, ids, size, vocab, at)
    ahead = (gap[None, :] < gap[:, None]) | ((gap[None, :] == gap[:, None]) & (at[None, :] < at[:, None]))
    place = output * _TOPS + tl.sum(ahead.to(tl.int32), 1)
    tl.store(top_ids + place, token, at < size)
    tl.store(top_logprobs + place, _logprob(gap, mass), at < size)


@triton.jit
def _choose(
    outputs, all_gaps, all_ids, masses, vocab, spare, sizes, out_ids, out_logprobs, tokens, token_stride,
    LANES: tl.constexpr,
):  # fmt: skip
    """Leaves the set that it chose from in `all_ids` and `sizes`."""
    if tl.program_id(0) >= tl.load(outputs[0]):
        return
    output, row, position, ints, reals, samples = own_output(outputs)
    gaps, ids, mass = all_gaps + output * vocab, all_ids + output * vocab, tl.load(masses + output)
    if mass == 0:
        tl.store(out_ids + output, 0)
        tl.store(out_logprobs + output, float("nan"))
        return
    if samples:
        size, draws = vocab, tl.load(reals + TEMPERATURE) != 0
        if draws:
            size = _truncate(gaps, ids, vocab, mass, ints, reals, spare + output * LANES, LANES)
        chosen = _draw(gaps, ids, size, vocab, ints, position, draws, LANES)
        tl.store(ids, chosen, ~draws)
        tl.store(sizes + output, tl.where(draws, size, 1))
    else:
        chosen = tl.load(tokens + row * token_stride + position)
    tl.store(out_ids + output, chosen)
    tl.store(out_logprobs + output, _logprob(tl.load(gaps + chosen), mass))


@triton.jit
def _truncate(gaps, ids, vocab, mass, ints, reals, spare, LANES: tl.constexpr):
    """Top-k, then top-p of what is left, then min-p."""
    size, top_k, top_p, min_p = vocab, tl.load(ints + _TOP_K), tl.load(reals + _TOP_P), tl.load(reals + _MIN_P)
    if (top_k > 0) & (top_k < vocab):
        size = keep_likeliest(gaps, ids, size, vocab, top_k, spare, False, LANES)
        mass = total_mass(gaps, ids, size, vocab, LANES)
    if top_p < 1:
        budget = tl.maximum(tl.ceil(top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64), 1)
        size = keep_likeliest(gaps, ids, size, vocab, budget, spare, True, LANES)
    if (min_p > 0) | (tl.load(ints + _MASK_MODE) != 0):  # only a mask can tell if banned tokens are in the set
        widest = tl.minimum(tl.abs(tl.log(min_p.to(tl.float64))).to(tl.float32), _LARGEST_GAP)
        size = keep(gaps, ids, size, vocab, widest.to(tl.int32, bitcast=True), ALL_TIES, LANES)
    return size


@triton.jit
def _draw(gaps, ids, size, vocab, ints, position, draws, LANES: tl.constexpr):
    """The member with the highest noise - gap, and the lowest of equals. Unless it `draws` there is no noise."""
    first, second = noise_keys(ints, position)
    best, best_token = tl.full((LANES,), -float("inf"), tl.float32), tl.full((LANES,), 0, tl.int32)
    for start in range(0, size, LANES):
        token, gap = members(gaps, ids, size, vocab, start + tl.arange(0, LANES))
        value = -gap
        if draws:
            value += gumbel(mix(mix(token.to(tl.uint32) ^ first) + second))
        best_token, best = tl.where(value > best, token, best_token), tl.maximum(value, best)
    return tl.min(tl.where(best == tl.max(best), best_token, vocab))


@triton.jit
def noise_keys(ints, position):
    low, high = tl.load(ints + _NOISE_LOW).to(tl.uint32), tl.load(ints + _NOISE_HIGH).to(tl.uint32)
    first = mix(mix(position.to(tl.uint32) ^ low) + high)
    return first, mix(mix(position.to(tl.uint32) ^ high) + first) ^ low


@triton.jit
def mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def gumbel(bits):
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * (2.0**-32), 1 - 2.0**-24)
    rest = 1 - uniform  # log1p(-uniform) is its logarithm, times the share of `uniform` that it lost to rounding
    return -tl.log(tl.where(rest == 1, uniform, -tl.log(rest) * tl.div_rn(uniform, 1 - rest)))


@triton.jit
def _record(
    outputs, all_gaps, all_ids, masses, vocab, sizes, out_ids, probe_ids, words, starts, recorded, bitmap_words,
    LANES: tl.constexpr,
):  # fmt: skip
    """Writes an output's record in `Details`."""
    if tl.program_id(0) >= tl.load(outputs[0]):
        return
    output, row, _, ints, _, samples = own_output(outputs)
    gaps, ids, mass = all_gaps + output * vocab, all_ids + output * vocab, tl.load(masses + output)
    probes, mode = tl.load(ints + _PROBE_COUNT), tl.where(samples, tl.load(ints + _MASK_MODE), 0)
    if (mass == 0) | ((probes == 0) & (mode == 0)):
        return
    size = tl.load(sizes + output)
    member_words = tl.minimum(size, bitmap_words)
    mask_words = tl.where(mode == 0, 0, 1 + member_words + tl.where(mode == _SUPPORT, size, 1))
    start = tl.atomic_add(recorded, probes + mask_words)
    tl.store(starts + output, start)
    for first in range(0, probes, LANES):
        at = first + tl.arange(0, LANES)
        probed = tl.load(gaps + tl.load(probe_ids + row * _PROBES + at, at < probes, 0))
        tl.store(words + start + at, _logprob(probed, mass).to(tl.int32, bitcast=True), at < probes)
    if mode == 0:
        return
    tl.store(words + start + probes, size)
    listed, as_ids = words + start + probes + 1, tl.where(size <= bitmap_words, size, 0)
    for first in range(0, member_words, LANES):
        at = first + tl.arange(0, LANES)
        tl.store(listed + at, tl.load(ids + at, at < as_ids, 0), at < member_words)
    tl.debug_barrier()
    mass = total_mass(gaps, ids, size, vocab, LANES)
    for first in range(0, size, LANES):
        at = first + tl.arange(0, LANES)
        token, gap = members(gaps, ids, size, vocab, at)
        tl.atomic_or(listed + token // 32, 1 << token % 32, at < size - as_ids, sem="relaxed")
        if mode == _SUPPORT:
            tl.store(listed + member_words + at, _logprob(gap, mass).to(tl.int32, bitcast=True), at < size)
    if mode != _SUPPORT:
        chosen = tl.load(gaps + tl.load(out_ids + output))
        tl.store(listed + member_words, _logprob(chosen, mass).to(tl.int32, bitcast=True))
