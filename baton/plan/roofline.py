"""A cost model for a card that is not at hand: each part of a step is bound by its bytes or by its arithmetic."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from baton.plan.cost import VERSION, CostModel, Curve, Host, Network, Transfer, costed_settings, rolling_of, window_of
from baton.plan.published import KNOWN_SHAPES, known_shape
from baton.sim.layout import RouterCosts
from engine.budget import scratch_bytes, step_token_bytes
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.formats import rounded_format
from engine.parts.cache_layout import STATE_BYTES, cache_layout
from engine.parts.feed_forward import FeedForward
from engine.parts.mlp import Mlp
from engine.parts.part import Axis, Weight
from engine.parts.spec import ModelSpec
from engine.schedule.draft_length import MOST_ADAPTIVE_STEPS, MOST_STEPS, most_suffix_steps
from engine.settings import Settings, SpeculationSettings
from engine.weights.files import model_folder


class Card(NamedTuple):
    name: str
    memory_gb: float
    bandwidth_gb_s: float
    tflops: float  # bfloat16, without sparsity
    interconnect_gb_s: float  # to the other cards of a worker, in one direction


CARDS = {
    "a10": Card("A10", 24, 600, 125, 32),
    "a100-40gb": Card("A100 SXM 40 GB", 40, 1555, 312, 300),
    "a100": Card("A100 SXM 80 GB", 80, 2039, 312, 300),
    "l4": Card("L4", 24, 300, 121, 32),
    "l40s": Card("L40S", 48, 864, 362, 32),
    "h100": Card("H100 SXM", 80, 3350, 989, 450),
    "h200": Card("H200 SXM", 141, 4800, 989, 450),
    "b200": Card("B200", 192, 8000, 2250, 900),
}

# Assumed.
_LAYER_SECONDS = 25e-6  # to start a layer's kernels from a graph
_COLLECTIVE_SECONDS = 10e-6
_STATE_PRODUCTS = 3 * 16  # for each number and token: three, in float32, which has a sixteenth of the published rate
_COPY_BYTES_PER_SECOND = 5e9
_DFLASH_LAYERS, _DFLASH_DRAFTS = 5, 15  # as most published heads have

# Rounded from CPU times on an Ice Lake Xeon at 2.6 GHz.
_HOST = Host(per_step=4e-4, per_row=3e-5)
_TRANSFER = Transfer(_COPY_BYTES_PER_SECOND, local_bytes_per_second=1.5e9, encrypted_bytes_per_second=5e8, latency=5e-5)
_ROUTER = RouterCosts(
    per_request=5e-4,
    per_request_and_rank=4e-6,
    per_prompt_token=1e-7,
    per_message=1.5e-5,
    per_message_and_prefill_worker=1e-7,
    per_burst=4.5e-5,
)

_ACTIVATION_BYTES = 4
_KNOTS = [1 << power for power in range(17)]


def model_shape(model_path: str) -> ModelSpec:
    if model_path in KNOWN_SHAPES:
        return known_shape(model_path)
    return load_config(model_folder(model_path, weights=False))


def estimate(card: Card, efficiency: float, settings: Settings) -> CostModel:
    """For one rank of a worker with these settings, which reaches `efficiency` of each published figure."""
    if settings.compute.device not in ("auto", "cuda"):
        raise LaunchError("--gpu estimates the cuda device, so it takes no other --device")
    config = model_shape(settings.model.model_path)
    parallel = settings.parallel
    attention_ranks, mlp_ranks = 1 if parallel.pools_tokens else parallel.tp_size, parallel.group_size
    try:
        config.check_ranks(attention_ranks, mlp_ranks)
    except LaunchError as error:
        raise LaunchError(f"--tp-size or --dp-size: {error}") from None
    roof = _Roof(card, efficiency, 4 if settings.compute.dtype == "float32" else 2, settings.compute.quantization)
    return CostModel(
        version=VERSION,
        estimate=True,
        hardware=f"{card.name} at {efficiency:.0%} of its published figures",
        settings=costed_settings(settings.replace(device="cuda")),
        vocab_size=config.vocab_size,
        max_positions=config.max_positions,
        memory_bytes=int(card.memory_gb * 1e9),
        activation_bytes_per_token=step_token_bytes(config, settings, on_gpu=True),
        scratch_bytes=scratch_bytes(config, on_gpu=True),
        target=roof.network(config, attention_ranks, mlp_ranks),
        host=_HOST,
        transfer=_TRANSFER,
        router=_ROUTER,
        drafter=_drafter(roof, config, settings),
        most_drafts=_most_drafts(config, settings.speculation),
    )


def _most_drafts(target: ModelSpec, speculation: SpeculationSettings) -> int:
    if speculation.drafts_from_target and len(target.prediction_layers) > 1:
        return min(len(target.prediction_layers), MOST_STEPS)
    if speculation.drafts_from_text:
        return most_suffix_steps(bool(cache_layout(target).state))
    return {None: 0, "DFLASH": _DFLASH_DRAFTS}.get(speculation.speculative_algorithm, MOST_ADAPTIVE_STEPS)


def _drafter(roof: "_Roof", target: ModelSpec, settings: Settings) -> Network | None:
    match settings.speculation.speculative_algorithm:
        case None:
            return None
        case "NGRAM" | "SUFFIX":
            return Network(0, 0, [], [], 0.0, 0.0)
        case "STANDALONE":
            return roof.network(model_shape(settings.speculation.speculative_draft_model_path or ""), 1, 1)
        case "NEXTN" | "MTP":
            if not (layers := tuple(target.prediction_layers.values())):
                raise LaunchError("the model has no multi-token prediction layers that Baton can use")
            return roof.network(replace(target, inputs=(), layers=layers[:1], tied_embeddings=True), 1, 1)
    attention = replace(target.attention, window=0)
    mlp = FeedForward(target.hidden_size, (Mlp("", target.hidden_size, target.intermediate_size),), None)
    depth = _DFLASH_LAYERS if settings.speculation.speculative_algorithm == "DFLASH" else 1
    head = replace(target, inputs=(), layers=((attention, mlp),) * depth, tied_embeddings=True)
    return roof.network(head, 1, 1)


class _Roof:
    def __init__(self, card: Card, efficiency: float, number_bytes: int, quantization: str | None) -> None:
        self._number_bytes, self._quantization = number_bytes, quantization
        self._read = number_bytes / (efficiency * card.bandwidth_gb_s * 1e9)  # seconds for each number
        self._multiply = 2 / (efficiency * card.tflops * 1e12)  # and add
        self._send = _ACTIVATION_BYTES / (efficiency * card.interconnect_gb_s * 1e9)

    def network(self, config: ModelSpec, attention_ranks: int, mlp_ranks: int) -> Network:
        ranks = {"attention": attention_ranks, "mlp": mlp_ranks, None: 1}
        # For each axis: a rank's numbers in matrices, by the share of tokens that use them; and widths exchanged.
        numbers: dict[Axis, defaultdict[float, float]] = {"attention": defaultdict(float), "mlp": defaultdict(float)}
        stored = deepcopy(numbers)  # the same, as so many numbers of the dtype
        gathered: dict[Axis, list[int]] = {"attention": [], "mlp": []}
        for part in config.parts:
            for each in part.weights():
                numbers[part.axis][each.use] += each.is_matrix * each.numbers / ranks[each.axis]
                stored[part.axis][each.use] += self._stored(config, each) / ranks[each.axis]
            gathered[part.axis] += [each.width * each.rows for each in part.gathered()]
            gathered[part.axis] += [config.hidden_size] * (part.axis == "mlp" and mlp_ranks > attention_ranks)

        def seconds(axis: Axis, tokens: int) -> float:
            # If tokens choose their experts evenly, 1 - (1 - use) ** tokens of them are read.
            products = (
                self._product(stored[axis][use] * (1 - (1 - use) ** tokens), size * use * tokens)
                for use, size in numbers[axis].items()
            )
            return sum(products) + self._gather(ranks[axis], tokens, *gathered[axis])

        head, caches = config.head.numbers, [part.cache for part in config.parts]
        table = self._stored(config, config.head)
        held = sum(sum(each.values()) for each in stored.values()) + table * (2 - config.tied_embeddings)
        layout = cache_layout(config, attention_ranks)
        per_token = layout.state * _STATE_PRODUCTS * self._multiply
        per_row = 2 * layout.state * STATE_BYTES / self._number_bytes * self._read
        return Network(
            weight_bytes=int(self._number_bytes * held),
            kv_bytes_per_token=self._number_bytes * config.rank_page_width(attention_ranks),
            by_tokens=_curve(
                lambda tokens: seconds("attention", tokens) + tokens * per_token + config.depth * _LAYER_SECONDS
            ),
            by_pooled_tokens=_curve(lambda tokens: seconds("mlp", tokens)),
            by_outputs=_curve(lambda outputs: self._product(table, head * outputs)),
            per_position=sum(each.read / each.sharers(attention_ranks) for each in caches) * self._read,
            per_pair=sum(each.products for each in caches) / attention_ranks * self._multiply,
            window=window_of(config),
            rolling=rolling_of(layout, self._number_bytes, per_row),
        )

    def _stored(self, config: ModelSpec, weight: Weight) -> float:
        if not weight.is_matrix or weight.by_head:
            return weight.is_matrix * weight.numbers
        format = config.quantization.likely_format(weight) if config.quantization else None
        if self._quantization and not format:
            format = rounded_format(self._quantization, weight.inputs, weight.is_sensitive)
        return weight.numbers * (format.number_bytes / self._number_bytes if format else 1)

    def _product(self, numbers: float, products: float) -> float:
        return max(numbers * self._read, products * self._multiply)

    def _gather(self, ranks: int, tokens: int, *widths: int) -> float:
        if ranks == 1:
            return 0.0
        return len(widths) * _COLLECTIVE_SECONDS + tokens * sum(widths) * (1 - 1 / ranks) * self._send


def _curve(seconds: Callable[[int], float]) -> Curve:
    return [(count, seconds(count)) for count in _KNOTS]
