"""The kernels of reference/suffixes.py. No two programs write one entry, so ranks that share a batch draft alike."""

import triton
import triton.language as tl

from engine.device.buffers import INT, Batch, Futures, Rows, Samples, Spans, Suffixes
from engine.device.cuda.kernels.bookkeeping import END, FIELDS, ROW, SAMPLES
from engine.device.cuda.kernels.sampling import gumbel, mix, noise_keys
from engine.device.cuda.kernels.scores import INTS, PROMPT_LENGTH, REALS, TEMPERATURE
from engine.device.cuda.launcher import Launcher, strided
from engine.request import MAX_TOP_LOGPROBS

_TABLES, _GUESSES, _WORDS = map(tl.constexpr, (Suffixes.TABLES, Suffixes.GUESSES, Suffixes.ENTRY_WORDS))
_ID_BITS, _ID_MASK, _CERTAIN = map(tl.constexpr, (Suffixes.ID_BITS, (1 << Suffixes.ID_BITS) - 1, Suffixes.CERTAIN))
_MOST_SEEN, _LONGEST_RUN, _SIGNS = map(tl.constexpr, (Suffixes.MOST_SEEN, Suffixes.LONGEST_RUN, Suffixes.SIGNS))
_PLACES, _LONGEST_MATCH, _WINDOW = map(tl.constexpr, (Suffixes.PLACES, Suffixes.LONGEST_MATCH, Suffixes.WINDOW))
_WIDEST_LEAD, _TOPS = map(tl.constexpr, (Suffixes.WIDEST_LEAD, MAX_TOP_LOGPROBS))
_SHARPNESS, _LANES, _DEPTH = map(tl.constexpr, (Suffixes.SHARPNESS, 256, 16))
_NONE = tl.constexpr(1 << 30)


def _index(memory: Suffixes) -> tuple[object, ...]:
    return memory.scopes, memory.tables, len(memory.entries) // Suffixes.TABLES


@triton.jit
def _locate(scopes, tables, slots, history, row, end):
    """For each table, the entry for the run of tokens before `end`, and the two halves of its key."""
    table, back = tl.arange(0, _TABLES), tl.arange(0, _LONGEST_RUN)[None, :]
    scope = scopes + 4 * row + 2 * tl.load(tables + 2 * table)
    first, second = tl.load(scope).to(tl.uint32)[:, None], tl.load(scope + 1).to(tl.uint32)[:, None]
    run = tl.load(history + end - 1 - back, back < end, 0).to(tl.uint32)
    inside = back < tl.minimum(tl.load(tables + 2 * table + 1), end)[:, None]
    low = tl.sum(tl.where(inside, mix(mix(run ^ first) + back.to(tl.uint32) + second), 0), 1).to(tl.uint32)
    high = tl.sum(tl.where(inside, mix(mix(run ^ second) + back.to(tl.uint32) + first), 0), 1)
    return table * slots + (low.to(tl.int64) % slots).to(tl.int32), low.to(tl.int32), high.to(tl.int32)


def learn_suffixes(on: Launcher, memory: Suffixes, samples: Samples, batch: Batch, futures: Futures) -> None:
    count = on.rows(batch.output_index)
    found = on.scratch.take("suffix keys", count, 3 * Suffixes.TABLES, INT)
    outputs = batch.output_count, batch.output_index, batch.token_rows, batch.positions, samples.logprobs
    state = batch.rows.ints, *strided(batch.rows.tokens), futures.lengths
    on.launch(_locate_outputs, (count,), found, *outputs, *state, *_index(memory), num_warps=1)
    taught = samples.top_ids, samples.top_logprobs
    on.launch(_learn, (count,), found, batch.output_count, memory.entries, *taught, num_warps=8)  # 4 can spill


@triton.jit(do_not_specialize=["slots"])
def _locate_outputs(
    found, count, output_index, token_rows, positions, logprobs, ints, tokens, stride, lengths, scopes, tables, slots
):
    """An output that teaches nothing gets entry -1."""
    output = tl.program_id(0)
    if output >= tl.load(count):
        return
    token, logprob = tl.load(output_index + output), tl.load(logprobs + output)
    row, end = tl.load(token_rows + token), tl.load(positions + token) + 1
    is_kept = (tl.load(ints + row * INTS + PROMPT_LENGTH) <= end) & (end <= tl.load(lengths + row))
    entry, low, high = _locate(scopes, tables, slots, tokens + row.to(tl.int64) * stride, row, end)
    own = found + output * 3 * _TABLES + tl.arange(0, _TABLES)
    tl.store(own, tl.where(is_kept & (logprob == logprob), entry, -1))
    tl.store(own + _TABLES, low)
    tl.store(own + 2 * _TABLES, high)


