"""The integer kernels that let the device go from one step to the next without the host. A program takes one span."""

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import Batch, Futures, Samples, Span, Spans
from engine.device.cuda.launcher import Launcher, strided

ROW, BEGIN, END, OUTPUTS, SAMPLES, FUTURE, LAG, OFFSET, PICK = (tl.constexpr(int(column)) for column in Span)
FIELDS = tl.constexpr(len(Span))
_LANES = tl.constexpr(256)


def _each_span(on: Launcher, kernel: object, spans: Spans, *arguments: object, num_warps: int = 1) -> None:
    on.launch(kernel, (on.rows(spans.table),), spans.table, spans.count, *arguments, num_warps=num_warps)


def resolve(on: Launcher, spans: Spans, futures: Futures) -> None:
    _each_span(on, _resolve, spans, spans.confidence, futures.lengths, futures.ends, futures.missed)


@triton.jit
def _resolve(table, count, confidence, lengths, ends, missed):
    if tl.program_id(0) >= tl.load(count):
        return
    span = table + tl.program_id(0) * FIELDS
    tl.store(confidence + tl.program_id(0), 0.0)
    if tl.load(span + FUTURE) != 0:
        row = tl.load(span + ROW)
        length = tl.load(lengths + row)
        size = tl.minimum(tl.load(span + END), tl.load(ends + row) - length)
        tl.debug_barrier()
        tl.store(lengths + row, 0)
        if (length <= 0) | (size <= 0):
            tl.atomic_add(missed, 1)
            tl.store(span + SAMPLES, 0)
            length, size = 0, 0
        tl.store(span + BEGIN, length)
        tl.store(span + END, length + size)
        tl.store(span + OUTPUTS, size)


def layout(on: Launcher, batch: Batch) -> None:
    on.planned.clear()
    tokens = batch.token_count, batch.token_ids, batch.token_rows, batch.positions
    outputs = batch.output_count, batch.output_index
    _each_span(on, _layout, batch.spans, *strided(batch.rows.tokens), *tokens, *outputs, num_warps=4)


@triton.jit
def _layout(table, count, tokens, stride, token_count, token_ids, token_rows, positions, output_count, output_index):
    own, live = tl.program_id(0), tl.load(count)
    if own >= live:
        tl.store(token_count, 0, own == 0)
        tl.store(output_count, 0, own == 0)
        return
    offset, outputs = 0, 0
    for start in range(0, own, _LANES):
        other = start + tl.arange(0, _LANES)
        earlier = table + other * FIELDS
        sizes = tl.load(earlier + END, other < own, 0) - tl.load(earlier + BEGIN, other < own, 0)
        offset += tl.sum(sizes)
        outputs += tl.sum(tl.minimum(sizes, tl.load(earlier + OUTPUTS, other < own, 0)))
    span = table + own * FIELDS
    row, begin, end = tl.load(span + ROW), tl.load(span + BEGIN), tl.load(span + END)
    first_output = tl.maximum(begin, end - tl.load(span + OUTPUTS))
    for start in range(begin, end, _LANES):
        position = start + tl.arange(0, _LANES)
        token, inside = offset + position - begin, position < end
        tl.store(token_rows + token, row, inside)
        tl.store(positions + token, position, inside)
        tl.store(token_ids + token, tl.load(tokens + row.to(tl.int64) * stride + position, inside), inside)
        tl.store(output_index + outputs + position - first_output, token, inside & (position >= first_output))
    outputs += end - first_output
    tl.store(span + OFFSET, offset)
    tl.store(span + PICK, outputs - 1)
    tl.store(token_count, offset + end - begin, own == live - 1)
    tl.store(output_count, outputs, own == live - 1)


def publish(on: Launcher, counts: Tensor, samples: Samples, batch: Batch, futures: Futures) -> None:
    _each_span(on, _publish, batch.spans, counts, samples.ids, *strided(batch.rows.tokens), futures.lengths)


@triton.jit
def _publish(table, count, counts, ids, tokens, stride, lengths):
    if tl.program_id(0) >= tl.load(count):
        return
    span, new_tokens = table + tl.program_id(0) * FIELDS, 0
    outputs = tl.load(span + OUTPUTS)
    if tl.load(span + SAMPLES) != 0:
        drafts, row = tl.where(tl.load(span + FUTURE) != 0, outputs - 1, 0), tl.load(span + ROW)
        pick, length = tl.load(span + PICK) - drafts, tl.load(span + END) - drafts
        accepted = 0
        for draft in range(drafts):
            agrees = tl.load(ids + pick + draft) == tl.load(tokens + row.to(tl.int64) * stride + length + draft)
            accepted += (agrees & (accepted == draft)).to(tl.int32)
        tl.debug_barrier()
        tl.store(span + PICK, pick + accepted)
        tl.store(span + END, length + accepted)
        tl.store(lengths + row, length + accepted)
        new_tokens = accepted + 1
    tl.store(counts + 2 * tl.program_id(0), outputs)
    tl.store(counts + 2 * tl.program_id(0) + 1, new_tokens)


def stash(on: Launcher, samples: Samples, batch: Batch, futures: Futures, narrow: bool, floor: float | None) -> None:
    state = *strided(batch.rows.tokens), futures.ends, batch.spans.confidence
    _each_span(on, _stash, batch.spans, samples.ids, samples.logprobs, *state, floor, narrow)


