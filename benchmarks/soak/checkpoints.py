"""The two checkpoints that the soak alternates between."""

import json
import shutil
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.random_model import random_weights
from benchmarks.tiny_families import FAMILIES
from engine.families.config import load_config
from engine.weights.files import weight_files

SHAPE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "mlp_only_layers": [0],
    "max_position_embeddings": 2048,
}
START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(folder: Path, family: str | None = None) -> Path:
    """So small that a minute holds thousands of steps. The default has both dense and expert layers."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer()
    shape = FAMILIES[family] | {"max_position_embeddings": SHAPE["max_position_embeddings"]} if family else SHAPE
    config = shape | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id(END)}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_weights(load_config(folder)), folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))
    return folder


def write_perturbed_model(folder: Path, source: Path, spread: float = 0.05) -> Path:
    """The same model after some training: each weight is moved by about `spread` of itself."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (*source.glob("*.json"), *source.glob("*.jinja")):
        shutil.copyfile(path, folder / path.name)
    numbers = torch.Generator().manual_seed(0)
    for path in weight_files(source):
        tensors = {
            name: (tensor * torch.empty(tensor.shape).normal_(1, spread, generator=numbers)).to(tensor.dtype)
            for name, tensor in load_file(path).items()
        }
        save_file(tensors, folder / path.name)
    return folder


def _tokenizer() -> Tokenizer:
    """Bytes, so that replies hold broken characters, and pairs, so that tokens cross a grammar's symbols."""
    merges = [*product("Ġetaoinsrl", "etaoinsrlchu"), *product('{"', '":,}'), (":", "Ġ"), (",", "Ġ")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    # Split into words: the library caches 10,000 of them, and whole prompts would take an hour to fill that.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END])
    return tokenizer