@triton.jit
def _next_with(found, count, entry, after):
    """For each table, the first output beyond `after` that has this entry."""
    first = tl.full((_TABLES,), _NONE, tl.int32)
    for start in range(0, count, _LANES):
        other = start + tl.arange(0, _LANES)[None, :]
        theirs = tl.load(found + other * 3 * _TABLES + tl.arange(0, _TABLES)[:, None], other < count, -1)
        first = tl.minimum(
            first, tl.min(tl.where((theirs == entry[:, None]) & (other > after[:, None]), other, _NONE), 1)
        )
    return first


@triton.jit
def _learn(found, count, entries, top_ids, top_logprobs):
    """The first output that has an entry updates it for all that do, in their order."""
    own, live = tl.program_id(0), tl.load(count)
    if own >= live:
        return
    table, guess = tl.arange(0, _TABLES), tl.arange(0, _GUESSES)[None, :]
    place = tl.load(found + own * 3 * _TABLES + table)
    owns = (place >= 0) & (_next_with(found, live, place, tl.full((_TABLES,), -1, tl.int32)) == own)
    entry, output = entries + place.to(tl.int64) * _WORDS, tl.where(owns, own, _NONE)
    low, high, seen = tl.load(entry, owns, 0), tl.load(entry + 1, owns, 0), tl.load(entry + 2, owns, 0)
    words = tl.load(entry[:, None] + 3 + guess, owns[:, None], 0)
    while tl.min(output) < _NONE:
        active = output < _NONE
        source = tl.where(active, output, own)
        key = found + source * 3 * _TABLES + _TABLES + table
        new_low, new_high = tl.load(key), tl.load(key + _TABLES)
        now_seen = tl.where((low == new_low) & (high == new_high), tl.minimum(seen + 1, _MOST_SEEN), 1)
        top = source[:, None] * _TOPS + guess
        shares = (tl.exp(tl.load(top_logprobs + top)) * _CERTAIN).to(tl.int32)
        merged = _merged(words, tl.load(top_ids + top) & _ID_MASK, shares, now_seen[:, None])
        low, high = tl.where(active, new_low, low), tl.where(active, new_high, high)
        seen, words = tl.where(active, now_seen, seen), tl.where(active[:, None], merged, words)
        output = _next_with(found, live, place, output)
    tl.debug_barrier()
    tl.store(entry, low, owns)
    tl.store(entry + 1, high, owns)
    tl.store(entry + 2, seen, owns)
    tl.store(entry[:, None] + 3 + guess, words, owns[:, None])


