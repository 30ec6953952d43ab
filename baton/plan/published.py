"""The shapes of a few published models, so that an estimate needs no network, and a gated model no account."""

from engine.families.config import parse_config
from engine.parts.spec import ModelSpec

_SHAPE_KEYS = (
    "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    " max_position_embeddings"
)
KNOWN_SHAPES = {
    "Qwen/Qwen3-8B": ("Qwen3ForCausalLM", (36, 4096, 12288, 32, 8, 151936, 40960)),
    "meta-llama/Llama-3.1-8B-Instruct": ("LlamaForCausalLM", (32, 4096, 14336, 32, 8, 128256, 131072)),
    "meta-llama/Llama-3.1-70B-Instruct": ("LlamaForCausalLM", (80, 8192, 28672, 64, 8, 128256, 131072)),
}


def known_shape(name: str) -> ModelSpec:
    architecture, sizes = KNOWN_SHAPES[name]
    return parse_config(dict(zip(_SHAPE_KEYS.split(), sizes, strict=True)), architecture)
