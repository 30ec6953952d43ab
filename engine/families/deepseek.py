"""DeepSeek-V2 to V3.2, and those built like them: Kimi-K2, GLM-4.7-Flash and GLM-5. All have latent attention."""

import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

from engine.families.common import (
    experts,
    feed_forward,
    model,
    norm,
    prediction_prefixes,
    prefixes,
    with_shared_experts,
)
from engine.families.glm import mixture
from engine.families.keys import Keys
from engine.families.rope import check_rope, read_rope
from engine.parts.experts import Router
from engine.parts.feed_forward import Body
from engine.parts.indexer import Indexer
from engine.parts.latent import LatentAttention
from engine.parts.naming import Naming
from engine.parts.part import Norm
from engine.parts.spec import Layer, ModelSpec

Attend = Callable[[Keys, str], LatentAttention]  # takes a layer's prefix
_LATENT_EPS = 1e-6  # transformers gives these norms no other, whatever rms_norm_eps is
# Kimi-K2.5's text model as it is published, as transformers holds it, and as that saves it.
_UNWRAPPED = (r"^language_model\.", ""), (r"^model\.language_model\.", "model."), (r"^model\.blocks\.", "model.layers.")
_INDEXED = "indexed_attention", "deepseek_sparse_attention"


def deepseek_v2(keys: Keys) -> ModelSpec:
    keys.default(first_k_dense_replace=0, n_shared_experts=2, num_nextn_predict_layers=0)
    for key, value in {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}.items():
        keys.only(key, value)
    keys.only("rope_interleave", True)
    return _model(keys, _first_dense(keys), _attention, _softmax_mixture)


def deepseek_v3(keys: Keys) -> ModelSpec:
    """Also Kimi-K2, and the text model of K2.5."""
    keys.only("model_type", "deepseek_v3", "kimi_k2")
    keys.default(n_group=8, topk_group=4)
    spec, vision = _model(keys, _first_dense(keys)), r"(model\.)?(vision_tower|mm_projector)\."
    return replace(spec, naming=Naming(_UNWRAPPED, (*spec.naming.ignored, vision)))


def glm4_moe_lite(keys: Keys) -> ModelSpec:
    keys.default(rms_norm_eps=1e-5, routed_scaling_factor=1.8, q_lora_rank=768, first_k_dense_replace=1)
    if not keys.get("mlp_layer_types"):
        keys.only("first_k_dense_replace", 1)  # transformers would ignore another
    return _model(keys, _listed_dense(keys))


def deepseek_v32(keys: Keys) -> ModelSpec:
    keys.default(n_group=8, topk_group=4, index_n_heads=64)
    for key, neutral in {"index_topk_freq": 1, "index_topk_pattern": None, "indexer_types": None}.items():
        keys.only(key, neutral)
    return _sparse(keys, interleaved=False, kinds=["full"] * len(prefixes(keys)))


def glm_moe_dsa(keys: Keys) -> ModelSpec:
    keys.default(rms_norm_eps=1e-5, q_lora_rank=2048, index_n_heads=32)
    period, offset = keys.count("index_topk_freq", 1) or 1, keys.count("index_skip_topk_offset", 2)
    kinds = ["shared" if max(index - offset + 1, 0) % period else "full" for index in range(len(prefixes(keys)))]
    if isinstance(pattern := keys.get("index_topk_pattern"), str):
        keys.raw["index_topk_pattern"] = [{"F": "full", "S": "shared"}.get(each, each) for each in pattern]
    key = "indexer_types" if keys.get("indexer_types") else "index_topk_pattern"
    if (kinds := keys.each_layer(key, kinds, "full", "shared"))[0] == "shared":
        keys.needs("indexer_types", "a list that starts with a full layer")
    return _sparse(keys, interleaved=True, kinds=kinds)


