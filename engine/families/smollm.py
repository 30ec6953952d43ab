"""SmolLM3: every fourth layer has no RoPE."""

from engine.families.common import attention, feed_forward, model, prefixes, windows
from engine.families.keys import Keys
from engine.families.rope import read_rope
from engine.parts.spec import ModelSpec


def smollm3(keys: Keys) -> ModelSpec:
    keys.default(rope_theta=2e6, num_key_value_heads=4, tie_word_embeddings=True)
    rope, names, interval = read_rope(keys), prefixes(keys), keys.size("no_rope_layer_interval", 4)
    # Despite the key's name, 1 means that a layer rotates.
    rotates = keys.each_layer("no_rope_layers", [(index + 1) % interval > 0 for index in range(len(names))], 0, 1)
    each = windows(keys, lambda index: keys.flag("use_sliding_window") and not rotates[index])
    layers = [
        (attention(keys, at, rope if turns else None, window, keys.flag("attention_bias")), feed_forward(keys, at))
        for at, turns, window in zip(names, rotates, each, strict=True)
    ]
    return model(keys, layers)
