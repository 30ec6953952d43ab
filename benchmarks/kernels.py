"""Time the cpu device on a synthetic forward pass of a model's shape, without the engine around it.

python -m benchmarks.kernels --model 135M --threads 2 1x1@128 16x1@192 1x512@512
"""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.rounds import header, row
from benchmarks.servers import parser_for
from engine.device.buffers import REAL, Attention, Batch, RealParam, Rows, Samples, Span, Spans
from engine.device.cpu import CpuDevice
from engine.device.quantized import Source
from engine.formats import rounded_format
from engine.weights.rounding import rounded

PAGE_SIZE = 16
PARTS = ("linear", "attention", "norms", "sample")
DEFAULT_LOADS = ["1x1@128", "1x4@128", "1x8@128", "16x1@192", "32x1@192", "1x512@0", "1x512@512"]


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    inner: int
    head_dim: int = 64
    vocab: int = 49152


MODELS = {
    "135M": Shape(30, 576, 9, 3, 1536),
    "360M": Shape(32, 960, 15, 5, 2560),
    "1.7B": Shape(24, 2048, 32, 32, 8192),
}


@dataclass(frozen=True)
class Load:
    rows: int
    tokens: int  # new ones in each row
    context: int

    @classmethod
    def parse(cls, text: str) -> "Load":
        return cls(*map(int, re.split("[x@]", text)))

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}@{self.context}"


class Model:
    def __init__(self, device: CpuDevice, shape: Shape, loads: list[Load]) -> None:
        self.device = device
        length = max(load.context + load.tokens for load in loads)
        tokens = max(load.rows * load.tokens for load in loads)
        most_rows, query_width = max(load.rows for load in loads), shape.heads * shape.head_dim
        self.rows = Rows(device.zeros, most_rows, length + 1, PAGE_SIZE)
        self.rows.tokens.random_(shape.vocab)
        self.rows.reals[:, [RealParam.TOP_P, RealParam.REPETITION_PENALTY]] = 1
        self.batch = Batch(device.zeros, self.rows, Spans(device.zeros, most_rows), tokens, tokens)
        self.samples = Samples(device.zeros, tokens)

        kv_width = 2 * shape.kv_heads * shape.head_dim
        widths = shape.hidden, shape.hidden, query_width + kv_width, query_width, shape.inner, shape.vocab
        self.x, self.normed, self.qkv, self.mixed, self.inner, self.logits = (
            device.zeros((tokens, width), REAL) for width in widths
        )
        pages = max(load.rows * -(-(load.context + load.tokens) // PAGE_SIZE) for load in loads)
        pool = device.zeros((pages, shape.layers, kv_width * PAGE_SIZE), device.dtype)
        pool[:] = torch.randn(kv_width * PAGE_SIZE)
        rotation = torch.rand(length, shape.head_dim)
        self.attentions = [
            Attention(shape.heads, shape.kv_heads, shape.head_dim, rotation, kv) for kv in pool.unbind(1)
        ]

        def weight(outputs: int, inputs: int, is_sensitive: bool = False) -> Source:
            values = torch.randn(outputs, inputs, dtype=device.dtype) * 0.02
            if not device.quantization:
                return values
            return rounded(values, rounded_format(device.quantization, inputs, is_sensitive))

        qkv, output = weight(query_width + kv_width, shape.hidden), weight(shape.hidden, query_width)
        gate, down = weight(shape.inner, shape.hidden), weight(shape.hidden, shape.inner)
        self.blocks = [
            (device.pack(qkv), device.pack(output), device.pack(gate, gate), device.pack(down))
            for _ in range(shape.layers)
        ]
        self.table = device.pack(weight(shape.vocab, shape.hidden, is_sensitive=True))
        self.norm = torch.ones(shape.hidden)

    def plan(self, load: Load) -> None:
        spans, pages = self.batch.spans, -(-(load.context + load.tokens) // PAGE_SIZE)
        self.rows.pages[: load.rows, :pages] = torch.randperm(load.rows * pages).view(load.rows, pages)
        spans.count[0] = load.rows
        spans.table[:, Span.ROW] = torch.arange(len(spans.table))
        spans.table[:, Span.BEGIN], spans.table[:, Span.END] = load.context, load.context + load.tokens
        spans.table[:, Span.OUTPUTS] = load.tokens if load.tokens <= 8 else 1  # a verify scores every token

    def forward(self, parts: tuple[str, ...]) -> None:
        device, batch, count = self.device, self.batch, self.batch.token_count

        def run(part: str, kernel: Callable[..., None], *args: object, **kwargs: object) -> None:
            if part in parts:
                kernel(*args, **kwargs)

        device.layout(batch)
        device.embed(self.x, self.table, batch)
        for (qkv, output, gate_up, down), attention in zip(self.blocks, self.attentions, strict=True):
            run("norms", device.rms_norm, self.normed, self.x, self.norm, 1e-5, count)
            run("linear", device.linear, self.qkv, self.normed, qkv, count)
            run("attention", device.rotate_and_store, self.qkv, attention, batch)
            run("attention", device.attend, self.mixed, self.qkv, attention, batch)
            run("linear", device.linear, self.x, self.mixed, output, count, add=True)
            run("norms", device.rms_norm, self.normed, self.x, self.norm, 1e-5, count)
            run("linear", device.linear, self.inner, self.normed, gate_up, count)
            run("linear", device.linear, self.x, self.inner, down, count, add=True)
        device.gather(self.normed, self.x, batch.output_index, batch.output_count)
        run("norms", device.rms_norm, self.normed, self.normed, self.norm, 1e-5, batch.output_count)
        run("linear", device.linear, self.logits, self.normed, self.table, batch.output_count)
        run("sample", device.sample, self.samples, self.logits, batch)


def milliseconds(device: CpuDevice, launch: Callable[[], None], seconds: float) -> list[float]:
    """Of each replay of its graph, for about so many seconds."""
    replay, stream = device.capture(launch), device.forward_stream
    times: list[float] = []
    while len(times) < 3 or (sum(times) < seconds * 1e3 and len(times) < 200):
        start = stream.record()
        replay()
        end = stream.record()
        end.wait()
        times.append(end.seconds_since(start) * 1e3)
    return times


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("loads", nargs="*", default=DEFAULT_LOADS, help="ROWSxTOKENS@CONTEXT")
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tier")
    parser.add_argument("--quantization", choices=["int8", "fp8", "int4"])
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on each figure")
    parser.add_argument("--parts", action="store_true", help="also time each kind of kernel alone")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # busy flags of its own, so that no worker takes its threads
        device = CpuDevice(options.threads, options.tier, Path(folder, "flags"), options.quantization == "int8")
    device.quantization = None if device.quantized else options.quantization
    loads = [Load.parse(text) for text in options.loads]
    model, parts = Model(device, MODELS[options.model], loads), PARTS if options.parts else ()
    print(f"{device.description}, {device.number_format}, {options.model}, milliseconds a pass")
    header("Load", "Best", "Median", *parts)
    for load in loads:
        model.plan(load)
        whole = milliseconds(device, partial(model.forward, PARTS), options.seconds)
        alone = [min(milliseconds(device, partial(model.forward, (part,)), options.seconds)) for part in parts]
        row(load, *(f"{time:.2f}" for time in (min(whole), median(whole), *alone)))
    device.close()


if __name__ == "__main__":
    main()
