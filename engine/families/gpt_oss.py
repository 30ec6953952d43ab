"""gpt-oss: sinks, a window on every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from engine.activation import Activation
from engine.families.common import attention, experts, feed_forward, model, prefixes, windows
from engine.families.keys import Keys
from engine.families.rope import read_rope
from engine.parts.experts import Router
from engine.parts.spec import Layer, ModelSpec

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(keys: Keys) -> ModelSpec:
    keys.raw["rope_parameters"] = keys.get("rope_parameters", _YARN)
    keys.default(rope_theta=150000.0, rms_norm_eps=1e-5, sliding_window=128)
    keys.default(head_dim=64, num_key_value_heads=8, attention_bias=True, num_experts_per_tok=4)
    rope, size = read_rope(keys), keys.size("intermediate_size")
    gating = Activation(keys.positive("swiglu_alpha", 1.702), limit=keys.positive("swiglu_limit", 7), shift=1.0)
    layers: list[Layer] = []
    for at, window in zip(prefixes(keys), windows(keys, lambda index: index % 2 == 0), strict=True):
        part = replace(attention(keys, at, rope, window, keys.flag("attention_bias")), sinks=True)
        router = Router(f"{at}mlp.router.", bias=True)
        routed = experts(keys, f"{at}mlp.experts.", size, router, "num_local_experts", "num_experts")
        layers.append((part, feed_forward(keys, at, replace(routed, gating=gating, biases=True, interleaved=True))))
    return model(keys, layers)
