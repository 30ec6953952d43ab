"""What a device offers. `engine/device/reference` defines what each kernel computes.

A kernel's result for a row never depends on the other rows, on how many there are, or on the thread count.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from engine.activation import SILU, Activation
from engine.device.buffers import (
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
from engine.device.low_rank import LowRank
from engine.device.quantized import Source, format_of
from engine.formats import Format
from engine.machine.memory import MemoryTag

QUANTIZATION_GROUP = 32  # neighbouring inputs that share a scale, in a row of weights or of activations
KernelTime = tuple[str, int, int]  # its name, and its start and end as `time.monotonic_ns`


class Event(ABC):
    """A point in a stream."""

    @abstractmethod
    def wait(self, timeout: float | None = None) -> bool:
        """Block the host until the stream gets here. False if `timeout` seconds passed first."""

    @abstractmethod
    def seconds_since(self, earlier: Self) -> float:
        """The time between two events that have both happened."""


class Stream(ABC):
    """A queue of work, run in order beside the host. The caller keeps tensors alive until their work is done."""

    @abstractmethod
    def record(self) -> Event: ...

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Hold back later work on this stream until `event`. The host does not block."""

    @abstractmethod
    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copy between contiguous tensors of one dtype and size, on the host or the device."""

    def prepare_copies(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        """For (target, source) pairs that every step copies. The result queues them, as cheaply as the stream can."""

        def queue() -> None:
            for target, source in pairs:
                self.copy(target, source)

        return queue

    def download_rows(self, matrix: Tensor, rows: Sequence[int]) -> Tensor:
        """Some rows of a device matrix, on the host. They are there once a later event has happened."""
        target = torch.empty((len(rows), matrix.shape[1]), dtype=matrix.dtype)
        for index, row in enumerate(rows):
            self.copy(target[index], matrix[row])
        return target

    def upload_rows(self, matrix: Tensor, rows: Sequence[int], source: Tensor) -> None:
        for index, row in enumerate(rows):
            self.copy(matrix[row], source[index])

    def read_clock(self) -> tuple[Event, int]:
        """An event that has happened, and when, as `time.monotonic_ns`. It waits for the stream's work."""
        (event := self.record()).wait()
        return event, time.monotonic_ns()

    def take_kernel_times(self) -> list[KernelTime]:
        """The kernels that have finished since the last call, if the device can time them. The first call starts it."""
        return []


class Peers(Protocol):
    rank: int
    board: Tensor | None  # host memory that all ranks map, if they can: a row of zeros for each, for the device's use
    poll_seconds: float
    trace: Callable[[int], None] | None  # if set, it is told the size of each exchange at the board

    def all_gather(self, parts: Sequence[Tensor]) -> None:
        """Each rank has filled the part of its own number. Afterwards all have all."""

    def check_on_others(self) -> None:
        """For each `poll_seconds` of a wait at the board. Raises if that wait can never end."""


@dataclass(frozen=True)
class Matrix:
    """A weight matrix in the device's own layout."""

    data: Tensor
    outputs: int
    inputs: int
    gated: bool = False  # it holds a gate and an up projection, each of `outputs` rows
    quantized: bool = False  # what it multiplies is rounded to int8; without a format, it is in int8 itself
    format: Format | None = None  # if it was packed from a Quantized
    pieces: tuple["Matrix", ...] = ()  # if its rows differ in format, each run of them; only `linear` takes that


