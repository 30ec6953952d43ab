"""Granite 3 and 4, dense or with experts: four multipliers. Most layers of Granite 4.0-H are Mamba-2."""

from collections.abc import Callable, Container
from dataclasses import replace

from engine.families.common import attention, experts, feed_forward, mlp, model, norm, prefixes
from engine.families.keys import FULL, LINEAR, Keys
from engine.families.mamba import mamba2
from engine.families.rope import read_rope
from engine.parts.experts import Router
from engine.parts.feed_forward import Body
from engine.parts.mlp import Mlp
from engine.parts.naming import Naming
from engine.parts.recurrence import Mamba2
from engine.parts.rope import Rope
from engine.parts.scale import Scale
from engine.parts.spec import ModelSpec

_NAMING = Naming(
    renames=(
        (r"_moe\.input_linear\.weight$", "_moe.experts.gate_up_proj"),
        (r"_moe\.output_linear\.weight$", "_moe.experts.down_proj"),
        (r"\.router\.layer\.", ".router."),
        (r"\.shared_mlp\.input_linear\.", ".shared_mlp.gate_up_proj."),
        (r"\.shared_mlp\.output_linear\.", ".shared_mlp.down_proj."),
    )
)


def granite(keys: Keys) -> ModelSpec:
    return _model(keys, read_rope(keys), lambda at, by: [replace(mlp(keys, at), multiplier=by)])


def granite_moe(keys: Keys) -> ModelSpec:
    return _model(keys, read_rope(keys), lambda at, by: _mixture(keys, at, by))


def granite_hybrid(keys: Keys) -> ModelSpec:
    keys.default(shared_intermediate_size=1024)
    keys.default(layer_types=keys.get("layers_block_type"))
    kinds = keys.each_layer("layer_types", ["mamba"] * len(prefixes(keys)), "attention", FULL, "mamba", LINEAR)
    recurrent = [at for at, kind in zip(prefixes(keys), kinds, strict=True) if kind in ("mamba", LINEAR)]
    keys.only("position_embedding_type", "rope", "nope")
    keys.only("normalization_function", "rmsnorm")
    rope = read_rope(keys) if keys.get("position_embedding_type") == "rope" else None
    return _model(keys, rope, lambda at, by: _mixture(keys, at, by), recurrent)


def _mamba(keys: Keys, at: str) -> Mamba2:
    keys.default(mamba_n_heads=128, mamba_n_groups=1, mamba_conv_bias=True)
    columns, rest = divmod(keys.size("mamba_expand", 2) * keys.size("hidden_size"), keys.size("mamba_n_heads"))
    if rest:
        keys.needs("mamba_n_heads", "a divisor of mamba_expand * hidden_size")
    keys.only("mamba_d_head", "auto", columns)
    sizes = keys.size("mamba_d_state", 256), columns, keys.size("mamba_d_conv", 4, 2)
    part = mamba2(keys, f"{at}mamba.", norm(keys, f"{at}input_layernorm"), "mamba_n_heads", "mamba_n_groups", *sizes)
    return replace(part, biases=keys.flag("mamba_proj_bias"), convolution_bias=keys.flag("mamba_conv_bias"))


def _mixture(keys: Keys, at: str, by: float) -> list[Body]:
    keys.default(num_local_experts=8, num_experts_per_tok=2)
    bodies: list[Body] = []
    if keys.count("num_local_experts") or not keys.count("shared_intermediate_size"):
        router, size = Router(f"{at}block_sparse_moe.router.", multiplier=by), keys.size("intermediate_size")
        bodies.append(experts(keys, f"{at}block_sparse_moe.experts.", size, router, "num_local_experts"))
    if size := keys.count("shared_intermediate_size"):
        bodies.append(Mlp(f"{at}shared_mlp.", keys.size("hidden_size"), size, multiplier=by, fuses_gate_up=True))
    return bodies


def _model(
    keys: Keys, rope: Rope | None, bodies: Callable[[str, float], list[Body]], recurrent: Container[str] = ()
) -> ModelSpec:
    by, scale = keys.positive("residual_multiplier", 1), keys.positive("attention_multiplier", 1)
    layers = [
        (
            replace(_mamba(keys, at), multiplier=by)
            if at in recurrent
            else replace(attention(keys, at, rope, biased=keys.flag("attention_bias")), scale=scale, multiplier=by),
            feed_forward(keys, at, *bodies(at, by)),
        )
        for at in prefixes(keys)
    ]
    inputs = (Scale(keys.positive("embedding_multiplier", 1)),)
    return replace(model(keys, layers, _NAMING), inputs=inputs, logit_scale=1 / keys.positive("logits_scaling", 1))
