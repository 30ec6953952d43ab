"""Each floating-point kernel gives its recorded bits on every tier.

In a model the next product rounds a kernel's results to bf16, which hides most faults in their last bits. Here every
bit counts, at real widths, and also for numbers so small that processors disagree on their products.
"""

import hashlib
import math
import random
from contextlib import closing
from functools import partial

import pytest
import torch

from engine.activation import GELU_TANH, SILU, SQUARED_RELU, Activation
from engine.device.buffers import (
    INT,
    Attention,
    Batch,
    Convolution,
    IntParam,
    Latents,
    RealParam,
    Recurrence,
    Routing,
    Rows,
    Samples,
    Scoring,
    Span,
    Spans,
)
from engine.device.cpu import CpuDevice
from engine.device.cpu.library import available_tiers
from engine.device.memory import lazy_zeros
from engine.formats import Format, rounded_format
from engine.identity import NUMERICS_VERSION
from engine.weights.rounding import rounded
from tests.engine.device.low_rank_cases import INPUTS, WIDTHS, low_rank
from tests.engine.device.support import batch_of, count_of, finish, scattered_rows

# By numerics version and kernel, for plain numbers and for tiny ones. test_digests.py says how they may change.
DIGESTS = {
    2: {
        "bf16": "acdcc2a1ecb4 94da3e3f5362",
        "int8 inputs": "4148f51b3675 99d9e43032d5",
        "int4": "354fc42aadee a58ba2cd6fdd",
        "int8": "6a0311ee7e27 d7f4eba1e62a",
        "fp4": "e83a0c788aed b25b1b5be336",
        "fp8": "1a62fbe6b91e 203843d43e0e",
        "rows": "8585bc1635c5 1daea86aec2d",
        "latent attention": "2cbf63c167f1 4ff87c9f30e9",
        "delta rule": "d5207bbaef9f 14848ed0a01c",
        "mamba": "200c26e7a266 81aa1593490c",
        "experts": "3086a3d0de37 0537e24240d4",
        "sampling": "21c1ee67f112 f5949c951c35",
        "attention": "424bd43159c3 916b99621407",
        "int4 with int8 inputs": "3c48e0b59b51 edd45975ab00",
        "adapters": "626a1e2bcf53 1d16481b1377",
    },
}


class Numbers:
    """The same on every host. If they are `tiny`, each row of a tensor is scaled down, some as far as subnormals."""

    def __init__(self, tiny):
        self._random, self._tiny = random.Random(0), tiny

    def plain(self, *shape):
        """Between -1 and 1."""
        drawn = bytearray(self._random.randbytes(4 * math.prod(shape)))
        return torch.frombuffer(drawn, dtype=torch.int32).view(shape) / 2**31

    def __call__(self, *shape):
        powers = [0, 0, 20, 52, 54, 62, 70, 100, 124, 135] if self._tiny else [0]
        scales = torch.tensor([math.ldexp(1, -self._random.choice(powers)) for _ in range(shape[0])])
        return self.plain(*shape) * scales.view(-1, *[1] * (len(shape) - 1))


def linear(device, draw, format=None):
    """One row, a few and many take loops of their own."""
    gate, up = (rounded(each, format) if format else each for each in (draw(77, 331), draw(77, 331)))
    for rows, activation in [(1, SILU), (2, GELU_TANH), (5, Activation(1.702, limit=1.5, shift=1.0)), (41, SILU)]:
        x, plain, gated = draw(rows, 331), torch.zeros(rows, 77), draw(rows, 77)
        device.linear(plain, x, device.pack(gate), count_of(rows))
        device.linear(gated, x, device.pack(gate, up), count_of(rows), draw(154), True, 0.22, activation)
        yield from (plain, gated)


def rows(device, draw):
    for width in (7, 40, 577):
        x, weight, count, outs = draw(20, width) * 9, draw.plain(width), count_of(20), draw(5, 20, width)
        device.rms_norm(outs[0], x, weight, 1e-6, count)
        device.group_norm(outs[1], x, weight, width, 1e-6, count, draw(20, width))
        device.layer_norm(outs[2], weight, draw(width), 1e-6, count)
        device.multiply(outs[3], x, draw(20, width), count, GELU_TANH, soft_cap=3.0)
        device.multiply(outs[4], x, 0.37, count, SQUARED_RELU, add=True)
        yield outs


def attention(device, draw):
    length, rows = 300, scattered_rows(1, 300)  # more than a segment
    for heads, dim, has_options in [(6, 64, False), (4, 22, True)]:
        norms = {name: draw.plain(dim) + 1 for name in ("q_norm", "k_norm", "v_norm")}
        options = norms | {"window": 270, "soft_cap": 5.0, "sinks": draw.plain(heads)} if has_options else {}
        pages = torch.zeros(rows.pages.numel(), 2 * 2 * 16 * dim, dtype=device.dtype)
        layer = Attention(heads, 2, dim, draw.plain(length, dim), pages, eps=1e-6, **options)
        for positions in (range(length - 1), [length - 1]):
            batch, count = batch_of(rows, [(0, each) for each in positions]), len(positions)
            qkv, out = draw(count, layer.qkv_width) * 9, torch.zeros(count, heads * dim)
            device.rotate_and_store(qkv, layer, batch)
            device.attend(out, qkv, layer, batch)
            yield from (qkv, out)
        yield pages  # they travel between workers


