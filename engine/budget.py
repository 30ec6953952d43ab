"""How an engine's `Limits` follow from the settings and the memory at hand.

It needs no torch, so that the simulator sizes its engines by the same rules.
"""

from dataclasses import dataclass, replace
from math import ceil

from engine.errors import LaunchError
from engine.limits import GIB, MOST_ADAPTER_BYTES, Limits
from engine.parts.latent import LatentAttention
from engine.parts.part import Buffer, residual
from engine.parts.spec import ModelSpec
from engine.settings import ParallelSettings, Settings, SpeculationSettings

SHORTEST_GPU_CONTEXT = 4096  # a shorter one must be asked for
_REAL_BYTES = 4
_CUDA_SAMPLER_ROWS = 3  # gaps, ids, and `Details`, which a GPU cannot allocate lazily
_CUDA_OUTPUT_BYTES = 128 << 10  # a hidden state, the sampler's lanes, probes and top logprobs
_CUDA_LATENT_BYTES, _CUDA_INDEXER_BYTES = 256 << 20, 64 << 20  # partial sums, and the ranks of positions
ROTATION_WIDTH = 128  # numbers for each position, in the tables of most models
# Memory is divided between KV pages and rolling pages as requests of this length would divide it.
_TYPICAL_TOKENS = 4096
_SHORT_SHARE = 0.9  # of the requests that would fit if no window were freed, however short they are
_TOKENS_PER_STATE = 64  # of --max-total-tokens, for each recurrent state that comes with them
_NAME_BYTES = 256  # that the host spends on a cached page, which is all it costs if every layer is windowed


@dataclass(frozen=True)
class Footprint:
    """Bytes that the models take."""

    weights: int
    per_page_token: int
    per_step_token: int  # `step_token_bytes`
    per_output: int  # `output_bytes`
    on_gpu: bool = False
    rotation_width: int = ROTATION_WIDTH
    per_rolling_page: int = 0
    window: int = 0  # as in `Limits`
    per_draft: int = 0  # of each row
    scratch: int = 0  # `scratch_bytes`
    per_adapter: int = 0  # of the highest rank, on every matrix

    def of_pages(self, limits: Limits) -> int:
        return limits.pages * limits.page_size * self.per_page_token + limits.rolling_pages * self.per_rolling_page

    def without_pages(self, limits: Limits, speculation: SpeculationSettings) -> int:
        steps = limits.pass_tokens * self.per_step_token + limits.outputs * self.per_output
        tables = _table_bytes(limits, speculation, self.rotation_width, 2 if self.per_rolling_page else 1)
        drafting = limits.rows * limits.drafts * self.per_draft + suffix_bytes(speculation)
        return self.weights + self.scratch + steps + drafting + self.on_gpu * tables


def step_token_bytes(config: ModelSpec, settings: Settings, on_gpu: bool) -> int:
    """Of activations, for each token that a step may hold."""
    parallel, speculation = settings.parallel, settings.speculation
    real, rounded = _REAL_BYTES, 2 if on_gpu and settings.compute.dtype != "float32" else _REAL_BYTES
    hidden, ranks = config.hidden_size, parallel.group_size
    pooled, heads_split = (ranks, 1) if parallel.pools_tokens else (1, ranks)

    def size(buffer: Buffer) -> int:
        numbers = buffer.rows * buffer.width // (heads_split if buffer.split else 1)
        return numbers * (rounded if buffer.rounded else real)

    buffers = {residual(hidden), *(each for part in config.parts for each in part.buffers())}
    own = sum(size(each) * (pooled if each.pooled else 1) for each in buffers if on_gpu or not each.in_gpu_kernel)
    own += real * hidden * pooled * parallel.pools_tokens
    # A GPU's ranks exchange columns through a second buffer, and rows in place.
    divided = [part for part in config.parts if part.axis == "mlp" or not parallel.pools_tokens]
    gathered = {each for part in divided for each in part.gathered()}
    shares = sum(size(each) for each in gathered if not each.by_rows)
    # A head also holds three of the target's hidden states and a pair of its own, each again rounded.
    head = (real * 6 + rounded * 5) * hidden * (_models(speculation) - 1)
    return _models(speculation) * own + head + (shares * pooled if on_gpu and ranks > 1 else 0)


