"""Phi-3 and Phi-4: fused projections, and RoPE that may be partial or long."""

from dataclasses import replace

from engine.families.common import attention, feed_forward, mlp, model, prefixes
from engine.families.keys import Keys
from engine.families.rope import read_rope, stated_rope
from engine.parts.spec import ModelSpec


def phi3(keys: Keys) -> ModelSpec:
    keys.default(rms_norm_eps=1e-5)
    keys.only("attention_bias", False)
    keys.only("lm_head_bias", False)
    stated = stated_rope(keys)
    if stated.get("rope_type", stated.get("type")) in ("longrope", "su", "yarn"):  # its earlier names
        original = keys.size("original_max_position_embeddings", 4096)
        stated |= {"rope_type": "longrope", "original_max_position_embeddings": original}
    rope, window = read_rope(keys, stated, partial=True), keys.count("sliding_window")
    layers = [
        (
            replace(attention(keys, at, rope, window), fuses_qkv=True),
            feed_forward(keys, at, replace(mlp(keys, at), fuses_gate_up=True)),
        )
        for at in prefixes(keys)
    ]
    return model(keys, layers)
