"""Qwen3-Next, and Qwen3.5 and later, dense or with experts: Gated DeltaNet, and gated attention in every fourth layer.

Their norms' weights are stored less 1, but for the one inside the recurrence.
"""

from collections.abc import Callable
from dataclasses import replace

from engine.families.common import attention, experts, mlp, model, norm, offset_norm, prefixes
from engine.families.keys import FULL, LINEAR, Keys
from engine.families.rope import read_rope, stated_rope
from engine.parts.attention import Attention
from engine.parts.experts import Router
from engine.parts.feed_forward import Body, FeedForward
from engine.parts.mlp import Mlp
from engine.parts.naming import Naming
from engine.parts.recurrence import GatedDeltaNet
from engine.parts.spec import Layer, ModelSpec
from engine.parts.wrapped import Gated

_PREDICTOR = "mtp.layers.0."
_ITS_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_NAMING = Naming(
    renames=(
        (r"^model\.language_model\.", "model."),
        *((rf"^mtp\.{theirs}\.", f"{_PREDICTOR}{ours}.") for theirs, ours in _ITS_NAMES.items()),
    ),
    ignored=(r"mtp\.", r"(model\.)?visual\."),
)


def qwen3_next(keys: Keys) -> ModelSpec:
    keys.default(norm_topk_prob=True)
    step, dense = keys.size("decoder_sparse_step", 1), keys.indices("mlp_only_layers")

    def bodies(at: str, index: int) -> list[Body]:
        is_dense = index in dense or (index + 1) % step or not keys.count("num_experts")
        return [mlp(keys, at)] if is_dense else _mixture(keys, f"{at}mlp.", keys.flag("norm_topk_prob"))

    return _model(keys, bodies, interleaved=True)


def qwen3_5(keys: Keys) -> ModelSpec:
    return _model(keys, lambda at, index: [mlp(keys, at)])


def qwen3_5_moe(keys: Keys) -> ModelSpec:
    keys.default(intermediate_size=keys.size("moe_intermediate_size"))
    keys.only("norm_topk_prob", True)
    keys.only("mlp_only_layers", [])
    return _model(keys, lambda at, index: _mixture(keys, f"{at}mlp.", normalise=True))


def _model(keys: Keys, bodies: Callable[[str, int], list[Body]], interleaved: bool = False) -> ModelSpec:
    keys.default(head_dim=256, partial_rotary_factor=0.25)
    keys.only("attn_output_gate", True)
    keys.only("output_gate_type", "swish", "silu")
    keys.only("use_sliding_window", False)
    period, every = keys.size("full_attention_interval", 4), prefixes(keys)
    default = [LINEAR if (index + 1) % period else FULL for index in range(len(every))]

    def layer(at: str, index: int, kind: str) -> Layer:
        first = _attention(keys, at) if kind == FULL else _recurrence(keys, at, interleaved)
        before = offset_norm(keys, f"{at}post_attention_layernorm")
        return first, FeedForward(first.hidden, tuple(bodies(at, index)), before)

    kinds = keys.each_layer("layer_types", default, FULL, LINEAR)
    spec = model(keys, map(layer, every, range(len(every)), kinds), _NAMING)
    has_predictor = keys.count("mtp_num_hidden_layers", 1) == 1 and not keys.flag("mtp_use_dedicated_embeddings")
    predictors = {_PREDICTOR: layer(_PREDICTOR, -1, FULL)} if has_predictor else {}
    return replace(spec, norm=offset_norm(keys, "model.norm"), prediction_layers=predictors)


def _attention(keys: Keys, at: str) -> Attention:
    # M-RoPE gives a pair one of three positions, which for text are equal.
    stated = {
        key: value for key, value in stated_rope(keys).items() if key not in ("mrope_section", "mrope_interleaved")
    }
    part = attention(keys, at, read_rope(keys, stated, partial=True), biased=keys.flag("attention_bias"))
    q_norm, k_norm = (offset_norm(keys, f"{part.prefix}{name}_norm", part.head_dim) for name in "qk")
    return replace(part, norm=offset_norm(keys, f"{at}input_layernorm"), q_norm=q_norm, k_norm=k_norm, output_gate=True)


def _recurrence(keys: Keys, at: str, interleaved: bool) -> GatedDeltaNet:
    heads, key_heads = keys.size("linear_num_value_heads", 32), keys.size("linear_num_key_heads", 16)
    if heads % key_heads:
        keys.needs("linear_num_value_heads", f"a multiple of linear_num_key_heads ({key_heads})")
    key_dim, value_dim = keys.size("linear_key_head_dim", 128), keys.size("linear_value_head_dim", 128)
    shape = keys.size("hidden_size"), heads, key_heads, key_dim, value_dim, keys.size("linear_conv_kernel_dim", 4, 2)
    norms = offset_norm(keys, f"{at}input_layernorm"), norm(keys, f"{at}linear_attn.norm", value_dim)
    return GatedDeltaNet(f"{at}linear_attn.", *shape, *norms, interleaved=interleaved)


def _mixture(keys: Keys, at: str, normalise: bool) -> list[Body]:
    router, size = Router(f"{at}gate.", normalise), keys.size("moe_intermediate_size")
    routed = experts(keys, f"{at}experts.", size, router, "num_experts", "num_local_experts")
    shared = Mlp(f"{at}shared_expert.", routed.hidden, keys.size("shared_expert_intermediate_size"))
    return [routed, Gated(shared, routed.hidden, f"{at}shared_expert_gate.weight")]
