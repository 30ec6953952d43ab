"""Lays out a kernel's arguments as the structs of native/kernels/buffers.h. Every field takes 8 bytes."""

import struct
from collections.abc import Mapping
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from engine.activation import Activation
from engine.device.buffers import (
    INT,
    REAL,
    Attention,
    Batch,
    Details,
    Futures,
    Recurrence,
    Routing,
    Rows,
    Samples,
    Scoring,
    Spans,
    Suffixes,
)
from engine.device.cpu.panels import groups_in, panel_bytes
from engine.device.interface import Matrix
from engine.device.low_rank import LowRank
from engine.formats import Codes


class Fields(NamedTuple):
    data: bytes
    owners: tuple[object, ...] = ()  # what the pointers in `data` point into


def join(*parts: Fields) -> Fields:
    return Fields(b"".join(part.data for part in parts), tuple(part.owners for part in parts))


def integers(*values: int, owner: object = None) -> Fields:
    return Fields(struct.pack(f"{len(values)}q", *values), (owner,))


def real(value: float) -> Fields:
    return Fields(struct.pack("d", value))


def array(tensor: Tensor | None, dtype: torch.dtype = INT, size: int | None = None) -> Fields:
    if tensor is None:
        return integers(0, 0)
    if tensor.dtype != dtype or not tensor.is_contiguous() or size not in (None, tensor.numel()):
        raise ValueError(f"expected {size or 'some'} contiguous values of {dtype}, got {_describe(tensor)}")
    return integers(tensor.data_ptr(), tensor.numel(), owner=tensor)


def table(tensor: Tensor | None, dtype: torch.dtype = REAL, columns: int | None = None) -> Fields:
    if tensor is None:
        return integers(0, 0, 0, 0)
    is_matrix = tensor.dim() == 2 and (tensor.stride(1) == 1 or tensor.shape[1] == 1)
    if tensor.dtype != dtype or not is_matrix or columns not in (None, tensor.shape[1]):
        raise ValueError(f"expected rows of {columns or 'some'} contiguous values of {dtype}, got {_describe(tensor)}")
    return integers(tensor.data_ptr(), *tensor.shape, tensor.stride(0), owner=tensor)


def heads(tensor: Tensor, count: int | None = None, width: int | None = None) -> Fields:
    if tensor.dim() != 3 or count not in (None, tensor.shape[1]):
        raise ValueError(f"expected rows of {count or 'some'} heads, got {_describe(tensor)}")
    return join(table(tensor[:, 0], REAL, width), integers(tensor.shape[1], tensor.stride(1)))


def matrix(weight: Matrix) -> Fields:
    if weight.data.dtype != torch.uint8 or weight.data.dim() != 1:
        raise ValueError("the matrix was not packed by the cpu device")
    shape = weight.data.data_ptr(), weight.outputs, weight.inputs, weight.gated, weight.quantized
    if not (format := weight.format):
        return integers(*shape, *[0] * 7, owner=weight)
    stated = 1 + get_args(Codes).index(format.codes), format.group, format.scale_bytes, format.zeros, format.ordered
    return integers(*shape, *stated, groups_in(format, weight.inputs), panel_bytes(format, weight.inputs), owner=weight)


def activation(each: Activation) -> Fields:
    return join(*map(real, (each.slope, each.cubic, each.limit, each.shift)), integers(each.curve))


def experts(each: Mapping[int, tuple[Matrix, Matrix]], width: int, inner: int, gated: bool) -> Fields:
    """A kernel's arguments have a fixed size, so this points to the list."""
    for gate_up, down in each.values():
        shapes = [(part.inputs, part.outputs, part.gated) for part in (gate_up, down)]
        if shapes != [(width, inner, gated), (inner, width, False)]:
            raise ValueError(
                f"expected an expert from {width} to {inner}{' gated' * gated} values and back, got {shapes}"
            )
    if len({tuple((part.quantized, part.format) for part in pair) for pair in each.values()}) > 1:
        raise ValueError("a layer's experts must all have one weight format")
    listed = join(*(join(integers(number), *map(matrix, pair)) for number, pair in each.items()))
    memory = torch.tensor(memoryview(listed.data).cast("q").tolist(), dtype=torch.int64)
    return integers(memory.data_ptr(), len(each), owner=(memory, listed))