@triton.jit
def _stash(table, count, ids, logprobs, tokens, stride, ends, confidences, floor, NARROW: tl.constexpr):
    if tl.program_id(0) >= tl.load(count):
        return
    span = table + tl.program_id(0) * FIELDS
    samples, end, confidence = tl.load(span + SAMPLES), tl.load(span + END), tl.load(confidences + tl.program_id(0))
    begin = tl.load(span + BEGIN) - tl.load(span + LAG)
    tl.debug_barrier()
    if samples != 0:
        row, pick = tl.load(span + ROW), tl.load(span + PICK)
        tl.store(tokens + row.to(tl.int64) * stride + end, tl.load(ids + pick))
        end += 1
        tl.store(span + END, end)
        tl.store(ends + row, end)
        if floor is not None:
            confidence += tl.load(logprobs + pick)
            samples = (confidence >= floor).to(tl.int32)
            tl.store(confidences + tl.program_id(0), confidence)
            tl.store(span + SAMPLES, samples)
    tl.store(span + OUTPUTS, samples)
    if NARROW:
        begin = end - samples
    tl.store(span + BEGIN, begin)
    tl.store(span + LAG, 0)


def trim(on: Launcher, spans: Spans) -> None:
    _each_span(on, _trim, spans)


@triton.jit
def _trim(table, count):
    if tl.program_id(0) >= tl.load(count):
        return
    span = table + tl.program_id(0) * FIELDS
    end = tl.load(span + END) - tl.load(span + SAMPLES)
    tl.debug_barrier()
    tl.store(span + END, end)
    tl.store(span + OUTPUTS, 0)
    tl.store(span + SAMPLES, 0)


def lay_out_blocks(on: Launcher, batch: Batch, last_positions: Tensor, mask_token: int, size: int, drafts: int) -> None:
    on.planned.clear()
    tokens = batch.token_count, batch.token_ids, batch.token_rows, batch.positions, last_positions
    outputs = batch.output_count, batch.output_index
    block = mask_token, size, drafts, len(batch.output_index) // drafts
    _each_span(on, _lay_out_blocks, batch.spans, *strided(batch.rows.tokens), *tokens, *outputs, *block)


@triton.jit(do_not_specialize=["mask_token", "size", "drafts", "most_blocks"])
def _lay_out_blocks(
    table, count, tokens, stride, token_count, token_ids, token_rows, positions, last_positions, output_count,
    output_index, mask_token, size, drafts, most_blocks,
):  # fmt: skip
    own, live = tl.program_id(0), tl.load(count)
    if own >= live:
        tl.store(token_count, 0, own == 0)
        tl.store(output_count, 0, own == 0)
        return
    earlier = 0
    for start in range(0, own, _LANES):
        other = start + tl.arange(0, _LANES)
        earlier += tl.sum(tl.load(table + other * FIELDS + SAMPLES, other < own, 0))
    span = table + own * FIELDS
    row, first, samples = tl.load(span + ROW), tl.load(span + END) - 1, tl.load(span + SAMPLES)
    blocks, history = tl.minimum(earlier + samples, most_blocks), tokens + row.to(tl.int64) * stride + first
    for start in range(0, tl.where(blocks > earlier, size, 0), _LANES):
        at = start + tl.arange(0, _LANES)
        token, inside = earlier * size + at, at < size
        tl.store(token_ids + token, tl.where(at == 0, tl.load(history), mask_token), inside)
        tl.store(history + at, mask_token, inside & (at > 0))
        tl.store(token_rows + token, row, inside)
        tl.store(positions + token, first + at, inside)
        tl.store(last_positions + token, first + size - 1, inside)
        tl.store(output_index + earlier * drafts + at, token, inside & (at < drafts))
    tl.store(span + PICK, tl.where(blocks > earlier, earlier * drafts, -1))
    tl.store(token_count, blocks * size, own == live - 1)
    tl.store(output_count, blocks * drafts, own == live - 1)


def stash_blocks(
    on: Launcher, samples: Samples, batch: Batch, futures: Futures, drafts: int, floor: float | None
) -> None:
    state = *strided(batch.rows.tokens), futures.ends, batch.spans.confidence
    _each_span(on, _stash_blocks, batch.spans, samples.ids, samples.logprobs, *state, drafts, floor)


@triton.jit(do_not_specialize=["drafts"])
def _stash_blocks(table, count, ids, logprobs, tokens, stride, ends, confidences, drafts, floor):
    if tl.program_id(0) >= tl.load(count):
        return
    span = table + tl.program_id(0) * FIELDS
    row, end, pick = tl.load(span + ROW), tl.load(span + END), tl.load(span + PICK)
    if pick < 0:
        return
    confidence, kept, wanted = tl.load(confidences + tl.program_id(0)), 0, drafts
    for draft in range(drafts):
        if draft < wanted:
            tl.store(tokens + row.to(tl.int64) * stride + end + draft, tl.load(ids + pick + draft))
            kept += 1
            if floor is not None:
                confidence += tl.load(logprobs + pick + draft)
                wanted = tl.where(confidence >= floor, drafts, 0)
    tl.debug_barrier()
    tl.store(confidences + tl.program_id(0), confidence)
    tl.store(ends + row, end + kept)
