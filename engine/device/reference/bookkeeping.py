"""The integer kernels that let the device go from one step to the next without the host."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from engine.device.buffers import Batch, Futures, Samples, Span, Spans

ROW, BEGIN, END, OUTPUTS, SAMPLES, FUTURE, LAG, OFFSET, PICK = Span


def resolve(spans: Spans, futures: Futures) -> None:
    for i, span in _live(spans):
        spans.confidence[i] = 0
        if not span[FUTURE]:
            continue
        length = int(futures.lengths[span[ROW]])
        count = min(span[END], int(futures.ends[span[ROW]]) - length)
        futures.lengths[span[ROW]] = 0
        if length <= 0 or count <= 0:
            futures.missed += 1
            length = count = span[SAMPLES] = 0
        span[BEGIN], span[END], span[OUTPUTS] = length, length + count, count


def layout(batch: Batch) -> None:
    tokens = outputs = 0
    for _, span in _live(batch.spans):
        span[OFFSET] = tokens
        for position in range(span[BEGIN], span[END]):
            batch.token_rows[tokens], batch.positions[tokens] = int(span[ROW]), position
            batch.token_ids[tokens] = batch.rows.tokens[span[ROW], position]
            if position >= span[END] - span[OUTPUTS]:
                batch.output_index[outputs] = tokens
                outputs += 1
            tokens += 1
        span[PICK] = outputs - 1
    batch.token_count[0], batch.output_count[0] = tokens, outputs


def publish(counts: Tensor, samples: Samples, batch: Batch, futures: Futures) -> None:
    for i, span in _live(batch.spans):
        counts[i, 0], counts[i, 1] = int(span[OUTPUTS]), 0
        if not span[SAMPLES]:
            continue
        unchecked = span[OUTPUTS] - 1 if span[FUTURE] else 0
        pick, length, new_tokens = span[PICK] - unchecked, span[END] - unchecked, 1
        while length < span[END] and samples.ids[pick] == batch.rows.tokens[span[ROW], length]:
            pick, length, new_tokens = pick + 1, length + 1, new_tokens + 1
        span[PICK], span[END] = pick, length
        futures.lengths[span[ROW]], counts[i, 1] = int(length), new_tokens


def stash(samples: Samples, batch: Batch, futures: Futures, narrow: bool, floor: float | None) -> None:
    for i, span in _live(batch.spans):
        if span[SAMPLES]:
            batch.rows.tokens[span[ROW], span[END]] = samples.ids[span[PICK]]
            span[END] += 1
            futures.ends[span[ROW]] = int(span[END])
            if floor is not None:
                batch.spans.confidence[i] += samples.logprobs[span[PICK]]
                span[SAMPLES] = bool(batch.spans.confidence[i] >= floor)
        span[OUTPUTS] = span[SAMPLES]
        span[BEGIN] = span[END] - span[SAMPLES] if narrow else span[BEGIN] - span[LAG]
        span[LAG] = 0


def trim(spans: Spans) -> None:
    for _, span in _live(spans):
        span[END] -= span[SAMPLES]
        span[OUTPUTS] = span[SAMPLES] = 0


def lay_out_blocks(batch: Batch, last_positions: Tensor, mask_token: int, size: int, drafts: int) -> None:
    tokens = outputs = 0
    for _, span in _live(batch.spans):
        span[PICK] = outputs if span[SAMPLES] and outputs + drafts <= len(batch.output_index) else -1
        if span[PICK] < 0:
            continue
        row, first = int(span[ROW]), int(span[END]) - 1
        batch.rows.tokens[row, first + 1 : first + size] = mask_token
        for position in range(first, first + size):
            batch.token_rows[tokens], batch.positions[tokens], last_positions[tokens] = row, position, first + size - 1
            batch.token_ids[tokens] = batch.rows.tokens[row, position]
            if position < first + drafts:
                batch.output_index[outputs] = tokens
                outputs += 1
            tokens += 1
    batch.token_count[0], batch.output_count[0] = tokens, outputs


def stash_blocks(samples: Samples, batch: Batch, futures: Futures, drafts: int, floor: float | None) -> None:
    for i, span in _live(batch.spans):
        for draft in range(drafts if span[PICK] >= 0 else 0):
            batch.rows.tokens[span[ROW], span[END] + draft] = samples.ids[span[PICK] + draft]
            futures.ends[span[ROW]] = int(span[END]) + draft + 1
            if floor is not None:
                batch.spans.confidence[i] += samples.logprobs[span[PICK] + draft]
                if not batch.spans.confidence[i] >= floor:
                    break


def _live(spans: Spans) -> Iterator[tuple[int, np.ndarray]]:
    return enumerate(spans.table[: int(spans.count)].numpy())