def latent_attention(device, draw):
    rows, heads, width = scattered_rows(1, 320), 20, 136
    batch = batch_of(rows, [(0, each) for each in (70, 255, 256, 290, 319)])
    pages = torch.zeros(20, 16 * width, dtype=device.dtype)
    device.store_hidden(pages, draw(320, width), batch_of(rows, [(0, each) for each in range(320)]))
    yield pages
    for selection in (None, torch.zeros(5, 60, dtype=INT)):
        layer, queries, out = Latents(pages, 0.9, 0, selection), draw(5, heads, width), torch.zeros(5, heads, 128)
        device.rotate(queries[:, :, 128:], queries[:, :, 128:], draw.plain(320, 8), batch, False)
        if selection is not None:
            device.select_positions(queries, draw(5, heads), pages, layer, batch)
            yield selection
        device.attend_latent(out, queries, layer, batch)
        device.linear_by_head(values := draw(5, heads, 12), out, device.pack(draw(heads * 12, 128)), batch.token_count)
        yield from (queries, out, values)


def recurrence(device, draw, delta_rule):
    heads, length = 4, 21
    for key_dim, value_dim in [(128, 80), (12, 6)]:
        keys, values = (
            Convolution(draw.plain(channels, 4), None if delta_rule else draw(channels), torch.zeros(1, channels * 3))
            for channels in (2 * 2 * key_dim, heads * value_dim)
        )
        layer = Recurrence(
            *(heads, 2, key_dim, value_dim, delta_rule),
            state=torch.zeros(1, heads * key_dim * value_dim),
            keys=keys,
            values=values,
            log_rates=draw.plain(heads) * 3,
            step_bias=draw.plain(heads),
            step_range=(0, math.inf),
            skip=None if delta_rule else draw.plain(heads),
            positions=torch.zeros(1, 1, dtype=INT),
            drafts=None,
        )
        rows, spans = Rows(lazy_zeros, 1, length, 16), Spans(lazy_zeros, 1)
        batch, out = Batch(lazy_zeros, rows, spans, length, 1), torch.zeros(length, heads * value_dim)
        rows.rolling[:], spans.count[0], spans.table[0, Span.END], batch.token_count[0] = -1, 1, length, length
        device.recur(out, draw(length, layer.channels + (1 + delta_rule) * heads) * 3, layer, batch)
        yield from (out, layer.state, keys.window, values.window)  # the last three travel between workers


def experts(device, draw):
    matrices = {each: (device.pack(draw(41, 70), draw(41, 70)), device.pack(draw(70, 41))) for each in range(40)}
    for scoring in (Scoring(), Scoring(True, draw.plain(40) / 4, groups=5, kept_groups=2, scale=2.5)):
        x, count, routing, slots = draw(30, 70), count_of(30), Routing(lazy_zeros, 30, 40, 6), torch.zeros(180, 70)
        device.route(routing, draw(30, 40) * 5, scoring.sigmoid, count, scoring)
        device.run_experts(slots, x, matrices, routing, (torch.zeros(30, 70), torch.zeros(30, 41)), count)
        device.combine(x, slots, routing, count)
        yield from (routing.weights, routing.choices, slots, x)


def sampling(device, draw):
    rows, samples = scattered_rows(12, 8), Samples(lazy_zeros, 12)
    rows.ints[:, IntParam.NOISE_LOW], rows.ints[:, IntParam.TOP_LOGPROBS] = torch.arange(12), 5
    rows.ints[::4, IntParam.TOP_K] = 50
    rows.reals[:, RealParam.TEMPERATURE] = torch.tensor([0, 0.7, 1.3]).repeat(4)
    rows.reals[:, RealParam.TOP_P] = torch.tensor([1, 0.9]).repeat(6)
    rows.reals[:, RealParam.REPETITION_PENALTY] = 1.2
    device.sample(samples, draw(12, 20011) * 12, batch_of(rows, [(row, 7) for row in range(12)]))
    yield from (samples.ids, samples.logprobs, samples.top_ids, samples.top_logprobs)


def adapters(device, draw):
    slots, x, count = [1, 0, 2, 4, 1, *[2] * 14], draw(19, INPUTS), count_of(19)
    for source in (x, torch.arange(19, dtype=INT) * 7):
        device.add_low_rank(out := draw(19, sum(WIDTHS)), source, low_rank(device, slots, draw)[0], count, 0.3)
        yield out
    gated, (delta, _) = device.pack(draw(45, INPUTS), draw(45, INPUTS)), low_rank(device, slots, draw, widths=(45, 45))
    device.linear(out := torch.zeros(19, 45), x, gated, count, delta=delta)
    yield out


KERNELS = {
    "bf16": linear,
    "int8 inputs": linear,
    "int4 with int8 inputs": partial(linear, format=rounded_format("int4", 331, False)),
    "int4": partial(linear, format=Format("int4", 32, zeros=True)),
    "int8": partial(linear, format=Format("int8", 128, wide=True)),
    "fp4": partial(linear, format=Format("fp4", 16)),
    "fp8": partial(linear, format=Format("fp8", 64)),
    "rows": rows,
    "attention": attention,
    "latent attention": latent_attention,
    "delta rule": partial(recurrence, delta_rule=True),
    "mamba": partial(recurrence, delta_rule=False),
    "experts": experts,
    "sampling": sampling,
    "adapters": adapters,
}


def digest(device, results):
    finish(device)
    assert all(each.isfinite().all() for each in results)
    data = b"".join(each.contiguous().view(torch.uint8).numpy().tobytes() for each in results)
    return hashlib.sha256(data).hexdigest()[:12]


@pytest.mark.parametrize("tier", available_tiers())
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_keeps_its_bits(name, tier):
    with closing(CpuDevice(2, tier, quantized=name == "int8 inputs")) as device:
        found = " ".join(digest(device, [*KERNELS[name](device, Numbers(tiny))]) for tiny in (False, True))
    assert found == DIGESTS.get(NUMERICS_VERSION, {}).get(name), f'"{name}": "{found}",'
