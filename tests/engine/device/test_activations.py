"""Gates, multipliers, soft caps and norms that add, against torch's own functions in float64.

Each `check_` takes any device, and also checks that a row has the same bits alone.
"""

import math

import pytest
import torch
from torch.nn.functional import gelu, silu
from torch.testing import assert_close

from engine.activation import GELU_TANH, SIGMOID, SILU, SQUARED_RELU, Activation
from tests.engine.device.support import column_slice, count_of, finish, same_bits
from tests.engine.device.test_layers import run_linear

CLAMPED = Activation(1.702, limit=1.5, shift=1.0)
GATES = {
    SILU: lambda gate, up: silu(gate) * up,
    GELU_TANH: lambda gate, up: gelu(gate, approximate="tanh") * up,
    CLAMPED: lambda gate, up: silu(1.702 * gate.clamp(max=1.5)) / 1.702 * (up.clamp(-1.5, 1.5) + 1),
    SIGMOID: lambda gate, up: gate.sigmoid() * up,
    SQUARED_RELU: lambda gate, up=None: gate.relu().square(),
}
MULTIPLY_CASES = [  # the kind of factor, and options
    ("float", {}),
    ("float", {"soft_cap": 3.0}),
    ("number", {"add": True}),
    ("matrix", {"activation": GELU_TANH}),
    ("matrix", {"activation": CLAMPED, "soft_cap": 30.0, "add": True}),
    ("one column", {"activation": SIGMOID, "add": True}),
]


def check_linear(device, activation):
    """Without an activation, the matrix is not gated."""
    weights = [(torch.randn(45, 70) / 5).bfloat16().float() for _ in range(2 if activation and activation.gated else 1)]
    x, bias, before = torch.randn(15, 70).bfloat16().float(), torch.randn(45 * len(weights)), torch.randn(15, 45)
    y = x.double() @ torch.cat(weights).double().T + bias
    expected = before + 0.22 * (GATES[activation](*y.chunk(len(weights), dim=1)) if activation else y)
    options = {"scale": 0.22, "activation": activation or SILU}
    got = run_linear(device, x, weights, 14, bias, before, **options)
    assert_close(got[:14], expected[:14].float(), atol=1e-5, rtol=1e-5)
    assert same_bits(got[14], before[14])
    assert same_bits(run_linear(device, x[9:], weights, 1, bias, before[9:], **options)[0], got[9])


def check_multiply(device, factor, options):
    x, before = torch.randn(40, 531) * torch.logspace(-3, 1, 40)[:, None], torch.randn(40, 531)
    x, factor = (x[:, :1], "matrix") if factor == "one column" else (x, factor)
    by = {"float": 0.37, "number": torch.tensor([-1.7]), "matrix": column_slice(torch.randn(40, 531) * 2)}[factor]
    expected = GATES.get(options.get("activation"), torch.mul)(x.double(), by)
    if cap := options.get("soft_cap"):
        expected = cap * torch.tanh(expected / cap)
    got, alone = column_slice(before), column_slice(before[30:])
    device.multiply(got, column_slice(x), by, count_of(39), **options)
    device.multiply(alone, x[30:], by[30:] if factor == "matrix" else by, count_of(1), **options)
    finish(device)
    assert_close(got[:39], (expected + before * options.get("add", 0))[:39].float(), atol=1e-6, rtol=2e-6)
    assert same_bits(got[39], before[39]) and same_bits(alone[0], got[30]) and got._base[:, -4:].isnan().all()


def check_extremes(device):
    """In place. Large numbers saturate, small ones keep their digits, and NaN stays."""
    x = torch.tensor([[-1e15, -1e4, -96, -7.4, -1e-3, -1e-12, 0, 1e-12, 1e-3, 7.6, 96, 1e4, 1e15, math.nan]])
    device.multiply(capped := x.clone(), capped, 1.0, count_of(1), soft_cap=30.0)
    finish(device)
    assert_close(capped, (30 * torch.tanh(x.double() / 30)).float(), atol=0, rtol=1e-6, equal_nan=True)
    for activation, formula in GATES.items():
        device.multiply(gated := x.clone(), gated, 1.0, count_of(1), activation)
        finish(device)
        assert_close(gated, formula(x.double(), torch.ones(1)).float(), atol=1e-15, rtol=1e-5, equal_nan=True)


def check_norm_that_adds(device):
    x, weight, before = column_slice(torch.randn(5, 77)), torch.randn(77), torch.randn(5, 77)
    added, normed = column_slice(before), column_slice(x)
    device.rms_norm(added, x, weight, 1e-5, count_of(4), add=True)
    device.rms_norm(normed, normed, weight, 1e-5, count_of(4))
    finish(device)
    assert_close(normed[:4], torch.rms_norm(x, [77], weight, 1e-5)[:4], atol=0, rtol=2e-6)
    assert_close(added[:4], before[:4] + normed[:4], atol=5e-7, rtol=0)
    assert same_bits(added[4], before[4]) and same_bits(normed[4], x[4])


@pytest.mark.parametrize("activation", [None, *GATES], ids=str)
def test_linear_with_a_bias_a_gate_and_a_scale(open_kind, kind, activation):
    check_linear(open_kind(kind), activation)


@pytest.mark.parametrize("factor, options", MULTIPLY_CASES, ids=str)
def test_multiply(open_kind, kind, factor, options):
    check_multiply(open_kind(kind), factor, options)


def test_extremes(open_kind, kind):
    check_extremes(open_kind(kind))


def test_a_norm_can_add_or_work_in_place(open_kind, kind):
    check_norm_that_adds(open_kind(kind))
