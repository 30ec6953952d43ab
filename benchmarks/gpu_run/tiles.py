"""Tries other tiles for the dense model's products and attention. None may change a bit; the fastest are listed."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import product
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_run.models import shape_of
from benchmarks.gpu_run.stage import Stage
from benchmarks.gpu_run.timing import Timer
from engine.device import open_device
from engine.device.buffers import INT, REAL, Attention, Batch, Rows, Spans
from engine.device.cuda import CudaDevice, Operation
from engine.device.cuda.kernels.attention import attend
from engine.device.cuda.kernels.linear import Tile, choose_tile, linear, sum_parts
from engine.device.cuda.launcher import Launcher
from engine.device.cuda.runtime import Launch
from engine.device.interface import Matrix
from engine.families.config import parse_config
from engine.parts import attention
from engine.settings import ComputeSettings
from engine.weights.loader import upload

_COPIES = 8  # of each matrix or layer of pages, taken in turn, so that none stays in the cache
_PAGE = 16


def run(stage: Stage) -> None:
    spec, toy = parse_config(shape_of(stage, "dense"), "LlamaForCausalLM"), stage.rehearses
    config, hidden, inner, queries = spec.attention, spec.hidden_size, spec.intermediate_size, spec.attention.queries
    matrices = [(1, queries + 2 * config.keys, hidden), (1, hidden, queries), (2, inner, hidden), (1, hidden, inner)]
    with closing(device := open_device(ComputeSettings(device="cuda"))):
        assert isinstance(device, CudaDevice)
        timer = Timer(device, toy)
        for halves, outputs, inputs in [(1, 16, 2048), (2, 16, 64)] if toy else matrices:
            weights = [torch.randn(outputs, inputs) / inputs**0.5 for _ in range(halves)]
            copies = [device.pack(*weights) for _ in range(1 if toy else _COPIES)]
            for rows in [1] if toy else [1, 64, 256, 2048]:
                with stage.check(name := f"{inputs} to {halves}x{outputs}, {rows} rows"):
                    _sweep_linear(stage, timer, name, copies, rows)
        for rows, tokens, context in [(1, 1, 300)] if toy else [(1, 1, 8192), (64, 1, 1024), (1, 2048, 2048)]:
            with stage.check(name := f"attention, {rows} rows of {tokens} tokens in {context}"):
                _sweep_attention(stage, timer, name, config, rows, tokens, context)


def _tiles(rows: int, weight: Matrix, shared_memory: int, toy: bool) -> Iterator[Tile]:
    heights = [16] if rows <= 16 else [32, 64] if rows <= 64 else [64, 128]
    splits = [False, True] if sum_parts(weight)[0] > 1 and rows <= 256 else [False]
    depths, stages = ([64], [2]) if toy else ([64, 128, 256], [3, 4, 6])
    for tile in map(Tile._make, product(heights, [64, 128], depths, stages, splits)):
        size = tile.stages * tile.depth * (len(weight.data) * tile.columns + tile.rows) * weight.data.itemsize
        if size <= shared_memory and weight.data.shape[2] % tile.depth == 0 and tile.rows * tile.depth <= 8192:
            yield tile


def _sweep_linear(stage: Stage, timer: Timer, name: str, copies: list[Matrix], rows: int) -> None:
    device, weight = timer.device, copies[0]
    x, count = timer.random(rows, weight.inputs), upload(device, torch.tensor([rows], dtype=INT))
    out = device.zeros((rows, weight.outputs), REAL)
    chosen = choose_tile(Launcher(device.runtime, device.scratch, rows), rows, weight, parts=sum_parts(weight)[0])
    variants = {
        str(tile): [Operation(linear, (out, x, each, count), {"tile": tile}) for each in copies]
        for tile in [chosen, *_tiles(rows, weight, device.runtime.shared_memory, stage.rehearses)]
    }
    cublas = timer.cublas_seconds(rows, [each.data.flatten(0, 1) for each in copies]) / len(copies)
    _sweep(stage, timer, name, "products", variants, out, {"cuBLAS us": 1e6 * cublas})


def _sweep_attention(
    stage: Stage, timer: Timer, name: str, config: attention.Attention, rows: int, tokens: int, context: int
) -> None:
    device, total = timer.device, rows * tokens
    batch = Batch(device.zeros, Rows(device.zeros, rows, context, _PAGE), Spans(device.zeros, rows), total, 1)
    pages, index = batch.rows.pages, torch.arange(total, dtype=INT)
    upload(device, torch.randperm(pages.numel(), dtype=INT), into=pages)
    upload(device, index // tokens, into=batch.token_rows)
    upload(device, context - tokens + index % tokens, into=batch.positions)
    upload(device, index[-1:] + 1, into=batch.token_count)
    qkv = timer.random(total, config.heads * config.head_dim + 2 * config.keys, dtype=REAL)
    kv = torch.randn(pages.numel(), _PAGE * 2 * config.keys).to(device.dtype)
    copies = [upload(device, kv) for _ in range(1 if stage.rehearses else _COPIES)]
    layers = [Attention(config.heads, config.kv_heads, config.head_dim, qkv, each) for each in copies]
    out = device.zeros((total, config.heads * config.head_dim), REAL)
    options = [{}, *({"stages": stages, "spread": spread} for stages, spread in product([3, 5], [0, 2, 32]))]
    variants = {
        str(each or "default"): [Operation(attend, (out, qkv, layer, batch), each) for layer in layers]
        for each in options[: 2 if stage.rehearses else None]
    }
    _sweep(stage, timer, name, "attention", variants, out, {})


def _sweep(
    stage: Stage, timer: Timer, name: str, table: str, variants: dict[str, list[Operation]], out: Tensor, more: Any
) -> None:
    """The first variant is the one in use."""
    device, times, results, first = timer.device, {}, {}, None
    launches: dict[str, Sequence[Launch]] = {key: device.launches(each, len(out)) for key, each in variants.items()}
    device.runtime.load([launch for each in launches.values() for launch in each])
    for key, each in launches.items():
        device.runtime.run([out.zero_])
        times[key], result = 1e6 * timer.seconds(each) / len(variants[key]), timer.fetch(out).view(INT)
        first = result if first is None else first
        results[key] = torch.equal(result, first)
        stage.add("all tiles", {"case": name, "tile": key, "us": times[key], "same bits": results[key]})
    chosen, best = next(iter(times)), min(times, key=times.__getitem__)
    stage.add(table, {"case": name, "us": times[chosen], "best us": times[best], **more, "best": best})
    assert first is not None and len(results) > 1 and first.count_nonzero() > first.numel() / 2, "nothing was compared"
    assert all(results.values()), f"other bits than {chosen}: {[key for key, same in results.items() if not same]}"
