"""The blocks of a draft head."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from engine.families.common import attention, feed_forward, model, windows, with_qk_norms
from engine.families.keys import Keys
from engine.families.quantization import read_scheme
from engine.families.rope import read_rope
from engine.parts.spec import Layer, ModelSpec

# What a head that we write calls itself, so that other engines load it.
EAGLE3_NAMES = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
MULTI_LAYER_NAMES = {"architectures": ["LlamaForCausalLMNextN"], "model_type": "llama"}


def head_blocks(raw: dict[str, Any], blocks: list[str], tensors: Container[str]) -> ModelSpec:
    """Heads call themselves Llama whatever their blocks hold, so the tensors decide on biases and norms."""
    keys = Keys({"max_position_embeddings": 1, "sliding_window": 4096, **raw, "num_hidden_layers": len(blocks)})
    if isinstance(kinds := keys.get("layer_types"), list) and len(kinds) != len(blocks):  # then they are the target's
        keys.raw["layer_types"] = None
    always = raw.get("model_type") == "mistral"
    full_layers = 0 if always else keys.count("max_window_layers", 28)
    # speculators goes by layer_types alone.
    enabled = always or keys.flag("use_sliding_window") or bool(keys.get("layer_types"))
    each = windows(keys, lambda index: index >= full_layers, enabled)
    rope = read_rope(keys)
    layers: list[Layer] = []
    for at, window in zip(blocks, each, strict=True):
        part = attention(keys, at, rope, window)
        qkv_bias, output_bias = (f"{part.prefix}{name}_proj.bias" in tensors for name in "qo")
        part = with_qk_norms(keys, part) if f"{part.prefix}q_norm.weight" in tensors else part
        layers.append((replace(part, qkv_bias=qkv_bias, output_bias=output_bias), feed_forward(keys, at)))
    keys.refuse_unread()
    return replace(model(keys, layers), quantization=read_scheme(keys.object("quantization_config")))