def low_rank(each: LowRank | None, outputs: int, inputs: int | None) -> Fields:
    """For so many columns of results and of inputs. Token ids have no columns."""
    if each is None:
        return join(*map(table, [None] * 3), integers(0, 0, 0))
    for segment in each.segments:
        if segment.output + segment.outputs > outputs or (inputs and segment.input + each.inputs > inputs):
            raise ValueError(f"{segment} of {each.inputs} inputs lies outside {inputs} inputs and {outputs} outputs")
    segments = torch.tensor(each.segments, dtype=torch.int64)
    tables = table(each.slots, REAL, 1), table(each.factors, torch.bfloat16), table(each.places, INT)
    return join(*tables, integers(segments.data_ptr(), len(segments), each.inputs, owner=segments))


def scoring(each: Scoring, count: int) -> Fields:
    if count % each.groups or (each.kept_groups < each.groups and count < 2 * each.groups):
        raise ValueError(f"{count} experts do not make {each.groups} equal groups of two or more")
    by_expert = array(each.bias, REAL, count), array(each.expert_scales, REAL, count)
    return join(integers(each.sigmoid, each.groups, each.kept_groups), real(each.scale), *by_expert)


def rows(each: Rows) -> Fields:
    return join(
        table(each.tokens, INT),
        table(each.ints, INT),
        table(each.reals),
        table(each.bias_ids, INT),
        table(each.bias_values),
        table(each.stop_ids, INT),
        table(each.probe_ids, INT),
    )


def futures(each: Futures) -> Fields:
    return join(array(each.lengths), array(each.ends), array(each.missed))


def spans(each: Spans) -> Fields:
    return join(array(each.count), table(each.table, INT), array(each.confidence, REAL))


def suffixes(each: Suffixes) -> Fields:
    tables = (table(part, INT) for part in (each.entries, each.scopes, each.tables, each.entry_weights))
    return join(*tables, array(each.match_weights), table(each.trust), array(each.floor, REAL))


def batch(each: Batch) -> Fields:
    arrays = each.token_count, each.token_ids, each.token_rows, each.positions, each.output_count, each.output_index
    return join(*map(array, arrays), table(each.rows.pages, INT), integers(each.rows.page_size))


def samples(each: Samples) -> Fields:
    return join(array(each.ids), array(each.logprobs, REAL), table(each.top_ids, INT), table(each.top_logprobs))


def details(each: Details | None) -> Fields:
    return join(array(each.starts), array(each.words)) if each else join(array(None), array(None))


def routing(each: Routing) -> Fields:
    by_expert = table(each.tokens, INT), table(each.slots, INT), array(each.counts), array(each.offsets)
    return join(*by_expert, table(each.choices, INT), table(each.weights))


def attention(layer: Attention, page_size: int) -> Fields:
    if layer.head_dim % 2 or layer.heads % layer.kv_heads:
        raise ValueError("head_dim must be even, and heads a multiple of kv_heads")
    if layer.rotation is not None and (layer.rotation.shape[1] % 2 or layer.rotation.shape[1] > layer.head_dim):
        raise ValueError("a rotation must turn an even part of a head")
    if layer.scale is not None and not layer.scale > 0:
        raise ValueError("the scale of attention must be positive")
    return join(
        integers(layer.heads, layer.kv_heads, layer.head_dim),
        table(layer.rotation),
        table(layer.kv, torch.bfloat16, layer.kv_heads * 2 * page_size * layer.head_dim),
        integers(layer.window, layer.first, layer.stores),
        array(layer.q_norm, REAL, layer.head_dim),
        array(layer.k_norm, REAL, layer.head_dim),
        array(layer.v_norm, REAL, layer.head_dim),
        array(layer.sinks, REAL, layer.heads),
        *map(real, (layer.eps, layer.scale or 0, layer.soft_cap)),
    )


def recurrence(layer: Recurrence) -> Fields:
    if layer.heads % layer.key_heads:
        raise ValueError("heads must be a multiple of key_heads")
    values, convolutions = layer.heads * layer.value_dim, []
    for each, channels in ((layer.keys, layer.channels - values), (layer.values, values)):
        taps, bias = each.weights.shape[1], array(each.bias, REAL, channels)
        convolutions += [
            table(each.weights.view(channels, taps)),
            bias,
            table(each.window, REAL, channels * (taps - 1)),
        ]
    return join(
        integers(layer.heads, layer.key_heads, layer.key_dim, layer.value_dim, layer.delta_rule),
        table(layer.state, REAL, values * layer.key_dim),
        *convolutions,
        *(array(each, REAL, layer.heads) for each in (layer.log_rates, layer.step_bias, layer.skip)),
        *map(real, layer.step_range),
        array(layer.positions),
        table(layer.drafts),
    )


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
