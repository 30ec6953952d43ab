"""The checkpoints, drafters and adapters that the soak alternates between."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.random_model import random_weights, slowed
from benchmarks.tiny_families import FAMILIES
from engine.families.config import load_config
from engine.weights.files import model_folder, weight_files
from tests.adapters import plain_adapter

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
_HYBRID = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}  # whole groups of 32
_HYBRID |= {"linear_value_head_dim": 16, "num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2}
# A recurrence takes in accepted drafts a step late, so with new values of these an update in place depends on drafts.
_UNTRAINED = ".conv1d.", ".A_log", ".dt_bias"
START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Models:
    checkpoints: Sequence[Path]  # the fleet starts on the first
    drafters: Sequence[Path] = ()
    adapters: dict[str, Path] = field(default_factory=dict)
    quantization: str | None = None


def write_models(folder: Path, model: str | None, quantization: str | None) -> Models:
    """By default, of a tiny mixture of experts with recurrent layers. A given model drafts for itself."""
    first = model_folder(model) if model else _write_hybrid(folder / "first")
    checkpoints = [first, write_trained_model(folder / "second", first)]
    drafters = [each if model else _write_drafter(folder / f"{each.name}-drafter", each) for each in checkpoints]
    adapters = [plain_adapter(first, folder / f"content-{seed}", seed, rank=2 + 2 * seed) for seed in range(4)]
    return Models(checkpoints, drafters, {each.name: each for each in adapters}, quantization)


def write_tiny_model(folder: Path, family: str | None = None, **changes: object) -> Path:
    """So small that a minute holds thousands of steps. The default has both dense and expert layers."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer()
    shape = FAMILIES[family] | {"max_position_embeddings": SHAPE["max_position_embeddings"]} if family else SHAPE
    config = shape | changes | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id(END)}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: slowed(name, tensor) for name, tensor in random_weights(load_config(folder)).items()}
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))
    return folder


def _write_hybrid(folder: Path) -> Path:
    """Its recurrences add little, or a drafter without them would never be right."""
    tensors = load_file(path := write_tiny_model(folder, "qwen3.5 moe", **_HYBRID) / "model.safetensors")
    save_file({name: each / (128 if "linear_attn.out_proj" in name else 1) for name, each in tensors.items()}, path)
    return folder


def write_trained_model(folder: Path, source: Path) -> Path:
    """Each weight is moved by so much of itself that even a reply's text soon shows which model wrote it."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (*source.glob("*.json"), *source.glob("*.jinja")):
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    numbers = torch.Generator().manual_seed(0)
    tensors = {name: tensor for path in weight_files(source) for name, tensor in load_file(path).items()}
    for name, tensor in tensors.items():
        if not any(part in name for part in _UNTRAINED):
            tensors[name] = (tensor * torch.empty(tensor.shape).normal_(1, 0.3, generator=numbers)).to(tensor.dtype)
    save_file(tensors, folder / "model.safetensors")
    return folder


def _write_drafter(folder: Path, target: Path) -> Path:
    """The target less its recurrences, which a drafter cannot have. So it is right only some of the time."""
    write_tiny_model(folder, "qwen3.5 moe", **_HYBRID, full_attention_interval=1)
    shared, path = load_file(target / "model.safetensors"), folder / "model.safetensors"
    save_file({name: shared.get(name, tensor * 0) for name, tensor in load_file(path).items()}, path)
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
