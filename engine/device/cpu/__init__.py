"""The cpu device: C++ kernels on native threads. KV is bf16, weights bf16 or quantized, and activations fp32."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from engine.activation import SILU, Activation
from engine.device.buffers import (
    INT,
    REAL,
    SOFTMAX,
    Attention,
    Batch,
    Details,
    Futures,
    Latents,
    Recurrence,
    Routing,
    Rows,
    Samples,
    Scoring,
    Spans,
    Suffixes,
)
from engine.device.cpu import arguments as args
from engine.device.cpu import build, panels
from engine.device.cpu.arena import Arena, reserve
from engine.device.cpu.arguments import Fields, array, integers, real, table
from engine.device.cpu.busy_flags import busy_flags_path
from engine.device.cpu.library import choose_tier
from engine.device.cpu.runtime import Runtime
from engine.device.host import HostDevice
from engine.device.interface import QUANTIZATION_GROUP, Matrix, Peers, check_packing, in_pieces
from engine.device.low_rank import LowRank
from engine.device.quantized import Quantized, Source, floats, format_of
from engine.machine.cores import usable_cores
from engine.machine.memory import MemoryTag
from engine.machine.shared_files import SharedFiles

_PACK_ROWS = 256  # converted to bf16 at a time by each thread, so that no second copy of a large matrix is made


class CpuDevice(HostDevice):
    def __init__(
        self,
        threads: int | None = None,
        tier: str | None = None,
        busy_flags: Path | None = None,
        quantized: bool = False,
        files: SharedFiles | None = None,
    ) -> None:
        """`threads` is the most that a kernel uses. Devices with the same `busy_flags` divide the cores between them.

        Those with the same `files` keep one copy of each matrix.
        """
        tier, cores = choose_tier(tier), usable_cores()
        threads = threads or cores
        self.name, self._tier = "cpu", tier
        self.dtype, self.quantized = torch.bfloat16, quantized
        self.weight_bytes = 1 + 2 / QUANTIZATION_GROUP if quantized else 2
        self._weights = Arena(files, threads)
        self._packing = build.fingerprint(), quantized
        self._runtime = Runtime(tier, threads, max(cores, threads), busy_flags or busy_flags_path())
        self.forward_stream, self.schedule_stream, self.copy_stream = self._runtime.streams
        self._captured: list[Fields] | None = None

    @property
    def description(self) -> str:
        return f"{self.name}/{self._tier}"

    def call_among_kernels(self, function: Callable[[], object]) -> None:
        self._submit(self._runtime.encode_host_call(function))

    def pack(self, weight: Source, up: Source | None = None, into: Matrix | None = None) -> Matrix:
        library, (outputs, inputs), gated = self._runtime.library, weight.shape, up is not None
        check_packing(weight, up, into)
        sources, firsts = [weight] if up is None else [weight, up], range(0, outputs, _PACK_ROWS)
        if format := format_of(weight):
            data = into.data if into else reserve(panels.packed_bytes(format, outputs, inputs, gated))
            coded = [each for each in sources if isinstance(each, Quantized)]
            writers = [partial(panels.write_rows, data, coded, first, _PACK_ROWS) for first in firsts]
            self._weights.put(data, partial(self._name, *sources), writers)
            return Matrix(data, outputs, inputs, gated, format.rounds_inputs, format)
        layout = inputs, gated, self.quantized
        data = into.data if into else reserve(library.packed_bytes(outputs, *layout))

        def pack_rows(first: int) -> None:
            for is_up, source in enumerate(sources):
                part = self._rows(floats(source), first)
                library.pack(data.data_ptr(), part.data_ptr(), first, len(part), *layout, is_up)

        self._weights.put(data, partial(self._name, *sources), [partial(pack_rows, first) for first in firsts])
        return Matrix(data, outputs, *layout)

    def lay_out_factors(self, a: Tensor, b: Tensor) -> Tensor:
        return panels.of_factors(a, b)

    def release(self, tag: MemoryTag) -> None:
        super().release(tag)
        if tag == "weights":
            self._weights.release()

    def room_to_share(self) -> int:
        return self._weights.files.room() if self._weights.files else 0

    def finds_packed(self, weight: Callable[[], Source]) -> bool:
        return bool(self._weights.files and self._weights.files.has(self._name(weight())))

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        self._captured = []
        try:
            launch()
            return partial(self._submit, args.join(*self._captured))
        finally:
            self._captured = None

    def progress(self) -> int:
        return self._runtime.library.progress(self._runtime.handle)

    def shares_cores(self) -> bool:
        return self._runtime.library.shares_cores(self._runtime.handle)

    def threads_in_use(self) -> int:
        """How many threads the latest kernel was allowed, given the other workers that were busy."""
        return self._runtime.library.share(self._runtime.handle)

    def close(self) -> None:
        self._runtime.close()
        self._weights.close()

    def embed(self, out: Tensor, table: Matrix, batch: Batch) -> None:
        self._launch("embed", args.table(out, REAL, table.inputs), args.matrix(table), args.batch(batch))

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float, count: Tensor, add: bool = False) -> None:
        operands = table(out, REAL, x.shape[1]), table(x), array(weight, REAL, x.shape[1])
        self._launch("rms_norm", *operands, real(eps), array(count), integers(add))

    @in_pieces
    def linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Matrix,
        count: Tensor,
        bias: Tensor | None = None,
        add: bool = False,
        scale: float = 1.0,
        activation: Activation = SILU,
        delta: LowRank | None = None,
    ) -> None:
        operands = table(out, REAL, weight.outputs), table(x, REAL, weight.inputs), args.matrix(weight), array(count)
        products = weight.outputs * (1 + weight.gated)
        options = array(bias, REAL, products), integers(add), real(scale), args.activation(activation)
        self._launch("linear", *operands, *options, integers(0), args.low_rank(delta, products, weight.inputs))

    def add_low_rank(self, out: Tensor, x: Tensor, delta: LowRank, count: Tensor, scale: float = 1.0) -> None:
        inputs, width = ((table(x), array(None)), x.shape[1]) if x.dim() == 2 else ((table(None), array(x)), None)
        factors = args.low_rank(delta, out.shape[1], width)
        self._launch("add_low_rank", table(out), *inputs, factors, array(count), real(scale))

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        by: Tensor | float,
        count: Tensor,
        activation: Activation | None = None,
        soft_cap: float = 0.0,
        add: bool = False,
    ) -> None:
        width, by = out.shape[1], torch.as_tensor(by, dtype=REAL)
        factors = (table(by, REAL, width), array(None)) if by.dim() == 2 else (table(None), array(by, REAL, 1))
        options = integers(activation is not None, add), args.activation(activation or SILU), real(soft_cap)
        self._launch(
            "multiply", table(out), table(x, REAL, 1 if x.shape[1] == 1 else width), *factors, array(count), *options
        )

    def rotate_and_store(self, qkv: Tensor, layer: Attention, batch: Batch) -> None:
        heads = table(qkv, REAL, layer.qkv_width)
        self._launch("rotate_and_store", heads, args.attention(layer, batch.rows.page_size), args.batch(batch))

    def attend(self, out: Tensor, qkv: Tensor, layer: Attention, batch: Batch, outputs_only: bool = False) -> None:
        width = layer.heads * layer.head_dim
        operands = table(out, REAL, width), table(qkv[:, :width], REAL, width)
        pages = args.attention(layer, batch.rows.page_size)
        self._launch("attend", *operands, pages, args.batch(batch), integers(outputs_only))

    def recur(self, out: Tensor, x: Tensor, layer: Recurrence, batch: Batch) -> None:
        inputs = table(x, REAL, layer.channels + (1 + layer.delta_rule) * layer.heads)
        rows = table(batch.rows.states, INT), table(batch.rows.rolling, INT), integers(batch.rows.page_size)
        operands = table(out, REAL, layer.heads * layer.value_dim), inputs, args.recurrence(layer)
        self._launch("recur", *operands, args.spans(batch.spans), *rows)

    def group_norm(
        self, out: Tensor, x: Tensor, weight: Tensor, size: int, eps: float, count: Tensor, gates: Tensor | None = None
    ) -> None:
        if (width := x.shape[1]) % size or len(weight) not in (size, width):
            raise ValueError(f"{len(weight)} weights do not fit {width} columns in runs of {size}")
        operands = table(out, REAL, width), table(x), table(gates, REAL, width), array(weight, REAL)
        self._launch("group_norm", *operands, integers(size), real(eps), array(count))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, count: Tensor) -> None:
        vectors = array(weight, REAL, x.shape[1]), array(bias, REAL, x.shape[1])
        self._launch("layer_norm", table(x), *vectors, real(eps), array(count))

    def rotate(self, out: Tensor, x: Tensor, rotation: Tensor, batch: Batch, interleaved: bool) -> None:
        operands = args.heads(out, *x.shape[1:]), args.heads(x), table(rotation, REAL, x.shape[2])
        self._launch("rotate", *operands, args.batch(batch), integers(interleaved))

    def linear_by_head(self, out: Tensor, x: Tensor, weight: Matrix, count: Tensor) -> None:
        heads = x.shape[1]
        operands = args.heads(out, heads, weight.outputs // heads), args.heads(x, heads, weight.inputs)
        self._launch("linear_by_head", *operands, args.matrix(weight), array(count))

    def select_positions(self, queries: Tensor, weights: Tensor, keys: Tensor, layer: Latents, batch: Batch) -> None:
        operands = table(layer.selection, INT), args.heads(queries), table(weights, REAL, queries.shape[1])
        pages = table(keys, self.dtype, batch.rows.page_size * queries.shape[2])
        self._launch("select_positions", *operands, pages, args.batch(batch), integers(layer.first))

    def attend_latent(
        self, out: Tensor, queries: Tensor, layer: Latents, batch: Batch, outputs_only: bool = False
    ) -> None:
        pages = table(layer.kv, self.dtype, batch.rows.page_size * queries.shape[2])
        operands = args.heads(out, queries.shape[1]), args.heads(queries), pages
        options = table(layer.selection, INT), real(layer.scale), integers(layer.first, outputs_only)
        self._launch("attend_latent", *operands, args.batch(batch), *options)

    def gather(self, out: Tensor, x: Tensor, index: Tensor | None, count: Tensor) -> None:
        self._launch("gather", table(out, REAL, x.shape[1]), table(x), array(index), array(count))

    def scatter(self, out: Tensor, x: Tensor, index: Tensor, count: Tensor) -> None:
        self._launch("scatter", table(out, REAL, x.shape[1]), table(x), array(index), array(count))

    def spread(self, out: Tensor, x: Tensor, columns: Tensor, count: Tensor) -> None:
        self._launch("spread", table(out), table(x), array(columns, INT, x.shape[1]), array(count))

    def store_hidden(self, slots: Tensor, x: Tensor, batch: Batch) -> None:
        pages = table(slots, self.dtype, batch.rows.page_size * x.shape[1])
        self._launch("store_hidden", table(x), pages, args.batch(batch))

    def load_previous_hidden(self, out: Tensor, slots: Tensor, batch: Batch) -> None:
        pages = table(slots, self.dtype, batch.rows.page_size * out.shape[1])
        self._launch("load_previous_hidden", table(out), pages, args.batch(batch))

    def route(
        self, routing: Routing, logits: Tensor, normalise: bool, count: Tensor, scoring: Scoring = SOFTMAX
    ) -> None:
        scores, rules = table(logits, REAL, len(routing.counts)), args.scoring(scoring, len(routing.counts))
        self._launch("route", args.routing(routing), scores, integers(normalise), array(count), rules)

    def run_experts(
        self,
        out: Tensor,
        x: Tensor,
        experts: Mapping[int, tuple[Matrix, Matrix]],
        routing: Routing,
        spare: tuple[Tensor, Tensor],
        count: Tensor,
        activation: Activation = SILU,
        biases: tuple[Tensor, Tensor] | None = None,
        deltas: tuple[LowRank, LowRank] | None = None,
    ) -> None:
        width, inner, gated = x.shape[1], spare[1].shape[1], activation.gated
        operands = table(out, REAL, width), table(x), table(spare[1]), args.experts(experts, width, inner, gated)
        gate_up, down = biases or (None, None)
        options = table(gate_up, REAL, (1 + gated) * inner), table(down, REAL, width), args.activation(activation)
        first, second = deltas or (None, None)
        factors = args.low_rank(first, (1 + gated) * inner, width), args.low_rank(second, width, inner)
        self._launch("run_experts", *operands, args.routing(routing), array(count), *options, *factors)

    def combine(self, x: Tensor, expert_outputs: Tensor, routing: Routing, count: Tensor, add: bool = True) -> None:
        operands = table(x), table(expert_outputs, REAL, x.shape[1]), args.routing(routing)
        self._launch("combine", *operands, array(count), integers(add))

    def all_gather_columns(self, peers: Peers, x: Tensor, edges: Sequence[int], count: Tensor) -> None:
        if peers.board is None:
            super().all_gather_columns(peers, x, edges, count)
        else:
            self._all_gather(peers, x, torch.tensor(edges, dtype=INT), count)

    def all_gather_rows(self, peers: Peers, x: Tensor, edges: Tensor, per_token: int = 1) -> None:
        if peers.board is None:
            super().all_gather_rows(peers, x, edges, per_token)
        else:
            self._all_gather(peers, x, edges, None)

    def restrict(self, logits: Tensor, allowed: Tensor, outputs: Tensor, count: Tensor) -> None:
        bits = table(allowed, INT, -(-logits.shape[1] // 32))
        self._launch("restrict", table(logits), bits, array(outputs), array(count))

    def sample(self, out: Samples, logits: Tensor, batch: Batch, details: Details | None = None) -> None:
        inputs = table(logits), args.batch(batch), args.rows(batch.rows)
        self._launch("sample", args.samples(out), args.details(details), *inputs)

    def resolve(self, spans: Spans, futures: Futures) -> None:
        self._launch("resolve", args.spans(spans), args.futures(futures))

    def layout(self, batch: Batch) -> None:
        self._launch("layout", args.batch(batch), args.spans(batch.spans), table(batch.rows.tokens, INT))

    def publish(self, counts: Tensor, samples: Samples, batch: Batch, futures: Futures) -> None:
        state = args.spans(batch.spans), table(batch.rows.tokens, INT), args.futures(futures)
        self._launch("publish", table(counts, INT), args.samples(samples), *state)

    def stash(self, samples: Samples, batch: Batch, futures: Futures, narrow: bool, floor: float | None) -> None:
        state = args.spans(batch.spans), table(batch.rows.tokens, INT), args.futures(futures)
        self._launch("stash", args.samples(samples), *state, integers(narrow, floor is not None), real(floor or 0))

    def trim(self, spans: Spans) -> None:
        self._launch("trim", args.spans(spans))

    def lay_out_blocks(self, batch: Batch, last_positions: Tensor, mask_token: int, size: int, drafts: int) -> None:
        state = args.batch(batch), args.spans(batch.spans), table(batch.rows.tokens, INT), array(last_positions)
        self._launch("lay_out_blocks", *state, integers(mask_token, size, drafts, len(batch.output_index)))

    def stash_blocks(self, samples: Samples, batch: Batch, futures: Futures, drafts: int, floor: float | None) -> None:
        state = args.samples(samples), args.spans(batch.spans), table(batch.rows.tokens, INT), args.futures(futures)
        self._launch("stash_blocks", *state, integers(drafts, floor is not None), real(floor or 0))

    def learn_suffixes(self, memory: Suffixes, samples: Samples, batch: Batch, futures: Futures) -> None:
        state = args.batch(batch), args.rows(batch.rows), args.futures(futures)
        self._launch("learn_suffixes", args.suffixes(memory), args.samples(samples), *state)

    def draft_suffixes(self, memory: Suffixes, rows: Rows, spans: Spans, futures: Futures, most: int) -> None:
        state = args.rows(rows), args.spans(spans), args.futures(futures)
        self._launch("draft_suffixes", args.suffixes(memory), *state, integers(most))

    def _all_gather(self, peers: Peers, x: Tensor, edges: Tensor, count: Tensor | None) -> None:
        if trace := peers.trace:
            self.call_among_kernels(lambda: trace(int(edges[-1]) * (x.shape[1] if count is None else int(count))))
        polls = self._runtime.host_call(peers.check_on_others), integers(int(peers.poll_seconds * 1e9))
        board = table(peers.board), integers(peers.rank), *polls
        self._launch("all_gather", *board, table(x), table(edges[:, None], INT), array(count))

    def _rows(self, source: Tensor, first: int) -> Tensor:
        return source[first : first + _PACK_ROWS].to(self.dtype).contiguous()

    def _name(self, *sources: Source) -> str:
        """A digest of everything that the packed bytes depend on."""
        digest = xxhash.xxh3_128(repr((self._packing, sources[0].shape, format_of(sources[0]), len(sources))).encode())
        for source in sources:
            pieces: Iterable[Tensor]
            if isinstance(source, Quantized):
                pieces = (each for each in (*source.tables, source.order) if each is not None and each.numel())
            elif source.dtype == self.dtype and source.is_contiguous():
                pieces = [source]
            else:
                pieces = (self._rows(source, first) for first in range(0, len(source), _PACK_ROWS))
            for piece in pieces:
                digest.update(piece.contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _launch(self, kernel: str, *fields: Fields) -> None:
        self._submit(self._runtime.encode(kernel, *fields))

    def _submit(self, calls: Fields) -> None:
        if self._captured is None:
            self._runtime.streams[0].submit(calls)
        else:
            self._captured.append(calls)
