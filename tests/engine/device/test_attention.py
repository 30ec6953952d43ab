"""Rotation, pages and attention. Every page starts as NaN, so a slot that leaks into a result shows."""

import math
import random
from dataclasses import dataclass, replace

import pytest
import torch
from torch.testing import assert_close

from engine.device.buffers import Attention
from tests.engine.device.support import batch_of, column_slice, finish, same_bits, scattered_rows


@dataclass(frozen=True)
class Case:
    heads: int
    kv_heads: int
    head_dim: int
    length: int
    page_size: int = 16
    window: int = 0
    first: int = 0
    norms: bool = False
    rotated: int | None = None  # how much of a head, if not all
    v_norm: bool = False
    scale: float | None = None
    soft_cap: float = 0.0
    sinks: bool = False

    def inputs(self, rows):
        return torch.randn(rows, self.length, (self.heads + 2 * self.kv_heads) * self.head_dim)


CASES = [  # a segment is 256 positions
    Case(9, 3, 64, length=290),
    Case(2, 2, 128, length=70, page_size=32, norms=True),
    Case(2, 1, 48, length=560, window=270),
    Case(3, 3, 16, length=280, window=3, first=1),
    Case(14, 1, 2, length=45, page_size=1, first=7),
    Case(4, 2, 22, length=275, page_size=7, window=40, norms=True),
    Case(1, 1, 80, length=270, page_size=48, first=259),
]
OPTION_CASES = [
    Case(4, 2, 32, length=40, rotated=0, scale=1 / 64),
    Case(2, 1, 48, length=40, page_size=7, rotated=20, scale=0.17, soft_cap=1.5),
    Case(10, 2, 16, length=275, window=30, first=2, sinks=True, soft_cap=50),
    Case(2, 2, 22, length=40, rotated=10, norms=True, v_norm=True, sinks=True, scale=0.1),
]


