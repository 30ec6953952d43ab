"""Qwen2 and 2.5, with biases; Qwen3, with a norm on each head; and Qwen3-MoE."""

from dataclasses import replace

from engine.families.common import attention, experts, feed_forward, mlp, model, prefixes, windows, with_qk_norms
from engine.families.keys import Keys
from engine.families.rope import read_rope
from engine.families.stored import as_stored
from engine.parts.attention import Attention
from engine.parts.experts import Experts, Router
from engine.parts.spec import ModelSpec


def qwen2(keys: Keys) -> ModelSpec:
    parts = _attentions(keys, keys.count("max_window_layers", 28), biased=False)
    return as_stored(model(keys, [(replace(part, qkv_bias=True), feed_forward(keys, at)) for at, part in parts]))


def qwen3(keys: Keys) -> ModelSpec:
    keys.raw["head_dim"] = keys.size("head_dim", 128)
    parts = _attentions(keys, keys.count("max_window_layers", 28), keys.flag("attention_bias"))
    return as_stored(model(keys, [(with_qk_norms(keys, part), feed_forward(keys, at)) for at, part in parts]))


def qwen3_moe(keys: Keys) -> ModelSpec:
    parts = _attentions(keys, 0, keys.flag("attention_bias"))
    step, dense = keys.size("decoder_sparse_step", 1), keys.indices("mlp_only_layers")
    sparse = tuple(index for index in range(step - 1, len(parts), step) if index not in dense)
    layers = [
        (with_qk_norms(keys, part), feed_forward(keys, at, _experts(keys, at) if index in sparse else mlp(keys, at)))
        for index, (at, part) in enumerate(parts)
    ]
    each = _experts(keys, "")
    shape = f"count={each.count}, per_token={each.per_token}, size={each.size}, normalise={each.router.normalise}"
    return as_stored(model(keys, layers), f"Experts({shape}, layers={sparse})")


def _attentions(keys: Keys, full_layers: int, biased: bool) -> list[tuple[str, Attention]]:
    keys.default(sliding_window=4096)
    rope, each = read_rope(keys), windows(keys, lambda index: index >= full_layers, keys.flag("use_sliding_window"))
    return [(at, attention(keys, at, rope, window, biased)) for at, window in zip(prefixes(keys), each, strict=True)]


def _experts(keys: Keys, at: str) -> Experts:
    router, size = Router(f"{at}mlp.gate.", keys.flag("norm_topk_prob")), keys.size("moe_intermediate_size")
    return experts(keys, f"{at}mlp.experts.", size, router, "num_experts", "num_local_experts")