def in_pieces(linear: Callable[..., None]) -> Callable[..., None]:
    """Makes a device's `linear` run once for each of a matrix's pieces."""

    def run(
        device: "Device",
        out: Tensor,
        x: Tensor,
        weight: Matrix,
        count: Tensor,
        bias: Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        if not weight.pieces:
            linear(device, out, x, weight, count, bias, *args, **options)
        edges = accumulate((piece.outputs for piece in weight.pieces), initial=0)
        for piece, own in zip(weight.pieces, starmap(slice, pairwise(edges)), strict=True):
            linear(device, out[:, own], x, piece, count, None if bias is None else bias[own], *args, **options)

    return run


def check_packing(weight: Source, up: Source | None, into: Matrix | None) -> None:
    """Raises ValueError unless `Device.pack` can take these."""
    shape, format = tuple(weight.shape), format_of(weight)
    if up is not None and (tuple(up.shape), format_of(up)) != (shape, format):
        raise ValueError(f"a gate of shape {shape} cannot pair with {tuple(up.shape)}, or with another format")
    if into and (into.outputs, into.inputs, into.gated, into.format) != (*shape, up is not None, format):
        raise ValueError(f"a matrix of shape {shape} cannot replace {(into.outputs, into.inputs)}, or another format")


class Device(ABC):
    """Kernels go to the forward stream, or into the graph being captured.

    Activations are matrices of float32 or `input_dtype`, and may be column slices of a wider one. `count` is a
    one-element tensor that says how many of their rows are live; a kernel leaves the others alone, and with none it
    does nothing.
    """

    name: str  # its kind, and whatever else decides how it rounds: replies are the same wherever this is
    dtype: torch.dtype  # of weight matrices and pages
    input_dtype = torch.float32  # of activations that only matrices read; the device would round them to it anyway
    quantized = False  # it packs matrices of floats in int8
    quantization: str | None = None  # unless it does, what the loader rounds them to
    weight_bytes: float = 2  # of memory for each number in a packed matrix
    splits_exactly = True  # an output's bits do not depend on which other outputs its matrix has
    own_memory: tuple[int, int] | None = None  # unless it computes in the host's: bytes, and the ranks that share them
    can_release = True
    forward_stream: Stream
    schedule_stream: Stream
    copy_stream: Stream

    @property
    def description(self) -> str:
        """Its name, with what decides only its speed."""
        return self.name

    @property
    def number_format(self) -> str:
        rounding = "int8" if self.quantized else self.quantization
        return str(self.dtype).removeprefix("torch.") + (f" with {rounding} weights" if rounding else "")

    def number_bytes(self, format: Format | None) -> float:
        """Of memory for each number in a matrix that was packed from this format, or from floats."""
        return format.number_bytes if format else self.weight_bytes

    # Runtime

    def reserve(self, size: int) -> None:  # noqa: B027
        """About this many bytes will be asked for. Raises LaunchError if it knows that they are not there."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Device memory. In host memory, a large buffer costs nothing until it is written."""

    @abstractmethod
    def pack(self, weight: Source, up: Source | None = None, into: Matrix | None = None) -> Matrix:
        """Take an [outputs, inputs] matrix, quantized or not. With `up`, `weight` is the gate of a gated pair.

        It takes the addresses of `into`, a matrix like it that no queued kernel reads, so graphs stay valid.
        """

    def lay_out_factors(self, a: Tensor, b: Tensor) -> Tensor:
        """An adapter's padded [rank, inputs] and [outputs, rank] in `dtype`, as one vector on the host."""
        return torch.cat([a.flatten(), b.flatten()])

    @abstractmethod
    def releasable(self, tag: MemoryTag, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Like `zeros`, for `release` to free. Every matrix from `pack` is among the weights too."""

    @abstractmethod
    def release(self, tag: MemoryTag) -> None:
        """Free the memory, and keep its addresses. Nothing may touch it from now until `resume`."""

    def resume(self, tag: MemoryTag) -> None:  # noqa: B027
        """Its contents are lost, but are finite numbers. Raises LaunchError if there is no room."""

    def room_to_share(self) -> int:
        """How many more bytes of matrices it can pack where the host's other workers find them."""
        return 0

    def finds_packed(self, weight: Callable[[], Source]) -> bool:
        """Whether another worker holds this matrix already, so that packing it takes no memory."""
        return False

    @abstractmethod
    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        """Record the kernels that `launch` issues, without running them. The result replays them.

        It must have been through `prepare`, or another that issues the same kernels.
        """

    def prepare(self, launch: Callable[[], object]) -> None:  # noqa: B027
        """Compile the kernels that `launch` issues, if they need it, so that no step has to. None of them runs."""

    def limit_rows(self, most: int) -> None:  # noqa: B027
        """No kernel will meet more tokens or spans than this. Call it before `prepare` and `capture`."""

    def expect(self, rows: int) -> None:  # noqa: B027
        """Until the next call, kernels meet at most this many tokens or spans. Peers in a collective must agree."""

    def connect(self, store: Any, rank: int, ranks: int) -> None:  # noqa: B027
        """Meet the other ranks through a torch.distributed store, if the device has collectives of its own."""

    def shares_cores(self) -> bool:
        """Whether another worker is computing now on cores that this one would take from it."""
        return False

    @abstractmethod
    def progress(self) -> int:
        """A number that grows whenever a kernel finishes."""

    @abstractmethod
    def close(self) -> None:
        """Finish queued work and end the device's threads."""

    # The model

    @abstractmethod
    def embed(self, out: Tensor, table: Matrix, batch: Batch) -> None: ...

    @abstractmethod
    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float, count: Tensor, add: bool = False) -> None:
        """With `add`, out += the result. `out` may be `x`."""

    @abstractmethod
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
        """out = scale * (x @ weight.T + bias). With `add`, out += that.

        For a gated matrix it is scale * activation(gate, up), and `bias` holds the gates' and then the ups'.
        An activation that is not gated applies to a matrix that is not.
        A `delta` is added before the bias, and is laid out like it. A matrix in pieces takes none.
        """

    @abstractmethod
    def add_low_rank(self, out: Tensor, x: Tensor, delta: LowRank, count: Tensor, scale: float = 1.0) -> None:
        """out += scale * B (A x), in each segment. For an embedding, `x` is the token ids."""

    @abstractmethod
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
        """out = x * by, or activation(x, by); `by` is one number, or a matrix like `out`. `out` may be either.

        `x` may have one column, which stands for all.
        A `soft_cap` turns each result y into soft_cap * tanh(y / soft_cap). With `add`, out += that.
        """

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, layer: Attention, batch: Batch) -> None:
        """Normalise and rotate the queries in place, and write the layer's own keys and values to their pages."""

    @abstractmethod
    def attend(self, out: Tensor, qkv: Tensor, layer: Attention, batch: Batch, outputs_only: bool = False) -> None:
        """Causal attention over the pages. With `outputs_only`, `out` gets one row per output, not per token."""

    @abstractmethod
    def recur(self, out: Tensor, x: Tensor, layer: Recurrence, batch: Batch) -> None:
        """Take each span's state through its tokens, one at a time. It may overwrite `x`.

        Drafts stay out of the row's slot: its next span replays those that were accepted. Like KV, a snapshot is
        written by the span that computes its page's last position.
        """

    @abstractmethod
    def group_norm(
        self, out: Tensor, x: Tensor, weight: Tensor, size: int, eps: float, count: Tensor, gates: Tensor | None = None
    ) -> None:
        """The RMS norm of each run of `size` columns, times silu(gates). `weight` is for one run, or for all."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, count: Tensor) -> None:
        """In place."""

    @abstractmethod
    def rotate(self, out: Tensor, x: Tensor, rotation: Tensor, batch: Batch, interleaved: bool) -> None:
        """Both are [tokens, heads, n], and `out` may be `x`. Pairs are neighbours if `interleaved`, or n / 2 apart."""

    @abstractmethod
    def linear_by_head(self, out: Tensor, x: Tensor, weight: Matrix, count: Tensor) -> None:
        """Both are [rows, heads, numbers] of `input_dtype`. Each head has its own equal run of the matrix's outputs."""

    @abstractmethod
    def select_positions(self, queries: Tensor, weights: Tensor, keys: Tensor, layer: Latents, batch: Batch) -> None:
        """Fill `layer.selection`. A position ranks by the sum over heads of weights[token, head] * relu(query . key).

        Of equals the first ranks highest, and NaN ranks lowest. `keys` are as `store_hidden` writes them.
        """

    @abstractmethod
    def attend_latent(
        self, out: Tensor, queries: Tensor, layer: Latents, batch: Batch, outputs_only: bool = False
    ) -> None:
        """Like `attend`. `queries` is [tokens, heads, a key's width], and `out` [rows, heads, a value's width]."""

    @abstractmethod
    def gather(self, out: Tensor, x: Tensor, index: Tensor | None, count: Tensor) -> None:
        """out[i] = x[index[i]], or x[i] without an index."""

    @abstractmethod
    def scatter(self, out: Tensor, x: Tensor, index: Tensor, count: Tensor) -> None:
        """out[index[i]] = x[i], in order: of equal indices, the last wins."""

    @abstractmethod
    def spread(self, out: Tensor, x: Tensor, columns: Tensor, count: Tensor) -> None:
        """out[i, columns[j]] = x[i, j]. Other columns keep their values."""

    @abstractmethod
    def store_hidden(self, slots: Tensor, x: Tensor, batch: Batch) -> None:
        """Write each token's vector to its slot. `slots` is [pages, page_size * width], like `Attention.kv`."""

    @abstractmethod
    def load_previous_hidden(self, out: Tensor, slots: Tensor, batch: Batch) -> None:
        """Read the vector of the position before each token; zeros for position 0."""

    @abstractmethod
    def route(
        self, routing: Routing, logits: Tensor, normalise: bool, count: Tensor, scoring: Scoring = SOFTMAX
    ) -> None:
        """Choose each token's experts, those that rank highest. `normalise` makes their weights sum to 1."""

    @abstractmethod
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
        """Fill the slots of `experts`, each an inner matrix and a down one. `spare` has room for the results of both.

        `biases` are those of the same two matrices, with a row for each of `experts`, in its order. So are `deltas`,
        whose slots are the tokens'.
        """

    @abstractmethod
    def combine(self, x: Tensor, expert_outputs: Tensor, routing: Routing, count: Tensor, add: bool = True) -> None:
        """x += the weighted sum of each token's slots, taken in expert order. Without `add`, x = that."""

    # Collectives. They run even when no row is live.

    @abstractmethod
    def all_gather_columns(self, peers: Peers, x: Tensor, edges: Sequence[int], count: Tensor) -> None:
        """Rank r has the columns from edges[r] to edges[r + 1]. Afterwards all ranks have all."""

    @abstractmethod
    def all_gather_rows(self, peers: Peers, x: Tensor, edges: Tensor, per_token: int = 1) -> None:
        """The same for rows, with the edges in device memory. `x` has up to `per_token` rows for each token."""

    # Sampling

    @abstractmethod
    def restrict(self, logits: Tensor, allowed: Tensor, outputs: Tensor, count: Tensor) -> None:
        """Set logits[outputs[i], t] to -inf unless bit t % 32 of allowed[i, t // 32] is set."""

    @abstractmethod
    def sample(self, out: Samples, logits: Tensor, batch: Batch, details: Details | None = None) -> None:
        """Choose the token after each output, or score it if it belongs to the prompt. Leaves `logits` as they are.

        A mask is the tokens with a finite score that survive truncation, or the chosen one alone at temperature 0.
        """

    # The step's bookkeeping

    @abstractmethod
    def resolve(self, spans: Spans, futures: Futures) -> None:
        """Fill in the spans that begin where an earlier step ended."""

    @abstractmethod
    def layout(self, batch: Batch) -> None:
        """Lay `batch.spans` out as tokens and outputs."""

    @abstractmethod
    def publish(self, counts: Tensor, samples: Samples, batch: Batch, futures: Futures) -> None:
        """Accept drafts that equal the samples. `counts[i]` gets span i's outputs and its new tokens."""

    @abstractmethod
    def stash(self, samples: Samples, batch: Batch, futures: Futures, narrow: bool, floor: float | None) -> None:
        """Append each span's picked token to its row, and leave the spans ready for a drafter's next pass.

        That pass takes in the span's LAG, or with `narrow` covers the new token alone. With a `floor`, a span whose
        drafts' summed logprob has fallen below it drafts no further.
        """

    @abstractmethod
    def trim(self, spans: Spans) -> None:
        """Take the token just stashed out of each span again, and its output with it. It stays in its row."""

    @abstractmethod
    def lay_out_blocks(self, batch: Batch, last_positions: Tensor, mask_token: int, size: int, drafts: int) -> None:
        """Lay out a block of `size` tokens for each span that samples: the token just stashed, then masks.

        A block's first `drafts` tokens are outputs, and `last_positions` gets its last position for every token. A span
        gets no block once the outputs are used up. PICK becomes its first output, or -1.
        """

    @abstractmethod
    def stash_blocks(self, samples: Samples, batch: Batch, futures: Futures, drafts: int, floor: float | None) -> None:
        """Put each block's samples in its row, up to the one that takes their summed logprob below `floor`."""

    @abstractmethod
    def learn_suffixes(self, memory: Suffixes, samples: Samples, batch: Batch, futures: Futures) -> None:
        """After `publish`, enter each new token's top logprobs under the runs of tokens before it, in order."""

    @abstractmethod
    def draft_suffixes(self, memory: Suffixes, rows: Rows, spans: Spans, futures: Futures, most: int) -> None:
        """After `stash`, draft from `memory` and the row's own text, while all drafts together are likely enough."""