def output_bytes(vocab_size: int, speculation: SpeculationSettings, on_gpu: bool) -> int:
    """Of logits and the sampler's scratch, for each output that a step may have."""
    sampler = _REAL_BYTES * _CUDA_SAMPLER_ROWS * vocab_size + vocab_size // 4 + _CUDA_OUTPUT_BYTES
    return _REAL_BYTES * _models(speculation) * vocab_size + on_gpu * sampler


def scratch_bytes(config: ModelSpec, on_gpu: bool) -> int:
    """Of a fixed size, that this model's kernels take beyond what any model's do."""
    latent = [part for part in config.parts if isinstance(part, LatentAttention)]
    return on_gpu * max((_CUDA_LATENT_BYTES + _CUDA_INDEXER_BYTES * bool(part.indexer) for part in latent), default=0)


def suffix_bytes(speculation: SpeculationSettings) -> int:
    """Of what the suffix drafter remembers."""
    return speculation.speculative_cache_megabytes * 10**6 if speculation.drafts_from_text else 0


def _table_bytes(limits: Limits, speculation: SpeculationSettings, rotation_width: int, block_tables: int) -> int:
    """Of the rows' tokens and pages, and of rotations. A host backs only the part of a row that is used."""
    per_row = limits.row_length + block_tables * limits.pages_for(limits.row_length)
    return _REAL_BYTES * (limits.rows * per_row + _models(speculation) * limits.row_length * rotation_width)


def _models(speculation: SpeculationSettings) -> int:
    """A drafter's activations are taken to be as wide as its target's."""
    return 2 if speculation.speculative_draft_model_path or speculation.drafts_from_target else 1


def host_memory(parallel: ParallelSettings, free: int) -> tuple[int, int]:
    """The bytes of a host that has `free`, and how many ranks share them."""
    return int(parallel.host_memory * GIB) if parallel.host_memory else free, parallel.workers_per_host


def weight_sharers(parallel: ParallelSettings) -> int:
    """How many ranks answer for one copy of the weights, on a device that shares them."""
    return parallel.weight_sharers or (parallel.workers_per_host if parallel.group_size == 1 else 1)


