"""Latent attention and its indexer. Pages and results start as NaN, so a slot that leaks shows.

The `check_` functions take any device, and the cuda device's tests call them too.
"""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from torch.testing import assert_close

from engine.device.buffers import INT, Latents
from tests.engine.device.support import batch_of, column_slice, count_of, finish, same_bits, scattered_rows


@dataclass(frozen=True)
class Case:
    heads: int
    dim: int
    rest: int
    length: int
    page_size: int = 16
    first: int = 0
    top_k: int = 0


CASES = [
    Case(20, 512, 64, length=300),
    Case(40, 512, 64, length=700, top_k=290, page_size=7, first=2),
    Case(3, 22, 6, length=530, page_size=1, first=3),
    Case(6, 136, 8, length=90, page_size=48, top_k=21),
]
SELECTIONS = [Case(64, 128, 0, length=4400, top_k=2048), Case(5, 6, 0, length=600, top_k=21, page_size=7, first=3)]
BY_HEAD = [(4, 128, 512), (3, 512, 128), (2, 192, 64), (6, 22, 12)]  # heads, inputs and outputs
ROUNDING = 2**-8  # of the factors of a bf16 product


def inputs(device, values):
    return values.to(device.input_dtype)


def blank(device, *shape):
    return inputs(device, torch.full(shape, math.nan))


