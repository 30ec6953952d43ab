"""A model's shape, read from config.json. Whatever we don't implement is refused here, by name."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import LaunchError

ARCHITECTURES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)

# Keys that change the computation, with the values that we compute.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "rope_interleaved": (False,),
}

# For each kind of RoPE: the keys that it needs, and the others that it understands.
_ROPE_KEYS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor",), ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")),
}


@dataclass(frozen=True)
class Rope:
    kind: str = "default"
    theta: float = 10000.0
    original_positions: int = 0
    factor: float = 1.0
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    size: int  # of each one's inner layer
    normalise: bool  # a token's weights add up to 1
    layers: tuple[int, ...]  # the others are dense


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # one for each layer; 0 is full attention
    eps: float
    rope: Rope
    max_positions: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]
    experts: Experts | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def arithmetic(self) -> str:
        """What decides the results, beyond the weights and their shapes."""
        return repr((self.heads, self.kv_heads, self.windows, self.eps, self.rope, self.experts))

    @property
    def kv_width(self) -> int:
        """Numbers stored for each token by one layer."""
        return 2 * self.kv_heads * self.head_dim

    @property
    def page_width(self) -> int:
        """Numbers stored for each token by all layers."""
        return self.layers * self.kv_width


def load_config(folder: Path) -> ModelConfig:
    raw = read_json(folder / "config.json")
    named = raw.get("architectures") or [f"{str(raw.get('model_type', '')).title().replace('_', '')}ForCausalLM"]
    if not isinstance(named, list) or named[0] not in ARCHITECTURES:
        raise LaunchError(f"the architecture {named} of {folder} is not supported; these are: {ARCHITECTURES}")
    return parse_config(raw, named[0], read_optional_json(folder / "generation_config.json"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LaunchError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise LaunchError(f"{path} must hold a JSON object")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    return read_json(path) if path.is_file() else {}


def parse_config(raw: dict[str, Any], architecture: str, generation: dict[str, Any] | None = None) -> ModelConfig:
    for key, supported in _FIXED.items():
        if raw.get(key) is not None and raw[key] not in supported:
            raise LaunchError(f"config.json has {key} = {json.dumps(raw[key])[:80]}, which is not supported")
    family = architecture.removesuffix("ForCausalLM")
    hidden_size, heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    kv_heads = _size(raw, "num_key_value_heads", heads)
    head_dim = _size(raw, "head_dim", 128 if family == "Qwen3" else hidden_size // heads)
    if heads % kv_heads or head_dim % 2:
        raise LaunchError(
            f"config.json needs num_attention_heads ({heads}) to be a multiple of num_key_value_heads ({kv_heads}),"
            f" and an even head_dim ({head_dim})"
        )
    positions = _size(raw, "max_position_embeddings")
    rope = _rope(raw, positions)
    biased = family in ("Llama", "Qwen3", "Qwen3Moe") and bool(raw.get("attention_bias"))
    return ModelConfig(
        architecture=architecture,
        vocab_size=_size(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(raw, family),
        eps=_real(raw, "rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=max(positions, int(rope.original_positions * rope.factor)) if rope.kind == "yarn" else positions,
        qkv_bias=biased or family == "Qwen2",
        output_bias=biased,
        qk_norm=family.startswith("Qwen3"),
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        eos_token_ids=tuple(dict.fromkeys(_eos_ids(raw) + _eos_ids(generation or {}))),
        experts=_experts(raw) if family == "Qwen3Moe" else None,
    )


def _size(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if type(value) is not int or value < 1:
        raise LaunchError(f"config.json needs {key} to be a positive integer, got {json.dumps(value)}")
    return value


def _real(raw: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int | float) or not 0 <= value < float("inf"):
        raise LaunchError(f"config.json needs {key} to be a number, 0 or more, got {json.dumps(value)}")
    return float(value)


def _eos_ids(raw: dict[str, Any]) -> list[int]:
    ids = raw.get("eos_token_id")
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]


def _experts(raw: dict[str, Any]) -> Experts:
    count, per_token = _size(raw, "num_experts", raw.get("num_local_experts")), _size(raw, "num_experts_per_tok")
    if per_token > count:
        raise LaunchError(f"config.json has num_experts_per_tok = {per_token}, but only {count} experts")
    step, dense = _size(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
    layers = tuple(each for each in range(step - 1, _size(raw, "num_hidden_layers"), step) if each not in dense)
    return Experts(count, per_token, _size(raw, "moe_intermediate_size"), bool(raw.get("norm_topk_prob")), layers)


def _rope(raw: dict[str, Any], positions: int) -> Rope:
    """Older files have rope_theta and rope_scaling, newer ones rope_parameters."""
    stated = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(stated, dict):
        raise LaunchError(f"config.json needs rope_scaling to be an object, got {json.dumps(stated)}")
    given = {key: value for key, value in stated.items() if value is not None}
    kind = str(given.pop("rope_type", given.pop("type", "default")))
    if kind not in _ROPE_KEYS:
        raise LaunchError(f"config.json has the RoPE type {kind!r}; supported are {', '.join(_ROPE_KEYS)}")
    base = (raw.get("rope_parameters") or {}).get("rope_theta") or raw.get("rope_theta") or 10000.0
    theta = _real(given, "rope_theta", base)
    original = _size(given, "original_max_position_embeddings", positions)
    needed, optional = _ROPE_KEYS[kind]
    for key, value in given.items():
        known = key in (*needed, *optional, "rope_theta", "original_max_position_embeddings")
        if not known and (key, value) != ("partial_rotary_factor", 1):
            raise LaunchError(f"config.json has the RoPE parameter {key} = {json.dumps(value)}, which is not supported")
    numbers: dict[str, Any] = {key: _real(given, key) for key in (*needed, *(given.keys() & optional))}
    if theta <= 1:
        raise LaunchError(f"config.json needs rope_theta to be more than 1, got {theta:g}")
    if zero := next((key for key in ("factor", "beta_fast", "beta_slow") if numbers.get(key) == 0), None):
        raise LaunchError(f"config.json needs the RoPE parameter {zero} to be more than 0")
    return Rope(kind, theta, original, **numbers)


def _windows(raw: dict[str, Any], family: str) -> tuple[int, ...]:
    layers = _size(raw, "num_hidden_layers")
    if family == "Llama" and raw.get("sliding_window"):
        raise LaunchError("config.json has a sliding_window, which is not supported for Llama")
    enabled = family == "Mistral" or (family != "Llama" and raw.get("use_sliding_window"))
    window = _size(raw, "sliding_window", 4096) if enabled and raw.get("sliding_window", 4096) else 0
    full_layers = 0 if family in ("Mistral", "Qwen3Moe") else raw.get("max_window_layers", 28)
    kinds = raw.get("layer_types") or ["full_attention"] * min(full_layers, layers) + ["sliding_attention"] * (
        layers - full_layers
    )
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise LaunchError(f"config.json has layer_types that are not supported for {layers} layers: {kinds}")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
