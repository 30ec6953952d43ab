"""Llama, and Mistral, which adds a window."""

from engine.families.common import attention, feed_forward, model, prefixes, windows
from engine.families.keys import Keys
from engine.families.rope import read_rope
from engine.families.stored import as_stored
from engine.parts.spec import ModelSpec


def llama(keys: Keys) -> ModelSpec:
    keys.only("sliding_window", 0)
    return _model(keys, biased=keys.flag("attention_bias"))


def mistral(keys: Keys) -> ModelSpec:
    keys.default(sliding_window=4096)
    return _model(keys, biased=False)


def _model(keys: Keys, biased: bool) -> ModelSpec:
    rope = read_rope(keys)
    layers = [
        (attention(keys, at, rope, window, biased), feed_forward(keys, at))
        for at, window in zip(prefixes(keys), windows(keys, lambda index: True), strict=True)
    ]
    return as_stored(model(keys, layers))
