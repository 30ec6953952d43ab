"""Gemma 2 and 3: norms on both sides of each branch, whose weights are stored less 1, and mostly windowed layers."""

import math
from dataclasses import replace

from engine.activation import GELU_TANH
from engine.families.common import attention, layer_types, mlp, model, offset_norm, prefixes
from engine.families.keys import FULL, SLIDING, Keys
from engine.families.rope import read_rope, ropes_by_layer_type
from engine.parts.attention import Attention
from engine.parts.feed_forward import FeedForward
from engine.parts.naming import Naming
from engine.parts.rope import Rope
from engine.parts.scale import Scale
from engine.parts.spec import Layer, ModelSpec

# The text model inside a multimodal one, as it was first published and as transformers holds it.
UNWRAPPED = Naming(
    renames=((r"^language_model\.", ""), (r"^model\.language_model\.", "model.")),
    ignored=(r"(model\.)?(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.",),
)


def take_defaults(keys: Keys) -> None:
    """A multimodal model's text_config leaves most keys out."""
    keys.default(hidden_size=2304, intermediate_size=9216, num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    keys.default(max_position_embeddings=131072, tie_word_embeddings=True)
    keys.only("hidden_activation", "gelu_pytorch_tanh")
    keys.only("hidden_act", "gelu_pytorch_tanh")


def gemma2(keys: Keys) -> ModelSpec:
    keys.default(vocab_size=256000, max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30)
    take_defaults(keys)
    rope, cap = read_rope(keys), keys.real("attn_logit_softcapping", 0)
    parts = _attentions(keys, {FULL: rope, SLIDING: rope}, 2)
    return _model(keys, [replace(part, soft_cap=cap) for part in parts])


def gemma3(keys: Keys) -> ModelSpec:
    keys.default(vocab_size=262208)
    take_defaults(keys)
    ropes = ropes_by_layer_type(keys, keys.real("rope_theta", 1e6), keys.real("rope_local_base_freq", 1e4))
    parts = []
    for part in _attentions(keys, ropes, keys.size("sliding_window_pattern", 6)):
        q_norm, k_norm = (offset_norm(keys, f"{part.prefix}{name}_norm", part.head_dim) for name in "qk")
        parts.append(replace(part, q_norm=q_norm, k_norm=k_norm))
    return _model(keys, parts)


def _attentions(keys: Keys, ropes: dict[str, Rope], period: int) -> list[Attention]:
    keys.default(num_hidden_layers=26, sliding_window=4096)
    keys.only("use_bidirectional_attention", False)
    scale, parts = 1 / math.sqrt(keys.positive("query_pre_attn_scalar", 256)), []
    for at, kind in zip(prefixes(keys), layer_types(keys, lambda index: (index + 1) % period), strict=True):
        window = keys.count("sliding_window") if kind == SLIDING else 0
        part = attention(keys, at, ropes[kind], window, keys.flag("attention_bias"))
        before, after = offset_norm(keys, f"{at}input_layernorm"), offset_norm(keys, f"{at}post_attention_layernorm")
        parts.append(replace(part, scale=scale, norm=before, post_norm=after))
    return parts


def _model(keys: Keys, attentions: list[Attention]) -> ModelSpec:
    layers: list[Layer] = []
    for at, part in zip(prefixes(keys), attentions, strict=True):
        before, after = (offset_norm(keys, f"{at}{side}_feedforward_layernorm") for side in ("pre", "post"))
        layers.append((part, FeedForward(part.hidden, (replace(mlp(keys, at), gating=GELU_TANH),), before, after)))
    return replace(
        model(keys, layers, UNWRAPPED),
        inputs=(Scale(math.sqrt(keys.size("hidden_size"))),),
        norm=offset_norm(keys, "model.norm"),
        logit_cap=keys.real("final_logit_softcapping", 0),
    )
