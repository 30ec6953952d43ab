"""Builds the buffers that kernels take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.device.buffers import INT, Batch, Rows, Spans
from engine.device.interface import Device
from engine.device.memory import lazy_zeros

DEADLINE = 60.0  # seconds


def finish(device: Device) -> None:
    assert device.forward_stream.record().wait(DEADLINE)


def count_of(live: int) -> Tensor:
    return torch.tensor([live], dtype=INT)


def column_slice(values: Tensor) -> Tensor:
    """The same values, inside a wider matrix of NaN."""
    wide = torch.full((len(values), values.shape[1] + 7), math.nan)
    wide[:, 3:-4] = values
    return wide[:, 3:-4]


def same_bits(left: Tensor, right: Tensor) -> bool:
    return torch.equal(left.contiguous().view(torch.uint8), right.contiguous().view(torch.uint8))


def scattered_rows(count: int, length: int, page_size: int = 16) -> Rows:
    """Rows whose pages lie in no order."""
    rows = Rows(lazy_zeros, count, length, page_size)
    order = torch.randperm(rows.pages.numel(), generator=torch.Generator().manual_seed(1))
    rows.pages[:] = order.view_as(rows.pages)
    return rows


def batch_of(rows: Rows, tokens: Sequence[tuple[int, int]], outputs: Sequence[int] | None = None) -> Batch:
    """A batch of (row, position) tokens, with room to spare. By default each is an output."""
    outputs = range(len(tokens)) if outputs is None else outputs
    batch = Batch(lazy_zeros, rows, Spans(lazy_zeros, 1), len(tokens) + 2, len(outputs) + 2)
    row_ids, positions = torch.tensor(tokens, dtype=INT).view(-1, 2).T
    batch.token_count[0], batch.output_count[0] = len(tokens), len(outputs)
    batch.token_rows[: len(tokens)], batch.positions[: len(tokens)] = row_ids, positions
    batch.token_ids[: len(tokens)] = rows.tokens[row_ids, positions]
    batch.output_index[: len(outputs)] = torch.tensor(outputs, dtype=INT)
    return batch
