"""Turns a plan's bindings and mappings into copies to the device's rows."""

import hashlib
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.device.buffers import IntParam, MaskMode, RealParam, Rows
from engine.schedule.plan import Binding, Plan

_INT32_MAX = 2**31 - 1
# Below this, dividing by the temperature overflows float32. The distribution is the greedy one long before.
_LOWEST_TEMPERATURE = 1e-12
# A column holds the sampling parameter of its name, unless it is worked out below.
_INTS = [(column, column.name.lower()) for column in IntParam]
_REALS = [column.name.lower() for column in RealParam]


def row_writes(plan: Plan, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """(target, source) pairs."""
    for binding in plan.bindings:
        bias, stops = binding.params.logit_bias, binding.params.stop_token_ids
        for table, values in (
            (rows.tokens, binding.tokens),
            (rows.ints, _ints(binding)),
            (rows.reals, _reals(binding)),
            (rows.bias_ids, list(bias)),
            (rows.bias_values, list(bias.values())),
            (rows.stop_ids, stops),
            (rows.probe_ids, binding.params.probe_ids),
            (rows.states, binding.state),
        ):
            if values:
                yield _write(table, binding.row, 0, values)
    for row, offset, pages in plan.mappings:
        yield _write(rows.pages, row, offset, pages)
    for row, offset, pages in plan.rolling_mappings:
        yield _write(rows.rolling, row, offset, pages)


def _write(table: Tensor, row: int, offset: int, values: Sequence[float]) -> tuple[Tensor, Tensor]:
    source = np.array(values, dtype=np.float32 if table.is_floating_point() else np.int32)
    return table[row, offset : offset + len(values)], torch.from_numpy(source)


def _ints(binding: Binding) -> list[int]:
    params = binding.params
    key = hashlib.blake2b(struct.pack("<QQ", params.seed % 2**64, params.choice), digest_size=8).digest()
    noise_low, noise_high = struct.unpack("<ii", key)
    values = {
        IntParam.PROMPT_LENGTH: binding.prompt_length,
        IntParam.MIN_LENGTH: min(binding.prompt_length + params.min_new_tokens, _INT32_MAX),
        IntParam.TOP_K: min(params.top_k, _INT32_MAX),
        IntParam.BIAS_COUNT: len(params.logit_bias),
        IntParam.STOP_COUNT: len(params.stop_token_ids),
        IntParam.NOISE_LOW: noise_low,
        IntParam.NOISE_HIGH: noise_high,
        IntParam.MASK_MODE: MaskMode[(params.mask or "off").upper()],
        IntParam.PROBE_COUNT: len(params.probe_ids),
        IntParam.REPETITION_START: 0 if params.repetition_counts_prompt else binding.prompt_length,
    }
    return [values[column] if column in values else getattr(params, name) for column, name in _INTS]


def _reals(binding: Binding) -> list[float]:
    params = binding.params
    values = [getattr(params, name) for name in _REALS]
    values[RealParam.TEMPERATURE] = max(params.temperature, _LOWEST_TEMPERATURE) if params.temperature else 0.0
    return values
