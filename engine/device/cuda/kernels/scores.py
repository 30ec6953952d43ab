"""From logits to gaps: penalties, bias, the ban on stop tokens, and temperature."""

import triton
import triton.language as tl

from engine.device.buffers import IntParam, RealParam
from engine.device.cuda.kernels.selection import mass_of
from engine.request import MAX_LOGIT_BIAS, MAX_STOP_TOKENS

INTS, REALS = tl.constexpr(len(IntParam)), tl.constexpr(len(RealParam))
PROMPT_LENGTH, TEMPERATURE = tl.constexpr(IntParam.PROMPT_LENGTH.value), tl.constexpr(RealParam.TEMPERATURE.value)
_MIN_LENGTH = tl.constexpr(IntParam.MIN_LENGTH.value)
_REPETITION_START = tl.constexpr(IntParam.REPETITION_START.value)
_BIAS_COUNT, _STOP_COUNT = tl.constexpr(IntParam.BIAS_COUNT.value), tl.constexpr(IntParam.STOP_COUNT.value)
_REPETITION = tl.constexpr(RealParam.REPETITION_PENALTY.value)
_FREQUENCY, _PRESENCE = tl.constexpr(RealParam.FREQUENCY_PENALTY.value), tl.constexpr(RealParam.PRESENCE_PENALTY.value)
_BIASES, _STOPS = tl.constexpr(MAX_LOGIT_BIAS), tl.constexpr(MAX_STOP_TOKENS)
_IN_PROMPT = tl.constexpr(1 << 30)  # a flag beside the count of a token's appearances in the output


@triton.jit
def own_output(outputs):
    """This program's output, its row, the position of the token to choose, the row's parameters, and if it samples."""
    _, output_index, token_rows, positions, all_ints, all_reals = outputs
    token = tl.load(output_index + tl.program_id(0))
    row, position = tl.load(token_rows + token).to(tl.int64), tl.load(positions + token) + 1
    ints = all_ints + row * INTS
    samples = position >= tl.load(ints + PROMPT_LENGTH)
    return tl.program_id(0).to(tl.int64), row, position, ints, all_reals + row * REALS, samples


@triton.jit
def process(
    outputs, all_scores, all_counts, vocab, logits, logit_stride, tokens, token_stride, bias_ids, bias_values, stop_ids,
    LANES: tl.constexpr,
):  # fmt: skip
    """Each program takes one run of token ids of one output."""
    if tl.program_id(0) >= tl.load(outputs[0]):
        return
    output, row, position, ints, reals, samples = own_output(outputs)
    scores, counts, run = all_scores + output * vocab, all_counts + output * vocab, tl.program_id(1)
    token = run * LANES + tl.arange(0, LANES)
    score = tl.load(logits + output * logit_stride + token, token < vocab, 0.0)
    repetition = tl.load(reals + _REPETITION)
    frequency, presence = tl.load(reals + _FREQUENCY), tl.load(reals + _PRESENCE)
    if samples & ((repetition != 1) | (frequency != 0) | (presence != 0)):
        tl.store(counts + token, 0, token < vocab)
        tl.debug_barrier()
        prompt_length, first = tl.load(ints + PROMPT_LENGTH), tl.load(ints + _REPETITION_START)
        for start in range(first, position, LANES):  # earlier drafts are in the row already, so they are counted too
            at = start + tl.arange(0, LANES)
            past = tl.load(tokens + row * token_stride + at, at < position, 0)
            ours = (at < position) & (past // LANES == run)
            tl.atomic_or(counts + past, _IN_PROMPT, ours & (at < prompt_length), sem="relaxed")
            tl.atomic_add(counts + past, 1, ours & (at >= prompt_length), sem="relaxed")
        tl.debug_barrier()
        seen = tl.load(counts + token, token < vocab, 0, volatile=True)
        score = tl.where(seen == 0, score, tl.where(score > 0, tl.div_rn(score, repetition), score * repetition))
        emitted = seen % _IN_PROMPT
        score = tl.where(emitted == 0, score, score - (emitted * frequency + presence))
    tl.store(scores + token, score, token < vocab)
    biases = tl.load(ints + _BIAS_COUNT)
    if samples & (biases > 0):
        tl.debug_barrier()
        entry = tl.arange(0, _BIASES)
        biased = tl.load(bias_ids + row * _BIASES + entry, entry < biases, 0)
        changes = (entry < biases) & (biased // LANES == run)
        bias = tl.load(bias_values + row * _BIASES + entry, changes)
        tl.store(scores + biased, tl.load(scores + biased, changes) + bias, changes)
    if samples & (position < tl.load(ints + _MIN_LENGTH)):
        tl.debug_barrier()
        listed = tl.arange(0, _STOPS) < tl.load(ints + _STOP_COUNT)
        banned = tl.load(stop_ids + row * _STOPS + tl.arange(0, _STOPS), listed, 0)
        tl.store(scores + banned, -float("inf"), listed & (banned // LANES == run) & (banned < vocab))


@triton.jit
def measure(outputs, all_scores, masses, vocab, recorded, LANES: tl.constexpr):
    """Turn an output's scores into gaps, and sum their mass. It is 0 if a score is NaN or +inf, or none is finite."""
    if tl.program_id(0) >= tl.load(outputs[0]):
        return
    output, _, _, _, reals, samples = own_output(outputs)
    scores = all_scores + output * vocab
    highest = tl.full((LANES,), -float("inf"), tl.float32)
    for start in range(0, vocab, LANES):
        token = start + tl.arange(0, LANES)
        score = tl.load(scores + token, token < vocab, -float("inf"))
        highest = tl.maximum(highest, tl.where(score == score, score, float("inf")))
    best, temperature = tl.max(highest), tl.load(reals + TEMPERATURE)
    temperature = tl.where(samples & (temperature != 0), temperature, 1.0)
    mass = tl.full((LANES,), 0, tl.int64)
    if tl.abs(best) < float("inf"):
        for start in range(0, vocab, LANES):
            token = start + tl.arange(0, LANES)
            gap = tl.div_rn(tl.abs(best - tl.load(scores + token, token < vocab, -float("inf"))), temperature)
            mass += mass_of(gap)
            tl.debug_barrier()
            tl.store(scores + token, gap, token < vocab)
    tl.store(masses + output, tl.sum(mass))
    tl.store(recorded, 0, output == 0)
