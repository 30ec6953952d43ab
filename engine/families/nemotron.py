"""Nemotron-H and Nemotron 3: each layer is one part. Attention has no RoPE, and MLPs and experts have no gate."""

from dataclasses import replace

from engine.activation import SQUARED_RELU
from engine.families.common import attention, model
from engine.families.glm import grouped_experts
from engine.families.keys import FULL, LINEAR, MOST_LAYERS, Keys
from engine.families.mamba import mamba2
from engine.parts.feed_forward import Body, FeedForward
from engine.parts.mlp import Mlp
from engine.parts.naming import Naming
from engine.parts.part import Norm, Part
from engine.parts.spec import ModelSpec
from engine.parts.wrapped import Narrowed

_NAMING = Naming(
    renames=(
        (r"^backbone\.", "model."),
        (r"^model\.embeddings?\.", "model.embed_tokens."),
        (r"^model\.norm_f\.", "model.norm."),
    ),
    ignored=(r"mtp\.",),
)
_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def nemotron_h(keys: Keys) -> ModelSpec:
    keys.raw |= {new: keys.get(old) for old, new in _OLDER_KEYS.items() if old in keys.raw}
    keys.default(head_dim=keys.get("attention_head_dim", 128), num_key_value_heads=8, mamba_num_heads=128, n_groups=8)
    keys.default(use_conv_bias=True, norm_topk_prob=True)
    keys.only("mlp_hidden_act", "relu2")
    keys.only("mamba_hidden_act", "silu", "swish")
    keys.only("attention_bias", False)
    keys.only("sliding_window")
    keys.only("n_shared_experts", 1)
    keys.raw["rms_norm_eps"] = keys.real("layer_norm_epsilon", 1e-5)
    layers = [(_part(keys, f"model.layers.{index}.", kind),) for index, kind in enumerate(_kinds(keys))]
    return model(keys, layers, _NAMING)


def _kinds(keys: Keys) -> list[str]:
    key = next((key for key in ("layers_block_type", "layer_types") if keys.get(key)), "hybrid_override_pattern")
    stated = keys.get(key)
    if not stated or not isinstance(stated, str | list) or len(stated) > MOST_LAYERS:
        keys.needs(key, f"the kind of each layer, of {MOST_LAYERS} at most")
    keys.raw[key] = [_LETTERS.get(letter, letter) for letter in stated] if isinstance(stated, str) else stated
    return keys.each_layer(key, keys.raw[key], *_LETTERS.values(), "mamba", "attention")


def _part(keys: Keys, at: str, kind: str) -> Part:
    hidden, prefix = keys.size("hidden_size"), f"{at}mixer."
    before = Norm(f"{at}norm.weight", hidden, keys.real("rms_norm_eps"))
    if kind in (LINEAR, "mamba"):
        sizes = keys.size("ssm_state_size", 128), keys.size("mamba_head_dim", 64), keys.size("conv_kernel", 4, 2)
        part = mamba2(keys, prefix, before, "mamba_num_heads", "n_groups", *sizes)
        return replace(part, biases=keys.flag("use_bias"), convolution_bias=keys.flag("use_conv_bias"))
    if kind in (FULL, "attention"):
        return replace(attention(keys, at, None), prefix=prefix, norm=before)
    if kind == "mlp":
        return FeedForward(hidden, (Mlp(prefix, hidden, keys.size("intermediate_size"), SQUARED_RELU),), before)
    shared = Mlp(f"{prefix}shared_experts.", hidden, keys.size("moe_shared_expert_intermediate_size"), SQUARED_RELU)
    return FeedForward(hidden, (_routed(keys, prefix, before), shared), before)


def _routed(keys: Keys, prefix: str, before: Norm) -> Body:
    routed = replace(grouped_experts(keys, prefix), gating=SQUARED_RELU)
    if not (width := keys.count("moe_latent_size")):
        return routed
    narrow = replace(routed, hidden=width, router=replace(routed.router, norm=before))  # it reads the whole width
    return Narrowed(narrow, routed.hidden, width, f"{prefix}fc1_latent_proj.weight", f"{prefix}fc2_latent_proj.weight")
