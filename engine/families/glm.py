"""GLM-4.5 and later: a sigmoid router over groups of experts, shared experts, and RoPE on half of each head."""

import re
from dataclasses import replace

from engine.families.common import (
    attention,
    experts,
    feed_forward,
    model,
    prediction_prefixes,
    prefixes,
    with_qk_norms,
    with_shared_experts,
)
from engine.families.keys import Keys
from engine.families.rope import read_rope
from engine.parts.experts import Experts, Router
from engine.parts.feed_forward import Body
from engine.parts.naming import Naming
from engine.parts.spec import Layer, ModelSpec


def glm4_moe(keys: Keys) -> ModelSpec:
    keys.default(rms_norm_eps=1e-5, partial_rotary_factor=0.5, norm_topk_prob=True, num_key_value_heads=8)
    keys.only("scoring_func", "sigmoid")
    keys.only("topk_method", "noaux_tc")
    rope, dense = read_rope(keys, partial=True), keys.count("first_k_dense_replace", 1)

    def layer(at: str, is_dense: bool) -> Layer:
        part = replace(attention(keys, at, rope), qkv_bias=keys.flag("attention_bias"))
        part = with_qk_norms(keys, part) if keys.flag("use_qk_norm") else part
        return part, feed_forward(keys, at, *([] if is_dense else mixture(keys, f"{at}mlp.")))

    extra = prediction_prefixes(keys, 1, "num_nextn_predict_layers", "num_mtp_layers")
    layers = [layer(at, index < dense) for index, at in enumerate(prefixes(keys))]
    spec = model(keys, layers, Naming(ignored=tuple(map(re.escape, extra))))
    return replace(spec, prediction_layers={at: layer(at, False) for at in extra})


def mixture(keys: Keys, at: str) -> list[Body]:
    return with_shared_experts(grouped_experts(keys, at), at, keys.count("n_shared_experts", 1))


def grouped_experts(keys: Keys, at: str) -> Experts:
    router = Router(
        f"{at}gate.",
        normalise=keys.flag("norm_topk_prob"),
        sigmoid=True,
        choice_bias=f"{at}gate.e_score_correction_bias",
        groups=keys.size("n_group", 1),
        kept_groups=keys.size("topk_group", 1),
        multiplier=keys.positive("routed_scaling_factor", 1),
    )
    size = keys.size("moe_intermediate_size")
    routed = experts(keys, f"{at}experts.", size, router, "n_routed_experts", "num_local_experts")
    group, rest = divmod(routed.count, router.groups)
    if rest or group < 2:
        keys.needs("n_group", f"a number that divides {routed.count} experts into groups of 2 or more")
    if not routed.per_token <= group * router.kept_groups <= routed.count:
        keys.needs("topk_group", f"at most n_group, and enough groups for {routed.per_token} experts")
    return routed
