"""Checkpoints of random weights, in the shapes of published models."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.families.config import load_config
from engine.families.heads import head_blocks
from engine.parts.spec import ModelSpec

Shapes = dict[str, tuple[int, ...]]

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000,
}
QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
}
QWEN3_5_0_8B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262144,
    "rope_theta": 10000000,
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "max_position_embeddings": 131072,
}
NEMOTRON_H_8B = {
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-",
    "num_attention_heads": 32,
    "max_position_embeddings": 16384,
}
DEEPSEEK_V32 = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 163840,
}
_SHIFT = 72  # between overlapping tensors
_PERIOD = 8_388_617  # a prime, so that no two rows are equal. Drawing every number would take longer than a stage.


def write_random_model(folder: Path, config: dict[str, Any], shapes: Shapes | None = None, seed: int = 0) -> Path:
    """`shapes` replace those of a whole model.

    Tensors with as many inputs overlap in one run of numbers, each from its own start. So no two are equal, and yet an
    8B model takes 1 GB of disk.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes, numbers, tensors = shapes or load_config(folder).shapes, torch.Generator().manual_seed(seed), {}
    for inputs in sorted({shape[1:] for shape in shapes.values()}):
        alike = {name: shape for name, shape in shapes.items() if shape[1:] == inputs}
        length = max(map(math.prod, alike.values())) + _SHIFT * len(alike)
        run = _random((min(length, _PERIOD),), inputs, numbers).repeat(-(-length // _PERIOD))
        for index, (name, shape) in enumerate(alike.items()):
            tensors[name] = slowed(name, run[index * _SHIFT :][: math.prod(shape)].view(shape))
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder


def slowed(name: str, tensor: Tensor) -> Tensor:
    """A recurrence's heads must remember for tens to hundreds of tokens, or a wrong state would soon leave no trace."""
    return tensor - torch.linspace(3, 6, len(tensor), dtype=tensor.dtype) if name.endswith(".A_log") else tensor


def random_weights(config: ModelSpec) -> dict[str, Tensor]:
    numbers = torch.Generator().manual_seed(0)
    return {name: _random(shape, shape[1:], numbers) for name, shape in config.shapes.items()}


def _random(shape: tuple[int, ...], inputs: tuple[int, ...], numbers: torch.Generator) -> Tensor:
    centre, spread = (0, 1.3 * inputs[-1] ** -0.5) if inputs else (1, 0.2)
    return torch.empty(shape, dtype=torch.bfloat16).normal_(centre, spread, generator=numbers)


def block_shapes(config: dict[str, Any], prefix: str, inputs: int) -> Shapes:
    """Of a draft head's block, which is dense whatever its target is. Its attention reads `inputs` numbers."""
    block = head_blocks(config, [prefix], ())
    parts = replace(block.attention, inputs=inputs), *block.layers[0][1:]
    return dict(tensor for part in parts for each in part.weights() for tensor in each.tensors)
