"""Rotation, pages and attention on the cuda device. Every page starts as NaN, so a slot that leaks shows."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from engine.device.cuda.kernels import attention
from tests.engine.device import test_attention as shared
from tests.engine.device.cuda.target import ON_GPU
from tests.engine.device.support import finish, same_bits
from tests.engine.device.test_attention import Case

CASES = [  # a segment is 256 positions
    Case(3, 1, 64, length=290),
    Case(2, 2, 128, length=70, page_size=32, norms=True),
    Case(1, 1, 48, length=560, window=270),
    Case(14, 1, 2, length=30, page_size=1, first=7),
    Case(2, 1, 22, length=275, page_size=7, window=40, norms=True),
    Case(1, 1, 80, length=270, page_size=48, first=259),
]


class Layer(shared.Layer):
    def __init__(self, device, case, qkv):
        super().__init__(device, case, qkv)
        self.pages = self.pages.to(device.dtype)
        self.layer = replace(self.layer, kv=self.pages[:, 2:-4])


@pytest.mark.parametrize("case", CASES + shared.OPTION_CASES, ids=str)
@pytest.mark.slow_except("^bfloat16.*norms=True")
def test_attention_matches_the_reference_and_its_bits_do_not_depend_on_the_batch(cuda, twin, case):
    qkv, rounding = case.inputs(rows=1), torch.finfo(cuda.dtype).eps
    layer, oracle = Layer(cuda, case, qkv), Layer(twin, case, qkv)
    (queries, whole), (expected_queries, expected) = layer.prefill(), oracle.prefill()
    assert_close(queries, expected_queries, atol=2e-6, rtol=2e-6)
    assert_close(layer.pages, oracle.pages, atol=2e-6, rtol=2e-6 + rounding, equal_nan=True)
    assert_close(whole, expected, atol=1e-5 + 2 * rounding, rtol=0)  # queries and weights are rounded too
    assert (whole - expected).norm() < (2e-6 + rounding / 2) * expected.norm()
    # Few tokens have their segments run side by side. The second row shares the first's pages.
    layer.rows.pages, layer.rows.tokens = layer.rows.pages.repeat(2, 1), layer.rows.tokens.repeat(2, 1)
    layer.qkv, last = qkv.repeat(2, 1, 1), case.length - 1
    for tokens in ([(0, last)], [(1, 3), (0, last - 2), (0, last - 1), (1, last)]):
        assert same_bits(layer.step(tokens)[1], whole[[position for _, position in tokens]])


@pytest.mark.slow_except("^bfloat16")
def test_bits_do_not_depend_on_chunks_neighbours_or_the_page_size(cuda):
    if not ON_GPU and cuda.dtype == torch.float16:
        cuda.device.runtime.capability = 80  # it takes fewer keys at a time
    case, choices = Case(4, 1, 16, length=280, window=100), random.Random(0)
    qkv = case.inputs(rows=2)
    expected = Layer(cuda, case, qkv).prefill()[1].unflatten(0, (2, -1))
    assert (expected.abs() < 7).all()
    layer, done = Layer(cuda, replace(case, page_size=24), qkv), [0, 0]
    for sizes in ([130, 1], [101, 240], [20, 9], [9, 7], [1, 3]):
        tokens = []
        for row in choices.sample(range(2), 2):
            tokens += [(row, at) for at in range(done[row], done[row] + sizes[row])]
            done[row] += sizes[row]
        assert same_bits(layer.step(tokens)[1], expected[tuple(zip(*tokens, strict=True))])


@pytest.mark.parametrize("room, parts", [(1000, [4, 0, 3, 4]), (8, [4, 0, 3, 0]), (1, [0, 0, 0, 0])])
@pytest.mark.slow
def test_long_rows_are_split_beside_a_large_chunk_while_there_is_room(any_cuda, monkeypatch, room, parts):
    case, plans, plan = Case(2, 1, 16, length=800), [], attention.plan_attention
    layer = Layer(any_cuda, case, case.inputs(rows=1))
    whole = layer.prefill()[1]
    monkeypatch.setattr(attention, "_PART_BYTES", room * 2 * 20 * 4)
    monkeypatch.setattr(attention, "plan_attention", lambda *given: plans.append(plan(*given)) or plans[-1])
    layer.rows.pages, layer.rows.tokens = layer.rows.pages.repeat(4, 1), layer.rows.tokens.repeat(4, 1)
    layer.qkv, tokens = layer.qkv.repeat(4, 1, 1), [(0, 799), *((1, at) for at in range(70)), (2, 600), (3, 770)]
    assert same_bits(layer.step(tokens)[1], whole[[position for _, position in tokens]])
    folds = any_cuda.forward_stream.download_rows(plans[0].folds, [0, 70, 71, 72])
    finish(any_cuda)
    assert folds[:, 2].tolist() == parts


def test_scale_cap_and_sinks_follow_their_formulas(cuda):
    shared.check_scale_cap_and_sinks(cuda, atol=1e-6 + torch.finfo(cuda.dtype).eps)


def test_a_layer_can_read_the_pages_of_an_earlier_one(cuda):
    case = shared.OPTION_CASES[-1]
    shared.check_reading_an_earlier_layer(Layer(cuda, case, case.inputs(rows=2)))


def test_outputs_only_gives_the_outputs_rows(cuda):
    case, outputs = Case(4, 2, 32, length=30, window=20), [0, 5, 6, 29, 30, 58, 59]
    qkv = case.inputs(rows=2)
    picked = Layer(cuda, case, qkv).prefill(outputs)[1]
    assert same_bits(picked, Layer(cuda, case, qkv).prefill()[1][outputs]) and (picked.abs() < 7).all()


@pytest.mark.parametrize("part", [slice(64, 96), slice(127, 128)], ids=["key", "value"])
def test_a_token_that_is_not_finite_reaches_only_those_that_see_it(cuda, part):
    case = Case(2, 1, 32, length=40, window=9)
    qkv, sees = case.inputs(rows=1), (torch.arange(40) >= 20) & (torch.arange(40) < 29)
    clean = Layer(cuda, case, qkv).prefill()[1]
    qkv[0, 20, part] = math.inf
    got = Layer(cuda, case, qkv).prefill()[1]
    assert got[sees].isnan().all() and same_bits(got[~sees], clean[~sees])
