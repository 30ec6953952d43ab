"""The run's own checkpoints, each written once: random weights of published shapes, or toys for a rehearsal."""

import gc
import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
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
    write_random_model,
)
from benchmarks.tiny_families import FAMILIES
from engine.assemble import Engine, assemble
from engine.limits import GPU_DEFAULTS
from engine.settings import Settings
from engine.weights.torch_file import read_torch_file
from tests.checkpoints import edit_config
from tests.quantized import fp8, gptq, save_tensors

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
TOY = "toy"  # a kind that is small on a GPU too, and in safetensors, as an update from disk must be
# The interpreter's time goes by the number of programs, and so of heads, experts and a state's columns.
_TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
_SMALL_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 4}
_SMALL_MAMBA = {"hybrid_override_pattern": "M*", "n_groups": 1, "mamba_num_heads": 2, "mamba_head_dim": 4}
_SMALL_LATENT = {"num_hidden_layers": 1, "num_key_value_heads": 2, "index_topk": 5}
_SMALL_LATENT |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
# A few layers for each other kind of part, and its toy.
_PARTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "window": (
        GPT_OSS_20B | {"num_hidden_layers": 2},
        FAMILIES["gpt-oss"] | _TWO_HEADS | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    ),
    "DeltaNet": (QWEN3_5_0_8B | {"num_hidden_layers": 8}, FAMILIES["qwen3.5"] | _TWO_HEADS | _SMALL_DELTA),
    "Mamba": (
        NEMOTRON_H_8B | {"hybrid_override_pattern": "M-M*M-"},
        FAMILIES["nemotron-h"] | _TWO_HEADS | _SMALL_MAMBA,
    ),
    "latent": (
        DEEPSEEK_V32 | {"num_hidden_layers": 2, "n_routed_experts": 16},  # only its prediction layer has experts
        FAMILIES["deepseek v3.2"] | _TWO_HEADS | _SMALL_LATENT,
    ),
}
PART_KINDS = tuple(_PARTS)
# The plain kind that each is shaped like, and its layers.
_QUANTIZED = {"GPTQ dense": ("dense", 4), "FP8 MoE": ("MoE", 2), "FP8 hybrid": ("DeltaNet", None)}
_DISTINCT = 3  # quantized matrices of each shape; drawing them all would take much of a stage
_END = "<|end|>"
_TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"


def shape_of(stage: Stage, kind: str, layers: int | None = None) -> dict[str, Any]:
    if kind == TOY:
        return _TOYS["dense"] | {"num_key_value_heads": 2}  # one for each of two ranks
    if kind in _QUANTIZED:
        kind, layers = _QUANTIZED[kind][0], 1 if stage.rehearses else _QUANTIZED[kind][1]
    if kind in _PARTS:
        return _PARTS[kind][stage.rehearses]
    return (_TOYS if stage.rehearses else _REAL)[kind] | ({"num_hidden_layers": layers} if layers else {})


def model(stage: Stage, kind: str, layers: int | None = None, seed: int = 0) -> Path:
    shape = shape_of(stage, kind, layers)
    folder = stage.work / f"{kind}-{shape.get('num_hidden_layers')}-{seed}"
    if not (last := folder / "tokenizer_config.json").exists():
        write_random_model(folder, shape | {"eos_token_id": shape["vocab_size"] - 1}, seed=seed)
        if kind in _QUANTIZED:
            _quantize(folder, kind, 32 if stage.rehearses else 128)
        elif kind == TOY:
            save_tensors(folder, read_torch_file(plain := folder / "pytorch_model.bin"))
            plain.unlink()
        _tokenizer(shape["vocab_size"]).save(str(folder / "tokenizer.json"))
        last.write_text(json.dumps({"eos_token": _END, "chat_template": _TEMPLATE}))
    return folder


@contextmanager
def engine_of(folder: Path, **settings: Any) -> Iterator[Engine]:
    """With a GPU's defaults."""
    gc.collect()  # torch keeps an earlier engine's memory for that engine's streams
    torch.cuda.empty_cache()
    engine = assemble(Settings.of(model_path=str(folder), device="cuda", **GPU_DEFAULTS | settings))
    with closing(engine.device):
        yield engine


def _quantize(folder: Path, kind: str, group: int) -> None:
    """Gives the projections random codes, in the layout of the kind's tool."""
    make: Callable[..., Any] = partial(fp8, block=(group, group), key="weight_scale_inv")
    config: dict[str, Any] = {"quant_method": "fp8", "weight_block_size": [group, group]}
    if kind.startswith("GPTQ"):
        make = partial(gptq, bits=4, group=group, symmetric=False, act_order=True)
        config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": False, "desc_act": True}
    drawn, stored = cache(lambda shape, turn: make(shape)[0]), dict[str, torch.Tensor]()
    for index, (name, tensor) in enumerate(read_torch_file(plain := folder / "pytorch_model.bin").items()):
        if name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            parts = drawn(tuple(tensor.shape), index % _DISTINCT)
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        else:
            stored[name] = tensor
    save_tensors(edit_config(folder, quantization_config=config), stored)
    plain.unlink()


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
