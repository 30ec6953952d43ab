"""Triton builds other kernels for aligned buffers: with wide loads and pipelines. A GPU takes a real model's sizes."""

import math

import pytest
import torch
from torch.testing import assert_close

from engine.device.buffers import Attention, Routing
from engine.device.memory import lazy_zeros
from tests.engine.device.cuda.target import ON_GPU
from tests.engine.device.support import batch_of, count_of, finish, same_bits, scattered_rows

MATRICES = [(6144, 4096, 1), (14336, 4096, 2), (4096, 14336, 1)] if ON_GPU else [(64, 2048, 1), (64, 128, 2)]
BATCHES = [1, 16, 64, 200, 2048] if ON_GPU else [1, 32]
HEADS, KV_HEADS, HEAD_DIM, LENGTH = (32, 8, 128, 2500) if ON_GPU else (4, 1, 16, 300)
EXPERTS, PER_TOKEN, WIDTH, INNER = (128, 8, 2048, 768) if ON_GPU else (8, 2, 64, 64)
CHECKED = 8  # rows that the reference computes


@pytest.mark.parametrize("outputs, inputs, halves", MATRICES)
def test_linear(any_cuda, any_twin, outputs, inputs, halves):
    weights = [torch.randn(outputs, inputs) / math.sqrt(inputs) for _ in range(halves)]
    x, matrix = torch.randn(BATCHES[-1], inputs).to(any_cuda.dtype), any_cuda.pack(*weights)
    results = [torch.zeros(rows, outputs) for rows in BATCHES]
    for out in results:
        any_cuda.linear(out, x[-len(out) :], matrix, count_of(len(out)))
    any_twin.linear(
        expected := torch.zeros(CHECKED, outputs), x[:CHECKED].float(), any_twin.pack(*weights), count_of(CHECKED)
    )
    finish(any_twin)
    assert_close(results[-1][:CHECKED], expected, atol=2e-4, rtol=2e-4)  # tensor cores cut their sums off
    assert all(same_bits(out, results[-1][-len(out) :]) for out in results)


def test_attention(any_cuda, any_twin):
    rows, tokens = scattered_rows(1, LENGTH), [(0, position) for position in range(LENGTH)]
    qkv, rotation = torch.randn(LENGTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM), torch.rand(LENGTH, HEAD_DIM)
    outputs, results = sorted({0, 255, 256, *range(LENGTH - CHECKED, LENGTH)}), []
    for device in (any_twin, any_cuda):
        pages = torch.zeros(rows.pages.numel(), 16 * 2 * KV_HEADS * HEAD_DIM, dtype=device.dtype)
        layer, rotated = Attention(HEADS, KV_HEADS, HEAD_DIM, rotation, pages), qkv.clone()
        results.append(torch.zeros(len(outputs), HEADS * HEAD_DIM))
        device.rotate_and_store(rotated, layer, batch := batch_of(rows, tokens, outputs))
        device.attend(results[-1], rotated, layer, batch, outputs_only=True)
        finish(device)
    assert_close(results[1], results[0], atol=2 * torch.finfo(any_cuda.dtype).eps, rtol=0)
    for size in [*BATCHES, LENGTH]:
        out = torch.zeros(size, HEADS * HEAD_DIM, dtype=any_cuda.dtype)
        any_cuda.attend(out, rotated[-size:], layer, batch_of(rows, tokens[-size:]))
        assert same_bits(out[-CHECKED:], results[1][-min(size, CHECKED) :].to(any_cuda.dtype))


def test_experts(any_cuda, any_twin):
    x, logits = torch.randn(BATCHES[-1], WIDTH).to(any_cuda.dtype).float(), torch.randn(BATCHES[-1], EXPERTS)
    weights, results = torch.randn(EXPERTS, 3, INNER, WIDTH) / math.sqrt(WIDTH), []
    for device, batches in ((any_twin, [CHECKED]), (any_cuda, BATCHES)):
        experts = {at: (device.pack(gate, up), device.pack(down.T)) for at, (gate, up, down) in enumerate(weights)}
        for rows in batches:
            routing, slots = Routing(lazy_zeros, rows, EXPERTS, PER_TOKEN), torch.zeros(rows * PER_TOKEN, WIDTH)
            spare, count = (torch.zeros(rows, WIDTH), torch.zeros(rows, INNER)), count_of(rows)
            results.append(torch.zeros(rows, WIDTH))
            device.route(routing, logits[:rows], True, count)
            device.run_experts(slots, x[:rows], experts, routing, spare, count)
            device.combine(results[-1], slots, routing, count)
            finish(device)
    expected, *got = results
    assert_close(got[-1][:CHECKED], expected, atol=2 * torch.finfo(any_cuda.dtype).eps, rtol=0)
    assert expected.abs().mean() > 0.05 and all(same_bits(out, got[-1][: len(out)]) for out in got)
