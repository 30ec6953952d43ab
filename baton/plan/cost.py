"""A cost model: what steps, transfers and the router take, in seconds. `baton profile` writes one as JSON."""

import json
import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import add, mul, sub
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, to_builtins

from baton.json_file import parse_struct
from baton.sim.layout import Batch, RouterCosts, Seconds
from engine.parts.cache_layout import STATE_BYTES, CacheLayout
from engine.parts.spec import ModelSpec
from engine.settings import Settings
from server.files import read_text

VERSION = 1  #: A cost model (`version`)
_PROJECTED_SHARE = 0.2  # of a DFlash head's weights, those that the context goes through

Rate = Annotated[float, Meta(ge=1, le=1e15)]
Count = Annotated[int, Meta(ge=1, le=1 << 60)]
Bytes = Annotated[int, Meta(ge=0, le=1 << 60)]
Curve = list[tuple[Count, Seconds]]  # straight lines from (0, 0) through these points, and on beyond the last


class Part(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Window(Part, frozen=True):
    positions: Count
    share: Annotated[float, Meta(ge=0, le=1)]  # of the layers
    pair_share: Annotated[float, Meta(ge=0, le=1)] | None = None  # of the arithmetic, if that differs


class Rolling(Part, frozen=True):
    """What goes into rolling pages: the windowed layers' share of `kv_bytes_per_token`, or recurrent state."""

    bytes_per_token: Bytes = 0
    state_bytes: Bytes = 0
    bytes_per_draft: Bytes = 0
    per_row: Seconds = 0.0  # to read and write a state

    def page_bytes(self, page_size: int) -> int:
        return self.bytes_per_token * page_size + self.state_bytes


class Size(NamedTuple):
    """All that the time of a pass through a network depends on."""

    tokens: int
    pooled_tokens: int
    outputs: int
    positions: float  # whose KV is read
    pairs: float  # of a token and a position that it attends to
    rows: int = 0


class Network(Part, frozen=True):
    """The target or the drafter, on one rank."""

    weight_bytes: Bytes
    kv_bytes_per_token: Bytes
    by_tokens: Curve
    by_outputs: Curve
    per_position: Seconds
    per_pair: Seconds
    by_pooled_tokens: Curve = []
    window: Window | None = None
    rolling: Rolling = Rolling()

    def __post_init__(self) -> None:
        if self.rolling.bytes_per_token > (self.kv_bytes_per_token if self.window else 0):
            raise ValueError("`rolling.bytes_per_token` needs a `window`, and is a part of `kv_bytes_per_token`")
        for name in ("by_tokens", "by_outputs", "by_pooled_tokens"):
            counts = [count for count, _ in getattr(self, name)]
            if counts != sorted(set(counts)):
                raise ValueError(f"the counts of `{name}` must rise")

    def seconds(self, size: Size) -> float:
        return (
            interpolate(self.by_tokens, size.tokens)
            + interpolate(self.by_pooled_tokens, size.pooled_tokens)
            + interpolate(self.by_outputs, size.outputs)
            + self.per_position * size.positions
            + self.per_pair * size.pairs
            + self.rolling.per_row * size.rows
        )


class Host(Part, frozen=True):
    """A worker's own Python."""

    per_step: Seconds
    per_row: Seconds
    shares_core: bool = False  # with the device, so overlap hides nothing


class Transfer(Part, frozen=True):
    copy_bytes_per_second: Rate  # into or out of the pool
    local_bytes_per_second: Rate  # between workers on one host
    encrypted_bytes_per_second: Rate  # over TCP, if the network is no limit
    latency: Seconds


class CostModel(Part, frozen=True):
    version: int
    estimate: bool  # from published figures, not measured
    hardware: str
    settings: dict[str, str | int | bool | None]  # those of `baton serve` that the costs hold for
    vocab_size: Count
    max_positions: Count
    memory_bytes: Count
    activation_bytes_per_token: Bytes
    target: Network
    host: Host
    transfer: Transfer
    router: RouterCosts
    drafter: Network | None = None
    most_drafts: Annotated[int, Meta(ge=0, le=16)] = 0  # when the length adapts
    scratch_bytes: Bytes = 0


class RankCosts(NamedTuple):
    """A cost model as the simulator's `Costs`."""

    model: CostModel

    def forward(self, batch: Batch) -> float:
        return self.model.target.seconds(forward_size(batch, self.model.target.window))

    def draft(self, batch: Batch) -> float:
        drafter, algorithm = self.model.drafter, self.model.settings.get("speculative_algorithm")
        return sum(map(drafter.seconds, draft_sizes(batch, drafter.window, algorithm))) if drafter else 0.0

    def host(self, batch: Batch) -> float:
        return self.model.host.per_step + self.model.host.per_row * len(batch.lengths)

    def copy(self, size: int) -> float:
        return size / self.model.transfer.copy_bytes_per_second


def costed_settings(settings: Settings) -> dict[str, str | int | bool | None]:
    """Those that change what a step costs."""
    names = ["model_path", "device", "quantization", "threads", "disable_graph", "tp_size"]
    names += ["speculative_algorithm", "speculative_draft_model_path", "enable_multi_layer_eagle"]
    dtype = "bfloat16" if settings.compute.dtype == "auto" else settings.compute.dtype
    pooling = {"enable_dp_attention": settings.parallel.pools_tokens} | (
        {"dp_size": settings.parallel.dp_size} if settings.parallel.pools_tokens else {}
    )
    return {name: settings.flat()[name] for name in names} | pooling | {"dtype": dtype}


def window_of(config: ModelSpec) -> Window | None:
    caches = [part.cache for part in config.parts]
    if scans := [each.scan for each in caches if each.scan]:  # past the top k, only the scans grow
        reads = sum(each.read for each in scans) / sum(each.read for each in caches)
        products = sum(each.products for each in scans) / sum(each.products for each in caches)
        return Window(scans[0].top_k, 1 - reads, 1 - products)
    windowed = [each for each in caches if each.window]
    if not windowed:
        return None
    share = sum(each.read for each in windowed) / sum(each.read for each in caches)
    return Window(max(each.window for each in windowed), share)


def rolling_of(layout: CacheLayout, number_bytes: int, per_row: float = 0.0) -> Rolling:
    state, per_draft = STATE_BYTES * layout.state, STATE_BYTES * layout.row_numbers
    return Rolling(number_bytes * layout.window_width, state, per_draft, per_row)


def format_costs(costs: CostModel) -> str:
    text = json.dumps(to_builtins(costs), indent=2)
    return re.sub(r"\[\s+(\d+),\s+([\d.e+-]+)\s+\]", r"[\1, \2]", text) + "\n"  # a line for each point of a curve


def read_costs(path: Path) -> CostModel:
    return parse_struct(CostModel, VERSION, read_text(path), path)


def interpolate(curve: Curve, count: float) -> float:
    if not curve:
        return 0.0
    index = min(bisect_left(curve, (count,)), len(curve) - 1)
    (low, low_seconds), (high, high_seconds) = curve[index - 1] if index else (0, 0.0), curve[index]
    seconds = low_seconds + (high_seconds - low_seconds) * (count - low) / (high - low)
    return max(seconds, high_seconds) if count > high else seconds


def forward_size(batch: Batch, window: Window | None) -> Size:
    attention = _attention(batch.starts, batch.lengths, window)
    return Size(sum(batch.lengths), batch.pooled_tokens, batch.outputs, *attention, len(batch.lengths))


def draft_sizes(batch: Batch, window: Window | None, algorithm: object = None) -> Iterator[Size]:
    """Unless it rests, a drafter catches up with the target in one pass. Each further draft is a pass of its own."""
    rows = min(batch.outputs, len(batch.lengths)) if batch.draft_steps else 0
    if algorithm == "DFLASH":  # one pass over all the blocks, and projections for the step's tokens, which never rest
        block = batch.draft_steps + 1
        tokens = rows * block + math.ceil(_PROJECTED_SHARE * sum(batch.lengths))
        yield Size(tokens, tokens, rows * batch.draft_steps, *_attention(batch.starts[:rows], [block] * rows, window))
        return
    if batch.drafter_rests:
        return
    lags = batch.lags or [0] * len(batch.lengths)
    starts, lengths = list(map(sub, batch.starts, lags)), list(map(add, batch.lengths, lags))
    yield Size(sum(lengths), sum(lengths), rows, *_attention(starts, lengths, window), len(lengths))
    if rows and batch.draft_steps > 1:
        further = Size(rows, rows, rows, *_attention(batch.starts[:rows], [1] * rows, window))
        yield from [further] * (batch.draft_steps - 1)


def _attention(starts: Sequence[int], lengths: Sequence[int], window: Window | None) -> tuple[float, float]:
    tokens = sum(lengths)
    positions: float = sum(starts) + tokens
    pairs = sum(map(mul, starts, lengths)) + (sum(map(mul, lengths, lengths)) + tokens) / 2
    if window:
        pair_share = window.share if window.pair_share is None else window.pair_share
        for start, length in zip(starts, lengths, strict=True):
            # How many positions are out of sight of the row's first token, and of its last.
            first, last = (max(0, start + offset - window.positions) for offset in (1, length))
            positions -= window.share * first
            pairs -= pair_share * (first + last) * (last - first + 1) / 2
    return positions, pairs
