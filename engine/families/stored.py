"""Routers' saved state and training jobs know Llama, Mistral and Qwen models by this text, so it must not change."""

from dataclasses import replace

from engine.parts.spec import ModelSpec

_KINDS = "default", "linear", "llama3", "yarn"  # of RoPE, whose repr says all


def as_stored(spec: ModelSpec, experts: str = "None") -> ModelSpec:
    first, windows = spec.attention, tuple(layer[0].cache.window for layer in spec.layers)
    text = f"({first.heads}, {first.kv_heads}, {windows}, {spec.norm.eps!r}, {first.rope!r}, {experts})"
    rope = first.rope
    says_all = rope and rope.attn_factor == rope.extrapolation_factor == 1 and rope.kind in _KINDS
    return replace(spec, stored_as=text) if says_all else spec
