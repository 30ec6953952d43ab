"""The parts as most families configure and name them. A family changes what differs, with `replace`."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from engine.errors import LaunchError
from engine.families.keys import FULL, MOST_EXPERTS, SLIDING, Keys
from engine.families.rope import check_rope
from engine.parts.attention import Attention
from engine.parts.experts import Experts, Router
from engine.parts.feed_forward import Body, FeedForward
from engine.parts.mlp import Mlp
from engine.parts.naming import Naming
from engine.parts.part import Norm
from engine.parts.rope import Rope
from engine.parts.spec import Layer, ModelSpec


def prefixes(keys: Keys) -> list[str]:
    """Of each layer's tensors."""
    return [f"model.layers.{index}." for index in range(keys.layers())]


def layer_types(keys: Keys, slides: Callable[[int], object]) -> list[str]:
    """`slides` decides for a file that has no list."""
    default = [SLIDING if slides(index) else FULL for index in range(keys.layers())]
    return keys.each_layer("layer_types", default, FULL, SLIDING)


def windows(keys: Keys, slides: Callable[[int], object], enabled: bool = True) -> list[int]:
    window = keys.count("sliding_window") if enabled else 0
    return [window if kind == SLIDING else 0 for kind in layer_types(keys, slides)]


def norm(keys: Keys, name: str, size: int | None = None) -> Norm:
    return Norm(f"{name}.weight", size or keys.size("hidden_size"), keys.real("rms_norm_eps", 1e-6))


def offset_norm(keys: Keys, name: str, size: int | None = None) -> Norm:
    """Its weights are stored less 1."""
    return replace(norm(keys, name, size), offset=1.0)


def attention(keys: Keys, at: str, rope: Rope | None, window: int = 0, biased: bool = False) -> Attention:
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    kv_heads, head_dim = keys.size("num_key_value_heads", heads), keys.size("head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise LaunchError(
            f"config.json needs num_attention_heads ({heads}) to be a multiple of num_key_value_heads ({kv_heads}),"
            f" and an even head_dim ({head_dim})"
        )
    if rope:
        check_rope(rope, head_dim)
    part = Attention(f"{at}self_attn.", hidden, heads, kv_heads, head_dim, rope, norm(keys, f"{at}input_layernorm"))
    return replace(part, window=window, qkv_bias=biased, output_bias=biased)


def with_qk_norms(keys: Keys, part: Attention, across_heads: bool = False) -> Attention:
    q_size, k_size = (part.queries, part.keys) if across_heads else (part.head_dim, part.head_dim)
    q_norm, k_norm = norm(keys, f"{part.prefix}q_norm", q_size), norm(keys, f"{part.prefix}k_norm", k_size)
    return replace(part, q_norm=q_norm, k_norm=k_norm)


def mlp(keys: Keys, at: str) -> Mlp:
    return Mlp(f"{at}mlp.", keys.size("hidden_size"), keys.size("intermediate_size"))


def experts(keys: Keys, prefix: str, size: int, router: Router, *count_keys: str) -> Experts:
    """The first of `count_keys` that the file has says how many."""
    count = keys.size(keys.first_of(*count_keys), most=MOST_EXPERTS)
    if (per_token := keys.size("num_experts_per_tok")) > count:
        raise LaunchError(f"config.json has num_experts_per_tok = {per_token}, but only {count} experts")
    return Experts(prefix, keys.size("hidden_size"), size, count, per_token, router)


def with_shared_experts(routed: Experts, at: str, count: int) -> list[Body]:
    """Those that every token goes to are one MLP."""
    return [routed, Mlp(f"{at}shared_experts.", routed.hidden, routed.size * count)] if count else [routed]


def feed_forward(keys: Keys, at: str, *bodies: Body) -> FeedForward:
    """Without `bodies`, of the usual MLP."""
    before = norm(keys, f"{at}post_attention_layernorm")
    return FeedForward(keys.size("hidden_size"), bodies or (mlp(keys, at),), before)


def prediction_prefixes(keys: Keys, default: int, *count_keys: str) -> list[str]:
    """Multi-token prediction's layers are numbered on from the model's. The first of the keys that is there counts."""
    first, count = keys.layers(), keys.layers(keys.first_of(*count_keys), default, least=0)
    return [f"model.layers.{index}." for index in range(first, first + count)]


def model(keys: Keys, layers: Iterable[Layer], naming: Naming = Naming()) -> ModelSpec:  # noqa: B008
    layers = tuple(layers)
    if not any(part.cache.stored for layer in layers for part in layer):
        raise LaunchError("config.json has no layer with attention, and models without any are not supported")
    ropes = [part.cache.table[0] for layer in layers for part in layer if part.cache.table]
    stretched = [int(rope.original_positions * rope.factor) for rope in ropes if rope.kind == "yarn"]
    return ModelSpec(
        vocab_size=keys.size("vocab_size"),
        hidden_size=keys.size("hidden_size"),
        layers=layers,
        norm=norm(keys, "model.norm"),
        architecture="",
        intermediate_size=keys.size("intermediate_size"),
        max_positions=max([keys.size("max_position_embeddings"), *stretched]),
        tied_embeddings=keys.flag("tie_word_embeddings"),
        eos_token_ids=(),
        naming=naming,
    )
