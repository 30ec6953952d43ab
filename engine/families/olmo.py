"""OLMo 2, whose norms come after each branch and span all heads, and OLMo 3, which adds windows."""

from dataclasses import replace

from engine.families.common import attention, layer_types, mlp, model, norm, prefixes, with_qk_norms
from engine.families.keys import SLIDING, Keys
from engine.families.rope import read_rope, ropes_by_layer_type
from engine.parts.feed_forward import FeedForward
from engine.parts.rope import Rope
from engine.parts.spec import Layer, ModelSpec


def olmo2(keys: Keys) -> ModelSpec:
    keys.default(rms_norm_eps=1e-5)
    rope = read_rope(keys)
    return model(keys, [_layer(keys, at, rope, 0) for at in prefixes(keys)])


def olmo3(keys: Keys) -> ModelSpec:
    keys.default(rms_norm_eps=1e-5, sliding_window=4096)
    theta = keys.object("rope_parameters").get("rope_theta") or keys.real("rope_theta", 5e5)
    ropes, kinds = ropes_by_layer_type(keys, theta, theta), layer_types(keys, lambda index: (index + 1) % 4)
    layers = [
        _layer(keys, at, ropes[kind], keys.count("sliding_window") if kind == SLIDING else 0)
        for at, kind in zip(prefixes(keys), kinds, strict=True)
    ]
    return model(keys, layers)


def _layer(keys: Keys, at: str, rope: Rope, window: int) -> Layer:
    keys.only("clip_qkv")
    part = with_qk_norms(keys, attention(keys, at, rope, window, keys.flag("attention_bias")), across_heads=True)
    return (
        replace(part, norm=None, post_norm=norm(keys, f"{at}post_attention_layernorm")),
        FeedForward(part.hidden, (mlp(keys, at),), None, norm(keys, f"{at}post_feedforward_layernorm")),
    )
