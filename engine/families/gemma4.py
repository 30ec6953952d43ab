"""Gemma 4: wider heads in the full layers, per-layer embeddings, KV shared between layers, experts beside the MLP."""

import math
import re
from dataclasses import replace

from engine.activation import GELU_TANH
from engine.families.common import attention, experts, layer_types, mlp, model, norm, prefixes, with_qk_norms
from engine.families.gemma import UNWRAPPED, take_defaults
from engine.families.keys import FULL, SLIDING, Keys
from engine.families.rope import ropes_by_layer_type
from engine.parts.attention import Attention
from engine.parts.experts import Router
from engine.parts.feed_forward import FeedForward
from engine.parts.layer_inputs import LayerInputGate, LayerInputs
from engine.parts.part import Part
from engine.parts.scale import Scale
from engine.parts.spec import Layer, ModelSpec

_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def gemma4(keys: Keys) -> ModelSpec:
    take_defaults(keys)
    keys.default(vocab_size=262144, num_hidden_layers=30, sliding_window=512)
    keys.raw["rope_parameters"] = keys.get("rope_parameters", _ROPES)
    keys.only("use_bidirectional_attention", "vision")  # among an image's tokens alone
    hidden, vocab_size, attentions, table = keys.size("hidden_size"), keys.size("vocab_size"), _attentions(keys), None
    if size := keys.count("hidden_size_per_layer_input", 256):
        keys.only("vocab_size_per_layer_input", vocab_size)
        names = "model.embed_tokens_per_layer.weight", "model.per_layer_model_projection.weight"
        each = norm(keys, "model.per_layer_projection_norm", size)
        table = LayerInputs(*names, each, vocab_size, hidden, len(attentions))
    layers: list[Layer] = []
    for index, (at, part) in enumerate(zip(prefixes(keys), attentions, strict=True)):
        parts: list[Part] = [part, _feed_forward(keys, at, bool(part.kv_from) and keys.flag("use_double_wide_mlp"))]
        if table:
            names = f"{at}per_layer_input_gate.weight", f"{at}per_layer_projection.weight"
            parts.append(LayerInputGate(table, index, *names, norm(keys, f"{at}post_per_layer_input_norm"), GELU_TANH))
        layers.append((*parts, Scale(f"{at}layer_scalar")))
    unused = [re.escape(part.prefix) + "[kv]_" for part in attentions if part.kv_from]  # published all the same
    spec = model(keys, layers, replace(UNWRAPPED, ignored=(*UNWRAPPED.ignored, *unused)))
    inputs = (Scale(math.sqrt(hidden)), *([table] if table else []))
    return replace(spec, inputs=inputs, logit_cap=keys.real("final_logit_softcapping", 0))


def _attentions(keys: Keys) -> list[Attention]:
    kinds, ropes = [*layer_types(keys, lambda index: (index + 1) % 6)[:-1], FULL], ropes_by_layer_type(keys, 1e6, 1e4)
    storing, latest, parts = len(kinds) - keys.count("num_kv_shared_layers"), {}, []
    for index, (at, kind) in enumerate(zip(prefixes(keys), kinds, strict=True)):
        own, window = Keys(keys.raw | _own_keys(keys, index, kind)), keys.size("sliding_window") * (kind == SLIDING)
        part = with_qk_norms(keys, attention(own, at, ropes[kind], window, keys.flag("attention_bias")))
        part = replace(part, scale=1.0, post_norm=norm(keys, f"{at}post_attention_layernorm"))
        if index < storing:
            latest[kind] = part
            parts.append(replace(part, v_norm=True, values_are_keys=kind == FULL and keys.flag("attention_k_eq_v")))
        elif kind in latest and (latest[kind].kv_heads, latest[kind].head_dim) == (part.kv_heads, part.head_dim):
            parts.append(replace(part, k_norm=None, kv_from=latest[kind].prefix))
        else:
            keys.needs("num_kv_shared_layers", f"few enough to leave a layer of {kind} like layer {index}")
    return parts


def _own_keys(keys: Keys, index: int, kind: str) -> dict[str, object]:
    """Newer files say what differs in each layer, and older ones what differs in the full layers."""
    if "per_layer_config" in keys.raw:
        stated = Keys({key.lstrip("0") or "0": own for key, own in keys.object("per_layer_config").items()})
        own = Keys(stated.object(str(index)))
        for key in sorted(own.raw.keys() - {"head_dim", "num_key_value_heads"}):
            own.only(key)
        return own.raw
    heads = keys.flag("attention_k_eq_v") and keys.get("num_global_key_value_heads")
    wider = {"head_dim": keys.size("global_head_dim", 512)} | ({"num_key_value_heads": heads} if heads else {})
    return dict(wider) if kind == FULL else {}


def _feed_forward(keys: Keys, at: str, is_wide: bool) -> FeedForward:
    hidden, dense = keys.size("hidden_size"), mlp(keys, at)
    dense = replace(dense, size=dense.size * (1 + is_wide), gating=GELU_TANH)
    before, after = (norm(keys, f"{at}{side}_feedforward_layernorm") for side in ("pre", "post"))
    if not keys.flag("enable_moe_block"):
        return FeedForward(hidden, (dense,), before, after)
    keys.default(num_experts_per_tok=keys.size("top_k_experts"))
    router = Router(
        f"{at}router.proj.", logit_scale=1 / math.sqrt(hidden), expert_scales=f"{at}router.per_expert_scale"
    )
    router = replace(router, norm=replace(before, name=f"{at}router.scale"))
    size = keys.size("moe_intermediate_size", keys.get("expert_intermediate_size"))
    routed = replace(experts(keys, f"{at}experts.", size, router, "num_experts"), gating=GELU_TANH)
    first = FeedForward(hidden, (dense,), before, norm(keys, f"{at}post_feedforward_layernorm_1"))
    before_2, after_2 = (norm(keys, f"{at}{side}_feedforward_layernorm_2") for side in ("pre", "post"))
    return FeedForward(hidden, (first, FeedForward(hidden, (routed,), before_2, after_2)), None, after)
