"""What the writers share. Each runs beside its own tool's release of transformers."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast

from benchmarks.tiny_families import FAMILIES
from tests.checkpoints import VOCAB, edit_config, tiny_family

IGNORED = "model.layers.1.self_attn.o_proj"
# Every matrix has whole groups of 128 inputs, which the tools' presets need. Some have less than a block of outputs.
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 16, "moe_intermediate_size": 128}
_SIZES |= {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 16, "linear_value_head_dim": 32, "mamba_head_dim": 32}
_SIZES |= dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size", "moe_latent_size"), 128)
_SIZES |= {"moe_shared_expert_intermediate_size": 128, "linear_key_head_dim": 16}


class Case(NamedTuple):
    family: str
    quantize: Callable  # from one folder to another
    dequantize: Callable  # takes the quantized folder and its tensors, and puts floats in place of the codes


def write(case, root):
    """Makes `quantized`, which is left as the tool saved it, and `plain`, with the values that the tool reads there."""
    config = FAMILIES[case.family]
    sizes = {key: size for key, size in _SIZES.items() if config.get(key)}
    sizes["num_key_value_heads"] = sizes["num_attention_heads"] if "kv_lora_rank" in config else 4
    source, folder, plain = tiny_family(root / "source", case.family, **sizes), root / "quantized", root / "plain"
    tokenizer_of(source).save_pretrained(source)
    case.quantize(source, folder)
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    case.dequantize(folder, tensors)
    _fuse(tensors)
    shutil.copytree(folder, plain, ignore=shutil.ignore_patterns("*.safetensors*", "*quant*"))
    edit_config(plain, quantization_config=...)
    floats = {name: each.float().contiguous() for name, each in tensors.items()}
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    return folder, plain


def _fuse(tensors):
    """Tools split fused matrices into linear layers, under names that transformers cannot load for every family."""
    for at in [name.removesuffix("self_attn.qkv_proj.weight") for name in tensors if name.endswith("qkv_proj.weight")]:
        if f"{at}mlp.gate_proj.weight" in tensors:
            halves = [tensors.pop(f"{at}mlp.{each}_proj.weight") for each in ("gate", "up")]
            tensors[f"{at}mlp.gate_up_proj.weight"] = torch.cat(halves)
    for at in [name.removesuffix("0.gate_proj.weight") for name in tensors if name.endswith("s.0.gate_proj.weight")]:
        count = sum(name.startswith(at) and name.endswith("gate_proj.weight") for name in tensors)
        stacked = partial(_stacked, tensors, at, count)
        gate, up, down = stacked("weight")
        if f"{at}0.gate_proj.bias" not in tensors:
            tensors |= {f"{at}gate_up_proj": torch.cat([gate, up], 1), f"{at}down_proj": down}
            continue
        *biases, tensors[f"{at}down_proj_bias"] = stacked("bias")  # gpt-oss, whose gates and ups alternate
        tensors[f"{at}gate_up_proj_bias"] = torch.stack(biases, -1).flatten(-2)
        tensors |= {f"{at}gate_up_proj": torch.stack([gate.mT, up.mT], -1).flatten(-2), f"{at}down_proj": down.mT}


def _stacked(tensors, at, count, kind):
    names = ([f"{at}{index}.{piece}_proj.{kind}" for index in range(count)] for piece in ("gate", "up", "down"))
    return [torch.stack([*map(tensors.pop, each)]) for each in names]


def tokenizer_of(folder):
    return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<eos>", pad_token="<a>")


def calibration():
    return torch.randint(VOCAB - 3, (2, 160), generator=torch.Generator().manual_seed(0))


def stated(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def taken(tensors, ending):
    """For each name with that ending, the rest of it, and the tensors that start so. It takes them out, but biases."""
    for start in [name.removesuffix(ending) for name in tensors if name.endswith(ending)]:
        names = [name for name in tensors if name.startswith(start) and not name.endswith("bias")]
        yield start, {name.removeprefix(start): tensors.pop(name) for name in names}