def stored(device, case, vectors):
    """Two rows that share their pages, and those pages."""
    rows = scattered_rows(1, case.length, case.page_size)
    rows.pages, rows.tokens = rows.pages.repeat(2, 1), rows.tokens.repeat(2, 1)
    pages = torch.full((rows.pages.shape[1], case.page_size * vectors.shape[1] + 32), math.nan, dtype=device.dtype)
    positions = torch.arange(case.length)
    slots = pages[:, 16:-16].unflatten(1, (case.page_size, -1))
    slots[rows.pages[0, positions // case.page_size], positions % case.page_size] = vectors.to(device.dtype)
    return rows, pages[:, 16:-16]


class Layer:
    """A token's queries and selection depend on its position alone."""

    def __init__(self, device, case):
        self.device, self.case, numbers = device, case, torch.Generator().manual_seed(0)
        self.keys = torch.randn(case.length, case.dim + case.rest, generator=numbers)
        self.queries = torch.randn(7, case.heads, case.dim + case.rest, generator=numbers).bfloat16().float()
        self.rows, self.kv = stored(device, case, self.keys)

    def selection(self, position):
        candidates, top_k = max(position + 1 - self.case.first, 0), self.case.top_k
        chosen = torch.randperm(candidates, generator=torch.Generator().manual_seed(position))[:top_k].sort().values
        return torch.nn.functional.pad(chosen + self.case.first, (0, top_k - len(chosen)), value=1 << 30).to(INT)

    def attend(self, tokens, outputs=None, heads=slice(None)):
        case, device, positions = self.case, self.device, [position for _, position in tokens]
        selection = torch.stack([*map(self.selection, positions)]) if case.top_k else None
        layer = Latents(self.kv, 2 / math.sqrt(case.dim + case.rest), case.first, selection)
        queries = inputs(device, self.queries[[position % 7 for position in positions], heads])
        out = blank(device, len(outputs or tokens) + 1, queries.shape[1], case.dim)
        device.attend_latent(out, queries, layer, batch_of(self.rows, tokens, outputs), outputs is not None)
        finish(device)
        assert out[-1].isnan().all()
        return out[:-1]


def check_attention(device, reference, case, rounding, crowd):
    """Among a `crowd` of neighbours a token is not split by segments, and by itself it is."""
    last, layer = case.length - 1, Layer(device, case)
    tokens = [(0, position) for position in (0, 1, 2, 3, 4, 63, 64)]
    tokens += [(1, position) for position in range(case.length - crowd, case.length)]
    whole = layer.attend(tokens)
    assert_close(whole.float(), Layer(reference, case).attend(tokens), atol=5e-5 + 4 * rounding, rtol=0)
    assert same_bits(layer.attend([(0, last)]), whole[-1:])
    assert same_bits(layer.attend(tokens[-3:], outputs=[0, 2]), whole[[-3, -1]])
    own = slice(case.heads // 2, None)  # as a rank has
    assert same_bits(layer.attend([(1, 4), (0, last)], heads=own), whole[[4, -1], own])
    assert same_bits(Layer(device, replace(case, page_size=24)).attend([(0, last)]), whole[-1:])
    # What a token does not see, it does not read: not a later key, and past the top k, not one that it passed over.
    seen = layer.selection(last - 1).long() if case.top_k else torch.arange(case.first, last)
    layer.kv = stored(device, case, torch.full_like(layer.keys, math.nan).index_copy(0, seen, layer.keys[seen]))[1]
    assert same_bits(layer.attend(tokens[-2:])[0], whole[-2])


def select(device, case, keys, queries, weights, positions):
    (rows, pages), selection = stored(device, case, keys), torch.full((len(positions) + 1, case.top_k), -1, dtype=INT)
    layer, batch = Latents(pages, 1.0, case.first, selection), batch_of(rows, [(0, each) for each in positions])
    device.select_positions(inputs(device, queries), weights, pages, layer, batch)
    finish(device)
    return selection.tolist()


def check_selection(device, case):
    """Small whole numbers have exact sums in any order, and many ties."""
    edge = case.first + case.top_k
    positions = [0, 5, edge - 1, edge, edge + 1, case.length - 2, case.length - 1]
    keys = torch.randint(-1, 2, (case.length, case.dim)).float()
    keys[case.length // 2 :: 2], keys[7] = keys[9], math.nan
    queries = torch.randint(-1, 2, (len(positions), case.heads, case.dim)).float()
    weights = torch.randint(-2, 3, (len(positions), case.heads)) / 4
    weights[-2] = -0.0
    expected, tied = [], 0
    for position, query, weight in zip(positions, queries, weights, strict=True):
        scores = ((keys @ query.T).relu() @ weight).nan_to_num(-math.inf).tolist()
        ranked = sorted(range(case.first, position + 1), key=lambda at, scores=scores: (-scores[at], at))
        expected.append(sorted(ranked[: case.top_k]) + [-1] * (case.top_k - len(ranked)))
        tied += len(ranked) > case.top_k and scores[ranked[case.top_k - 1]] == scores[ranked[case.top_k]]
    assert tied and select(device, case, keys, queries, weights, positions) == [*expected, [-1] * case.top_k]


def check_selection_is_a_tokens_own(device, reference, case):
    keys, positions = torch.randn(case.length, case.dim), [case.length - 1 - each for each in (9, 4, 0)]
    queries, weights = torch.randn(3, case.heads, case.dim).bfloat16().float(), torch.randn(3, case.heads)
    together = select(device, case, keys, queries, weights, positions)
    assert together == select(reference, case, keys, queries, weights, positions)
    assert select(device, replace(case, page_size=24), keys, queries[2:], weights[2:], positions[2:]) == together[2:]


def check_linear_by_head(device, reference, shape, rounding):
    heads, width, outputs = shape
    weight, x = torch.randn(heads * outputs, width) * width**-0.5, torch.randn(70, heads, width + 16).bfloat16().float()

    def product(on, rows=slice(None), first=0):
        given = inputs(on, x[rows, first:])[:, :, :width]
        out = blank(on, len(given) + 1, heads - first, outputs + 16)
        on.linear_by_head(out[:, :, :outputs], given, on.pack(weight[first * outputs :]), count_of(len(given)))
        finish(on)
        assert out[-1].isnan().all() and out[:, :, outputs:].isnan().all()
        return out[:-1, :, :outputs]

    whole = product(device)
    assert_close(whole.float(), product(reference), atol=2e-5 + rounding, rtol=rounding)
    device.expect(1)
    assert same_bits(product(device, slice(69, 70), first=1), whole[69:, 1:])


def check_rotation_and_norm(device, reference):
    batch, rotation = batch_of(scattered_rows(1, 50), [(0, 49), (0, 3), (0, 4)]), torch.randn(50, 12)
    x, weight, bias = torch.randn(5, 11, 20), torch.randn(22), torch.randn(22)

    def results(on):
        halves, neighbours, normed = x.clone(), torch.zeros(5, 11, 12), column_slice(x.flatten(1)[:, :22] + 3)
        on.rotate(halves[:, :, 8:], halves[:, :, 8:], rotation, batch, False)
        on.rotate(neighbours, x[:, :, :12], rotation, batch, True)
        on.layer_norm(normed, weight, bias, 0.1, batch.token_count)
        finish(on)
        return halves, neighbours, normed

    assert_close(results(device), results(reference))


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.slow_except("dim=22|top_k=21")
def test_attention_matches_the_reference_and_its_bits_are_a_tokens_own(open_kind, tier, reference, case):
    check_attention(open_kind(tier, threads=3), reference, case, ROUNDING, crowd=9)
    devices = open_kind("portable", threads=1), open_kind(tier, threads=2)
    assert same_bits(*(Layer(device, case).attend([(0, case.length - 1)]) for device in devices))


@pytest.mark.parametrize("case", SELECTIONS, ids=str)
@pytest.mark.slow_except("top_k=21")
def test_the_best_positions_are_selected_and_the_first_of_equals(open_kind, kind, reference, case):
    check_selection(open_kind(kind), case)
    check_selection_is_a_tokens_own(open_kind(kind, threads=3), reference, case)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("shape", BY_HEAD, ids=str)
def test_each_head_has_its_own_matrix(open_kind, tier, shape, quantized):
    devices = (open_kind(kind, quantized=quantized) for kind in (tier, "reference"))
    check_linear_by_head(*devices, shape, ROUNDING)


def test_rotation_and_the_layer_norm_match_the_reference(cpu, reference):
    check_rotation_and_norm(cpu, reference)
