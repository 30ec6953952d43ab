"""The run's own checkpoints, each written once: random weights of published shapes, or toys for a rehearsal."""

import gc
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_letters
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu_run.stage import Stage
from benchmarks.random_model import (
    DEEPSEEK_V32,
    GPT_OSS_20B,
    LLAMA_8B,
    NEMOTRON_H_8B,
    QWEN3_5_0_8B,
    QWEN3_30B_A3B,
    Shapes,
    block_shapes,
    write_random_model,
)
from benchmarks.tiny_families import FAMILIES
from engine.assemble import Engine, assemble
from engine.families.config import load_config
from engine.limits import GPU_DEFAULTS
from engine.settings import Settings

_REAL = {"dense": LLAMA_8B, "MoE": QWEN3_30B_A3B | {"num_hidden_layers": 12}}  # 8B numbers each
_TOY = {
    "vocab_size": 320,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
_TOYS = {
    "dense": LLAMA_8B | _TOY | {"intermediate_size": 64},
    "MoE": QWEN3_30B_A3B | _TOY | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
KINDS = tuple(_REAL)
# A few layers for each other kind of part, and its toy.
_PARTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "window": (GPT_OSS_20B | {"num_hidden_layers": 2}, FAMILIES["gpt-oss"] | {"sliding_window": 5}),
    "DeltaNet": (QWEN3_5_0_8B | {"num_hidden_layers": 8}, FAMILIES["qwen3.5"]),
    "Mamba": (
        NEMOTRON_H_8B | {"hybrid_override_pattern": "M-M*M-"},
        FAMILIES["nemotron-h"] | {"hybrid_override_pattern": "M*"},
    ),
    "latent": (
        DEEPSEEK_V32 | {"num_hidden_layers": 2},
        FAMILIES["deepseek v3.2"] | {"num_hidden_layers": 1, "index_topk": 5},
    ),
}
PART_KINDS = tuple(_PARTS)
_END = "<|end|>"
_TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"


def shape_of(stage: Stage, kind: str, layers: int | None = None) -> dict[str, Any]:
    if kind in _PARTS:
        return _PARTS[kind][stage.rehearses]
    return (_TOYS if stage.rehearses else _REAL)[kind] | ({"num_hidden_layers": layers} if layers else {})


def model(stage: Stage, kind: str, layers: int | None = None, seed: int = 0) -> Path:
    shape = shape_of(stage, kind, layers)
    folder = stage.work / f"{kind}-{shape.get('num_hidden_layers')}-{seed}"
    if not (last := folder / "tokenizer_config.json").exists():
        write_random_model(folder, shape | {"eos_token_id": shape["vocab_size"] - 1}, seed=seed)
        _tokenizer(shape["vocab_size"]).save(str(folder / "tokenizer.json"))
        last.write_text(json.dumps({"eos_token": _END, "chat_template": _TEMPLATE}))
    return folder


def eagle3_head(target: Path) -> dict[str, Any]:
    """The settings for a head in SpecForge's layout."""
    config, folder = load_config(target), target.with_name(f"{target.name}-head")
    width, taps = config.hidden_size, [0, config.depth // 2, config.depth - 1]
    shapes: Shapes = {"fc.weight": (width, 3 * width), "norm.weight": (width,), "midlayer.hidden_norm.weight": (width,)}
    shape = json.loads((target / "config.json").read_text()) | {"eagle_aux_hidden_state_layer_ids": taps}
    write_random_model(folder, shape, shapes | block_shapes(shape, "midlayer.", 2 * width))
    return {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(folder)}


def dflash_head(target: Path) -> dict[str, Any]:
    """The settings for a head in z-lab's layout."""
    config, folder = load_config(target), target.with_name(f"{target.name}-dflash")
    width, own = config.hidden_size, {"block_size": 16, "mask_token_id": 0, "target_layer_ids": [0, config.depth - 1]}
    shapes: Shapes = {"fc.weight": (width, 2 * width), "norm.weight": (width,), "hidden_norm.weight": (width,)}
    shape = json.loads((target / "config.json").read_text()) | {"num_hidden_layers": 1, "dflash_config": own}
    write_random_model(folder, shape, shapes | block_shapes(shape, "layers.0.", width))
    return {"speculative_algorithm": "DFLASH", "speculative_draft_model_path": str(folder)}


@contextmanager
def engine_of(folder: Path, **settings: Any) -> Iterator[Engine]:
    """With a GPU's defaults."""
    gc.collect()  # torch keeps an earlier engine's memory for that engine's streams
    torch.cuda.empty_cache()
    engine = assemble(Settings.of(model_path=str(folder), device="cuda", **GPU_DEFAULTS | settings))
    with closing(engine.device):
        yield engine


def _tokenizer(size: int) -> Tokenizer:
    """Bytes, then pairs and triples, so that tokens cross a grammar's symbols."""
    letters = f"{ascii_letters}Ġ"
    pairs = product(f'{{}}":,0123456789{letters}', repeat=2)
    triples = product(map("".join, product(letters, repeat=2)), letters)
    merges = list(islice(chain(pairs, triples), size - 257))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [(a, b) for a, b in merges]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    assert tokenizer.get_vocab_size() == size
    return tokenizer