class Layer:
    """One attention layer on one device, with its own pages."""

    def __init__(self, device, case, qkv):
        self.device, self.qkv = device, qkv
        self.rows = scattered_rows(len(qkv), case.length, case.page_size)
        random_numbers = torch.Generator().manual_seed(2)
        rotated = case.head_dim if case.rotated is None else case.rotated
        angles = torch.arange(case.length)[:, None] * torch.rand(rotated // 2, generator=random_numbers)
        q_norm, k_norm = torch.rand(2, case.head_dim, generator=random_numbers) + 0.5 if case.norms else (None, None)
        page_width = case.kv_heads * 2 * case.page_size * case.head_dim
        self.pages = torch.full((self.rows.pages.numel(), page_width + 6), math.nan, dtype=torch.bfloat16)
        rotation, kv = torch.cat([angles.cos(), angles.sin()], dim=1), self.pages[:, 2:-4]
        shape = case.heads, case.kv_heads, case.head_dim
        self.layer = Attention(
            *(*shape, rotation if rotated else None, kv, case.window, case.first, q_norm, k_norm),
            eps=1e-6,
            v_norm=torch.rand(case.head_dim, generator=random_numbers) / 2 + 0.5 if case.v_norm else None,
            scale=case.scale,
            soft_cap=case.soft_cap,
            sinks=torch.randn(case.heads, generator=random_numbers) * 3 if case.sinks else None,
        )

    def step(self, tokens, outputs=None):
        """Returns the rotated queries and the attention's result."""
        batch, width = batch_of(self.rows, tokens, outputs), self.layer.heads * self.layer.head_dim
        qkv = column_slice(self.qkv[tuple(zip(*tokens, strict=True))])
        out = column_slice(torch.full((len(outputs or tokens) + 1, width), 7.0))
        self.device.rotate_and_store(qkv, self.layer, batch)
        self.device.attend(out, qkv, self.layer, batch, outputs_only=outputs is not None)
        finish(self.device)
        assert (out[-1] == 7).all() and out._base[:, -4:].isnan().all() and self.pages[:, -4:].isnan().all()
        return qkv[:, :width], out[:-1]

    def prefill(self, outputs=None):
        return self.step([(row, at) for row in range(len(self.qkv)) for at in range(self.qkv.shape[1])], outputs)


@pytest.mark.parametrize("case", CASES + OPTION_CASES, ids=str)
def test_attention_matches_the_reference(cpu, reference, case):
    qkv = case.inputs(rows=1)
    (queries, got), (expected_queries, expected) = (Layer(device, case, qkv).prefill() for device in (cpu, reference))
    assert_close(queries, expected_queries, atol=2e-6, rtol=2e-6)
    assert_close(got, expected, atol=2**-6, rtol=0)  # queries and weights are rounded to 8 bits
    assert (got - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_token_sees_exactly_its_window(cpu, case):
    """With equal scores, the result is the plain mean of the values seen, which is not rounded."""
    qkv = case.inputs(rows=1).bfloat16().float()
    qkv[..., : case.heads * case.head_dim] = 0
    position = torch.arange(case.length)
    age = position[:, None] - position
    seen = ((age >= 0) & (age < (case.window or case.length)) & (position >= case.first)).float()
    means = seen @ qkv[0, :, -case.head_dim :] / seen.sum(dim=1, keepdim=True).clamp(min=1)
    assert_close(Layer(cpu, case, qkv).prefill()[1][:, -case.head_dim :], means, atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", CASES + OPTION_CASES, ids=str)
def test_bits_do_not_depend_on_chunks_neighbours_threads_or_the_tier(open_kind, tier, case):
    qkv, choices = case.inputs(rows=3), random.Random(0)
    whole = Layer(open_kind("portable", threads=1), case, qkv)
    expected = whole.prefill()[1].unflatten(0, (3, -1))
    assert expected.isfinite().all()
    for threads, sizes in [(2, [1]), (3, [0, 1, 2, 3, 5, 8]), (5, [1, 17, 100])]:
        layer, done = Layer(open_kind(tier, threads), case, qkv), [0, 0, 0]
        while min(done) < case.length:
            tokens = []
            for row in choices.sample(range(3), 3):
                begin, done[row] = done[row], min(case.length, done[row] + choices.choice(sizes))
                tokens += [(row, at) for at in range(begin, done[row])]
            if tokens:
                assert same_bits(layer.step(tokens)[1], expected[tuple(zip(*tokens, strict=True))])
        assert same_bits(layer.pages, whole.pages)


def test_bits_do_not_depend_on_waves_of_blocks(open_kind, tier):
    """Two threads take the 65 segments of five heads in waves of 256 tiles. One thread takes whole heads."""
    case = Case(5, 5, 2, length=64 * 256 + 1)
    qkv, tokens = case.inputs(rows=1), [(0, at) for at in range(case.length)]
    alone, in_waves = (
        Layer(open_kind(tier, threads), case, qkv).step(tokens, [len(tokens) - 1])[1] for threads in (1, 2)
    )
    assert alone.isfinite().all() and same_bits(alone, in_waves)


def check_scale_cap_and_sinks(device, atol):
    """Two tokens whose products are 0 and 4, with values of 0 and 1. The third head's sink takes everything."""
    case, qkv = Case(3, 1, 16, length=2, rotated=0, scale=0.5, soft_cap=3.0), torch.zeros(1, 2, 5, 16)
    qkv[0, 1, :4, 0], qkv[0, 1, 4] = 2, 1
    layer, weight = Layer(device, case, qkv.flatten(2)), math.exp(3 * math.tanh(2 / 3))
    layer.pages = layer.pages.to(device.dtype)
    layer.layer = replace(layer.layer, kv=layer.pages[:, 2:-4], sinks=torch.tensor([-200.0, 1.0, 200.0]))
    other = float(torch.tensor(1 / weight).to(device.dtype))  # beside the highest weight, and rounded
    expected = [1 / (1 + other), 1 / (1 + other + math.e / weight), 0]
    assert layer.prefill()[1][1, ::16].tolist() == pytest.approx(expected, abs=atol)


def check_reading_an_earlier_layer(layer):
    """It gives what the earlier layer would with the same queries, and writes no page."""
    (queries, expected), pages = layer.prefill(), layer.pages.clone()
    layer.layer, layer.qkv = replace(layer.layer, stores=False), layer.qkv[..., : queries.shape[1]]
    assert all(map(same_bits, (*layer.prefill(), layer.pages), (queries, expected, pages)))


def test_scale_cap_and_sinks_follow_their_formulas(open_kind, kind):
    check_scale_cap_and_sinks(open_kind(kind), atol=1e-6)


def test_a_layer_can_read_the_pages_of_an_earlier_one(open_kind, kind):
    case = OPTION_CASES[-1]
    check_reading_an_earlier_layer(Layer(open_kind(kind), case, case.inputs(rows=2)))


def test_a_partial_rotation_turns_the_start_of_a_head_as_if_it_were_all(open_kind, kind):
    device, qkv = open_kind(kind), torch.randn(1, 9, 3, 48)
    part = Layer(device, Case(1, 1, 48, length=9, rotated=20), qkv.flatten(2)).prefill()[0]
    whole = Layer(device, Case(1, 1, 20, length=9), qkv[..., :20].flatten(2)).prefill()[0]
    assert same_bits(part, torch.cat([whole, qkv[0, :, 0, 20:]], dim=1))


@pytest.mark.parametrize("page_size", [1, 24, 64])
def test_bits_do_not_depend_on_the_page_size(cpu, page_size):
    case = Case(4, 2, 32, length=300, window=100)
    qkv = case.inputs(rows=1)
    other = replace(case, page_size=page_size)
    assert same_bits(Layer(cpu, case, qkv).prefill()[1], Layer(cpu, other, qkv).prefill()[1])


def test_outputs_only_gives_the_outputs_rows(open_kind, kind):
    device, case, outputs = open_kind(kind), Case(4, 2, 32, length=300, window=20), [0, 5, 6, 299, 300, 598, 599]
    qkv = case.inputs(rows=2)
    assert same_bits(Layer(device, case, qkv).prefill(outputs)[1], Layer(device, case, qkv).prefill()[1][outputs])


@pytest.mark.parametrize("poisoned", [20, 21])
def test_a_token_that_is_not_finite_reaches_only_those_that_see_it(cpu, poisoned):
    case = Case(2, 1, 32, length=50, window=9)
    qkv = case.inputs(rows=1)
    clean = Layer(cpu, case, qkv).prefill()[1]
    qkv[0, poisoned] = math.inf
    got, sees = Layer(cpu, case, qkv).prefill()[1], torch.zeros(50, dtype=torch.bool)
    sees[poisoned : poisoned + 9] = True
    assert got[sees].isnan().all() and same_bits(got[~sees], clean[~sees])