def fit_limits(
    settings: Settings, model_positions: int, drafts: int, footprint: Footprint, memory: int, sharers: int
) -> Limits:
    """`memory` is what `sharers` ranks have between them, on their host or their GPU."""
    if (settings.model.context_length or 0) > model_positions:
        raise LaunchError(
            f"--context-length {settings.model.context_length} is more than the model's {model_positions}"
        )
    wanted = Limits(
        context_length=settings.model.context_length or model_positions,
        pages=0,
        page_size=settings.cache.page_size,
        rows=settings.schedule.max_running_requests,
        step_tokens=settings.schedule.chunked_prefill_size,
        drafts=drafts,
        window=footprint.window,
    )
    share = memory // sharers
    fixed = footprint.without_pages(wanted, settings.speculation)
    allowed = int(share * settings.cache.mem_fraction_static)
    wanted, for_adapters = _with_adapters(wanted, settings, footprint, allowed - fixed, share - allowed)
    fixed += for_adapters
    budget = allowed - fixed
    if tokens := settings.cache.max_total_tokens:  # they may pass the fraction, and rolling pages half of what is left
        allowed, budget = share, max(budget, (share - fixed + tokens * footprint.per_page_token) // 2)
    pages, rolling = _divide(budget, wanted, footprint, settings)
    wanted = replace(wanted, pages=pages, rolling_pages=rolling)
    if fixed + (cached := footprint.of_pages(wanted)) > allowed:
        raise LaunchError(
            f"not enough memory: a worker needs {fixed / GIB:.2f} GiB for the model and {cached / GIB:.2f}"
            f" GiB for KV, and may take {allowed / GIB:.2f} of the {memory / GIB:.2f} GiB free for"
            f" {sharers} worker(s); see --mem-fraction-static, --max-total-tokens, --prefill-workers"
            + ", --chunked-prefill-size" * footprint.on_gpu
            + ", --speculative-cache-megabytes" * settings.speculation.drafts_from_text
        )
    held = pages * wanted.page_size - wanted.slack
    least = (
        min(model_positions, SHORTEST_GPU_CONTEXT) if footprint.on_gpu and not settings.cache.max_total_tokens else 2
    )
    if held < (needed := settings.model.context_length or least):
        raise LaunchError(
            f"the KV pool has {pages * wanted.page_size} tokens, but one request needs"
            f" {needed + wanted.slack}; see --max-total-tokens and --context-length"
        )
    limits = replace(wanted, context_length=min(wanted.context_length, held))
    if rolling and rolling < limits.rolling_per_row:
        raise LaunchError(f"--max-rolling-pages is {rolling}, but one request needs {limits.rolling_per_row}")
    return limits


def _with_adapters(
    limits: Limits, settings: Settings, footprint: Footprint, left: int, spare: int
) -> tuple[Limits, int]:
    """Also gives the bytes that their slots take of what is `left` for pages.

    Unless they are reserved, slots lie in the `spare` memory beyond the fraction. A host backs them as they are filled.
    """
    lora, parallel = settings.lora, settings.parallel
    if footprint.on_gpu and not lora.reserves:
        return limits, 0
    slots = lora.max_loras_per_batch * (parallel.group_size if parallel.pools_tokens else 1)
    room = max(left // 4 if lora.reserves else spare // 2, 0)
    size = min(footprint.per_adapter, room // slots, MOST_ADAPTER_BYTES)
    limits = replace(limits, adapters=lora.max_loras_per_batch, adapter_rank=lora.max_lora_rank, adapter_bytes=size)
    return replace(limits, reserves_adapters=lora.reserves), slots * size * lora.reserves


def _divide(budget: int, limits: Limits, footprint: Footprint, settings: Settings) -> tuple[int, int]:
    """KV pages and rolling pages for `budget` bytes. They exceed it if the settings or the shortest request do."""
    cache, rolling_bytes = settings.cache, footprint.per_rolling_page
    page_bytes = footprint.per_page_token * limits.page_size or _NAME_BYTES

    def pages_in(size: int, each: int) -> int:
        if cache.max_total_tokens:
            return cache.max_total_tokens // limits.page_size
        most = limits.rows * limits.pages_for(limits.row_length)
        return max(min(size // each, most), limits.pages_for(2 + limits.slack))

    if not rolling_bytes:
        return pages_in(budget, page_bytes), 0
    if cache.max_rolling_pages:
        return pages_in(budget - cache.max_rolling_pages * rolling_bytes, page_bytes), cache.max_rolling_pages
    least, typical = limits.rolling_per_row, limits.pages_for(min(_TYPICAL_TOKENS, limits.row_length))
    even = pages_in(budget, page_bytes + rolling_bytes)
    if limits.window and even <= least:  # no request outgrows its window
        return even, even
    rolling = budget * least // (typical * page_bytes + least * rolling_bytes)
    if limits.window:  # a request within its window needs a rolling page for each KV page
        rolling = max(rolling, min(ceil(_SHORT_SHARE * even), limits.rows * least))
    if settings.model.context_length:  # it was asked for, so it comes first
        rolling = min(rolling, (budget - limits.pages_for(limits.row_length) * page_bytes) // rolling_bytes)
    # As many again as the rows hold are for the conversations that are between two turns.
    most = 2 * limits.rows * least + (limits.chunk_pages if limits.window else 0)
    if limits.window:  # each needs a KV page of its name
        most = min(most, even)
    elif cache.max_total_tokens:
        most = min(most, cache.max_total_tokens // _TOKENS_PER_STATE)
    pages = pages_in(budget - max(least, min(rolling, most)) * rolling_bytes, page_bytes)
    return pages, max(least, min((budget - pages * page_bytes) // rolling_bytes, most))
