"""Mixtral, and MiniMax-M2, which names its experts the same way."""

import re

from engine.families.common import attention, experts, feed_forward, model, prediction_prefixes, prefixes, with_qk_norms
from engine.families.keys import Keys
from engine.families.rope import read_rope
from engine.parts.experts import Router
from engine.parts.feed_forward import FeedForward
from engine.parts.naming import Naming
from engine.parts.spec import ModelSpec

_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)


def mixtral(keys: Keys) -> ModelSpec:
    keys.default(rope_theta=1e6, rms_norm_eps=1e-5, num_key_value_heads=8, num_experts_per_tok=2)
    rope, window = read_rope(keys), keys.count("sliding_window")
    layers = [
        (attention(keys, at, rope, window), _experts(keys, at, Router(f"{at}mlp.gate."))) for at in prefixes(keys)
    ]
    return model(keys, layers, Naming(_RENAMES))


def minimax_m2(keys: Keys) -> ModelSpec:
    keys.default(rope_theta=5e6, head_dim=128, num_key_value_heads=8, num_experts_per_tok=8)
    if keys.get("rotary_dim"):
        keys.default(partial_rotary_factor=keys.size("rotary_dim") / keys.size("head_dim"))
    fixed = {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "qk_norm_type": "per_layer"}
    for key, value in (fixed | {"shared_intermediate_size": 0, "sliding_window": 0}).items():
        keys.only(key, value)
    keys.each_layer("attn_type_list", [1] * len(prefixes(keys)), 1)
    rope = read_rope(keys, partial=True)
    layers = [
        (
            with_qk_norms(keys, attention(keys, at, rope), across_heads=True),
            _experts(keys, at, Router(f"{at}mlp.gate.", sigmoid=True, choice_bias=f"{at}mlp.e_score_correction_bias")),
        )
        for at in prefixes(keys)
    ]
    extra = prediction_prefixes(keys, 0, "num_mtp_modules")
    return model(keys, layers, Naming(_RENAMES, tuple(map(re.escape, extra))))


def _experts(keys: Keys, at: str, router: Router) -> FeedForward:
    size = keys.size("intermediate_size")
    return feed_forward(keys, at, experts(keys, f"{at}mlp.experts.", size, router, "num_local_experts", "num_experts"))
