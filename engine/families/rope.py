"""RoPE's keys. Older files have rope_theta and rope_scaling, newer ones rope_parameters."""

from dataclasses import replace
from typing import Any

from engine.errors import LaunchError
from engine.families.keys import FULL, SLIDING, Keys
from engine.parts.rope import Rope

_YARN = "attention_factor", "attn_factor", "extrapolation_factor", "mscale", "mscale_all_dim", "truncate"
# For each kind: the numbers that it needs, and the others that it takes.
_NUMBERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "proportional": ((), ("factor",)),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor",), ("beta_fast", "beta_slow", *_YARN)),
    "longrope": (("factor",), ("attention_factor",)),
}
_OTHERS = {"yarn": ("apply_yarn_scaling", "finetuned"), "longrope": ("short_factor", "long_factor")}
_ORIGINAL = "original_max_position_embeddings"
_COMMON = "rope_type", "type", "rope_theta", _ORIGINAL, "partial_rotary_factor"


def stated_rope(keys: Keys) -> dict[str, Any]:
    theta = keys.object("rope_parameters").get("rope_theta") or keys.get("rope_theta") or 10000.0
    stated = keys.object("rope_scaling") or keys.object("rope_parameters")
    stated = {"rope_theta": theta} | {key: value for key, value in stated.items() if value is not None}
    if stated.get("rope_type", stated.get("type")) in ("llama3", "yarn", "longrope") and keys.get(_ORIGINAL):
        stated[_ORIGINAL] = keys.get(_ORIGINAL)  # where Phi-3 and its conversions keep it; it wins in transformers
    return stated


def read_rope(keys: Keys, stated: dict[str, Any] | None = None, partial: bool = False) -> Rope:
    """With `partial`, the family can rotate a part of each head."""
    stated = stated_rope(keys) if stated is None else stated
    given = Keys({key: value for key, value in stated.items() if value is not None})
    kind, positions = str(given.get("rope_type", given.get("type", "default"))), keys.size("max_position_embeddings")
    if kind not in _NUMBERS:
        raise LaunchError(f"config.json has the RoPE type {kind!r}; supported are {', '.join(_NUMBERS)}")
    needed, optional = _NUMBERS[kind]
    for key in sorted(given.raw.keys() - {*needed, *optional, *_OTHERS.get(kind, ()), *_COMMON}):
        given.only(key)
    if partial:
        given.default(partial_rotary_factor=keys.get("partial_rotary_factor"))
    elif kind != "proportional":
        given.only("partial_rotary_factor", 1)
    if (theta := given.real("rope_theta")) <= 1:
        given.needs("rope_theta", "more than 1")
    if (fraction := given.positive("partial_rotary_factor", 1.0)) > 1:
        given.needs("partial_rotary_factor", "at most 1")
    original = given.size(_ORIGINAL, positions)
    if kind == "longrope" or (kind == "yarn" and _ORIGINAL in given.raw):
        given.default(factor=positions / original)
    if not given.get("apply_yarn_scaling", True):
        given.default(attention_factor=1.0)
    numbers: dict[str, Any] = {
        key: given.positive(key) if key in ("factor", "beta_fast", "beta_slow") else given.real(key)
        for key in (*needed, *(given.raw.keys() & optional))
    }
    rope = Rope(kind, theta, original, partial_rotary_factor=fraction, **numbers)
    return replace(rope, pair_factors=_pair_factors(given, positions > original)) if kind == "longrope" else rope


def check_rope(rope: Rope, head_dim: int) -> None:
    if (width := rope.width(head_dim)) % 2 or not width:
        raise LaunchError(f"config.json has a partial_rotary_factor that rotates {width} numbers, which is no pairs")
    if rope.pair_factors and len(rope.pair_factors) != width // 2:
        raise LaunchError(f"config.json needs long_factor and short_factor to have {width // 2} numbers each")


def ropes_by_layer_type(keys: Keys, full_theta: float, sliding_theta: float) -> dict[str, Rope]:
    """Newer files have parameters for each type of layer. In older ones, scaling is for the full layers alone."""
    stated = keys.object("rope_parameters")
    nested = Keys(stated if stated.keys() & {FULL, SLIDING} else {FULL: stated})
    full = {"rope_theta": full_theta} | nested.object(FULL) | keys.object("rope_scaling")
    sliding = {"rope_theta": sliding_theta} | nested.object(SLIDING)
    return {FULL: read_rope(keys, full), SLIDING: read_rope(keys, sliding)}


def _pair_factors(given: Keys, is_extended: bool) -> tuple[float, ...]:
    """transformers changes sets when a sequence outgrows the original length, which would change its earlier pages.

    So the config alone chooses, for every position.
    """
    key = "long_factor" if is_extended else "short_factor"
    factors = given.get(key)
    if not isinstance(factors, list) or not factors:
        given.needs(key, "a list of numbers for longrope")
    return tuple(Keys({key: each}).positive(key) for each in factors)
