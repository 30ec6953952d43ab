"""Reads the keys of config.json, and refuses by name whatever we don't implement."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from engine.errors import LaunchError

# Keys that change the computation, with the values that change nothing. A family that reads one answers for it.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "per_layer_config": ({},),
}
MOST_LAYERS = 1024  #: Layers of a model
MOST_EXPERTS = 4096  #: Experts in a layer
_MOST_SIZE, _LEAST_REAL, _MOST_REAL = 2**31 - 1, 1e-20, 1e20  # kernels take int32 and float32
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Keys:
    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.raw = dict(raw)
        self._read: set[str] = set()

    def default(self, **values: object) -> None:
        """What transformers takes for keys that the file leaves out."""
        self.raw = values | self.raw

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self.raw.get(key) is None else self.raw[key]

    def first_of(self, *keys: str) -> str:
        """Of a key's spellings, the first that the file has."""
        return next((key for key in keys if self.get(key) is not None), keys[0])

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = _MOST_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            self.needs(key, "a positive integer" if least == 1 else f"an integer, {least} or more")
        return value if value <= most else self.needs(key, f"at most {most}")

    def layers(self, key: str = "num_hidden_layers", default: int | None = None, least: int = 1) -> int:
        return self.size(key, default, least, MOST_LAYERS)

    def count(self, key: str, default: int = 0) -> int:
        return self.size(key, default, least=0)

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < float("inf"):
            self.needs(key, "a number, 0 or more")
        is_in_range = not value or _LEAST_REAL <= value <= _MOST_REAL
        return float(value) if is_in_range else self.needs(key, f"between {_LEAST_REAL} and {_MOST_REAL}")

    def positive(self, key: str, default: float | None = None) -> float:
        return self.real(key, default) or self.needs(key, "more than 0")

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        return bool(value) if value in (False, True) else self.needs(key, "true or false")

    def indices(self, key: str) -> list[int]:
        values = self.get(key, [])
        is_valid = isinstance(values, list) and all(type(each) is int for each in values)
        return values if is_valid else self.needs(key, "a list of integers")

    def object(self, key: str) -> dict[str, Any]:
        value = self.get(key) or {}
        return value if isinstance(value, dict) else self.needs(key, "an object")

    def each_layer(self, key: str, default: list[Any], *supported: Any) -> list[Any]:
        """A list with an entry for each layer, as `default` has."""
        values = self.get(key) or default
        if not isinstance(values, list) or len(values) != len(default):
            self.needs(key, f"a list for {len(default)} layers")
        for value in values:
            if value not in supported:
                raise LaunchError(f"config.json has {json.dumps(value)[:80]} in {key}, which is not supported")
        return values

    def only(self, key: str, *supported: Any) -> None:
        if self.get(key) is not None and self.raw[key] not in supported:
            raise LaunchError(f"config.json has {key} = {json.dumps(self.raw[key])[:80]}, which is not supported")

    def needs(self, key: str, what: str) -> NoReturn:
        raise LaunchError(f"config.json needs {key} to be {what}, got {json.dumps(self.raw.get(key))[:80]}")

    def refuse_unread(self) -> None:
        for key, neutral in _NEUTRAL.items():
            if key not in self._read:
                self.only(key, *neutral)