@triton.jit
def _merged(words, ids, shares, seen):
    """Each entry's likeliest tokens, once `shares` have entered its means."""
    same = ((words & _ID_MASK)[:, :, None] == ids[:, None, :]) & (words > 0)[:, :, None]
    old = ((words >> _ID_BITS) * (seen - 1) + tl.max(tl.where(same, shares[:, None, :], 0), 2)) // seen
    new = tl.where(tl.max(same.to(tl.int32), 1) > 0, 0, shares // seen)
    old, new = tl.where(old > 0, old << _ID_BITS | words & _ID_MASK, 0), tl.where(new > 0, new << _ID_BITS | ids, 0)
    both = tl.reshape(tl.join(old, new), (_TABLES, 2 * _GUESSES))
    ranks = tl.sum((both[:, None, :] > both[:, :, None]).to(tl.int32), 2)
    return tl.max(tl.where(ranks[:, None, :] == tl.arange(0, _GUESSES)[None, :, None], both[:, None, :], 0), 2)


def draft_suffixes(on: Launcher, memory: Suffixes, rows: Rows, spans: Spans, futures: Futures, most: int) -> None:
    state = spans.table, spans.count, *strided(rows.tokens), rows.ints, rows.reals, futures.ends
    weights = memory.entry_weights, memory.match_weights, memory.trust, memory.floor
    on.launch(_draft, (on.rows(spans.table),), *state, memory.entries, *_index(memory), *weights, most, num_warps=8)


@triton.jit
def _find_matches(history, end):
    """For each place, the length and the end of its longest, then latest, match."""
    first = tl.maximum(end - _WINDOW, 1)
    best = tl.full((_DEPTH, _PLACES), 0, tl.int32)
    for start in range(first - first % _PLACES, end, _DEPTH * _PLACES):
        at = start + tl.arange(0, _DEPTH)[:, None] * _PLACES + tl.arange(0, _PLACES)[None, :]
        alive, score, back = (at >= first) & (at < end), at - first, 1
        while (back <= _LONGEST_MATCH) & (tl.max(alive.to(tl.int32)) > 0):
            alive &= at >= back
            alive &= tl.load(history + at - back, alive, 0) == tl.load(history + end - back, end >= back, 0)
            score += tl.where(alive, _WINDOW, 0)
            back += 1
        best = tl.maximum(best, tl.where(at < end, score, 0))
    found = tl.max(best, 0)
    return found // _WINDOW, first + found % _WINDOW


@triton.jit(do_not_specialize=["slots", "most"])
def _draft(
    spans, count, tokens, stride, ints, reals, ends, entries, scopes, tables, slots, entry_weights, match_weights,
    all_trust, floor, most,
):  # fmt: skip
    if tl.program_id(0) >= tl.load(count):
        return
    span = spans + tl.program_id(0) * FIELDS
    if tl.load(span + SAMPLES) == 0:
        return
    row, end = tl.load(span + ROW), tl.load(span + END)
    history, draws = tokens + row.to(tl.int64) * stride, tl.load(reals + row * REALS + TEMPERATURE) != 0
    trust, last, chance = all_trust + draws.to(tl.int32) * _SIGNS, end + most, 1.0
    sizes, places = _find_matches(history, end)
    while end < last:
        copied, own_weights = tl.load(history + places, sizes > 0, 0), tl.load(match_weights + sizes, sizes > 0, 0)
        place, low, high = _locate(scopes, tables, slots, history, row, end)
        entry = entries + place.to(tl.int64) * _WORDS
        holds_key = (tl.load(entry) == low) & (tl.load(entry + 1) == high)
        weights = tl.load(entry_weights + tl.arange(0, _TABLES) * (1 + _MOST_SEEN) + tl.load(entry + 2), holds_key, 0)
        words = tl.load(entry[:, None] + 3 + tl.arange(0, _GUESSES)[None, :])
        recalled = tl.reshape((words >> _ID_BITS) * weights[:, None], (_PLACES,))
        amounts = tl.reshape(tl.join(recalled, own_weights * _CERTAIN), (2 * _PLACES,))
        ids = tl.reshape(tl.join(tl.reshape(words & _ID_MASK, (_PLACES,)), copied), (2 * _PLACES,))
        votes = tl.sum(tl.where(ids[:, None] == ids[None, :], amounts[None, :], 0), 1)
        evidence = (tl.load(match_weights) + tl.sum(own_weights) + tl.sum(weights)).to(tl.float32)
        shares = votes.to(tl.float32) / (evidence * _CERTAIN)
        first, second = noise_keys(ints + row * INTS, end)
        noise = tl.where(draws, gumbel(mix(mix(ids.to(tl.uint32) ^ first) + second)), 0.0)
        scores = tl.where(votes > 0, tl.log(shares) * _SHARPNESS + noise, -float("inf"))
        best = tl.max(scores)
        winner = tl.min(tl.where(scores == best, ids, _NONE))
        share, luck = tl.max(tl.where(ids == winner, shares, 0)), tl.max(tl.where(ids == winner, noise, -float("inf")))
        lead = tl.minimum(best - tl.max(tl.where(ids == winner, -float("inf"), scores)), _WIDEST_LEAD)
        log_odds = tl.load(trust) + tl.load(trust + 1) * tl.log(evidence) + tl.load(trust + 2) * tl.log(share)
        log_odds += tl.load(trust + 3) * tl.log(1 - share) + tl.load(trust + 4) * luck + tl.load(trust + 5) * lead
        chance /= 1 + tl.exp(-log_odds)
        goes_on = (tl.max(votes) > 0) & (chance >= tl.load(floor))
        tl.store(history + end, winner, goes_on)
        tl.store(ends + row, end + 1, goes_on)
        tl.debug_barrier()
        sizes = tl.where((sizes > 0) & (copied == winner), tl.minimum(sizes + 1, _LONGEST_MATCH), 0)
        places, end = places + 1, tl.where(goes_on, end + 1, last)