def _sparse(keys: Keys, interleaved: bool, kinds: list[str]) -> ModelSpec:
    keys.only("rope_interleave", True)
    keys.only("indexer_rope_interleave", interleaved)
    keys.only("index_kpool", 1)
    keys.each_layer("layer_types", [_INDEXED[0]] * len(kinds), *_INDEXED)
    kind_of = dict(zip(prefixes(keys), kinds, strict=True))

    def attend(keys: Keys, at: str) -> LatentAttention:
        part, width = _attention(keys, at), keys.size("index_head_dim", 128)
        if width % 2 or width < part.rope_dim:
            keys.needs("index_head_dim", "even, and at least qk_rope_head_dim")
        sizes = keys.size("q_lora_rank"), keys.size("index_n_heads"), width, keys.size("index_topk", 2048)
        indexer = Indexer(f"{part.prefix}indexer.", part.hidden, *sizes, interleaved, kind_of.get(at) == "shared")
        return replace(part, indexer=indexer)

    return _model(keys, _listed_dense(keys), attend)


def _attention(keys: Keys, at: str) -> LatentAttention:
    keys.default(q_lora_rank=1536, rope_interleave=True)
    prefix, heads, rope = f"{at}self_attn.", keys.size("num_attention_heads"), read_rope(keys)
    keys.only("num_key_value_heads", heads)
    plain, turned, value = map(keys.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    for key in ("qk_rope_head_dim", "kv_lora_rank"):
        if keys.size(key) % 2:
            keys.needs(key, "even")
    check_rope(rope, turned)
    kv_norm = Norm(f"{prefix}kv_a_layernorm.weight", keys.size("kv_lora_rank"), _LATENT_EPS)
    q_norm = Norm(f"{prefix}q_a_layernorm.weight", keys.count("q_lora_rank"), _LATENT_EPS)
    mscale = 1 + 0.1 * rope.mscale_all_dim * float(Decimal(max(rope.factor, 1)).ln())  # libm's differs between hosts
    shape = keys.size("hidden_size"), heads, plain, turned, value, rope, norm(keys, f"{at}input_layernorm")
    options = keys.flag("rope_interleave"), mscale * mscale, keys.flag("attention_bias")
    return LatentAttention(prefix, *shape, kv_norm, q_norm if q_norm.size else None, *options)


def _softmax_mixture(keys: Keys, at: str) -> list[Body]:
    router = Router(f"{at}gate.", normalise=False, multiplier=keys.positive("routed_scaling_factor", 1))
    routed = experts(
        keys, f"{at}experts.", keys.size("moe_intermediate_size"), router, "n_routed_experts", "num_experts"
    )
    return with_shared_experts(routed, at, keys.count("n_shared_experts"))


def _sigmoid_mixture(keys: Keys, at: str) -> list[Body]:
    keys.default(routed_scaling_factor=2.5, norm_topk_prob=True)
    keys.only("scoring_func", "sigmoid")
    keys.only("topk_method", "noaux_tc")
    return mixture(keys, at)


def _first_dense(keys: Keys) -> list[str]:
    dense = keys.count("first_k_dense_replace", 3)
    return ["dense" if index < dense else "sparse" for index in range(len(prefixes(keys)))]


def _listed_dense(keys: Keys) -> list[str]:
    return keys.each_layer("mlp_layer_types", _first_dense(keys), "dense", "sparse")


def _model(
    keys: Keys,
    kinds: list[str],
    attend: Attend = _attention,
    mix: Callable[[Keys, str], list[Body]] = _sigmoid_mixture,
) -> ModelSpec:
    keys.only("moe_layer_freq", 1)
    keys.only("mla_use_nope", False)

    def layer(at: str, kind: str) -> Layer:
        return attend(keys, at), feed_forward(keys, at, *([] if kind == "dense" else mix(keys, f"{at}mlp.")))

    extra = prediction_prefixes(keys, 1, "num_nextn_predict_layers", "num_mtp_layers")
    spec = model(keys, map(layer, prefixes(keys), kinds), Naming(ignored=tuple(map(re.escape, extra))))
    return replace(spec, prediction_layers={at: layer(at, "sparse") for at in extra})
