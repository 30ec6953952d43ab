"""llm-compressor writes, and compressed-tensors reads."""

import re
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.quantizers.writing import IGNORED, Case, calibration, stated, taken, tokenizer_of

_ROUTERS = r"re:.*\.(gate|router|router\.layer|router\.proj|shared_expert_gate)$"
_IGNORE = "lm_head", IGNORED, _ROUTERS
_FP8_KV = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


def group(*targets, **weights):
    return {"targets": list(targets or ["Linear"]), "weights": {"num_bits": 4, "type": "int"} | weights}


def oneshot(source, folder, modifier="QuantizationModifier", ignore=_IGNORE, **recipe):
    import llmcompressor.modifiers.quantization as modifiers
    from datasets import Dataset
    from llmcompressor import oneshot

    model, ids = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16), calibration()
    dataset = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    recipe |= {} if "config_groups" in recipe else {"targets": "Linear"}
    recipe = getattr(modifiers, modifier)(ignore=list(ignore), **recipe)
    tokenizer = tokenizer_of(source)
    pipeline = "sequential" if modifier == "GPTQModifier" else "basic"
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=dataset, pipeline=pipeline)
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)
    return model


def repacked(source, folder, scheme):
    """Each layer's experts are stacked. compressed-tensors cannot read that, so they are first saved apart."""
    from llmcompressor.modeling import repack_moe

    repack_moe(oneshot(source, folder.with_name("apart"), scheme=scheme)).save_pretrained(folder)
    tokenizer_of(source).save_pretrained(folder)


def decompress_apart(folder, tensors):
    tensors.clear()
    tensors.update(load_file(folder.with_name("apart") / "model.safetensors"))
    decompress(folder.with_name("apart"), tensors)


def model_free(source, folder, scheme):
    from llmcompressor import model_free_ptq

    model_free_ptq(source, folder, scheme, ignore=[*_IGNORE, "model.embed_tokens"], max_workers=1, device="cpu")


def decompress(folder, tensors):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(stated(folder))
    schemes = list(config.config_groups.values())
    for start, parts in taken(tensors, "weight_scale"):
        scheme = next((each for each in schemes if _names(each.targets, start[:-1])), schemes[0])
        compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
        if parts["weight_scale"].dtype != torch.uint8:
            parts["weight_scale"] = parts["weight_scale"].float()
        if hasattr(compressor, "decompress_weight"):  # the older interface
            tensors[f"{start}weight"] = compressor().decompress_weight(parts, scheme.weights)
            continue
        with _fp4_in_float32() if "weight_global_scale" in parts else nullcontext():
            tensors[f"{start}weight"] = compressor.decompress(parts, scheme)["weight"]
    for name in [name for name in tensors if name.endswith((".q_scale", ".k_scale", ".v_scale"))]:
        del tensors[name]


def _names(targets, module):
    return any(re.match(each[3:], module) if each.startswith("re:") else each == module for each in targets)


def _fp4_in_float32():
    """It would round each weight to bfloat16."""
    from compressed_tensors.compressors.nvfp4 import base

    return patch.object(base, "unpack_fp4_from_uint8", partial(base.unpack_fp4_from_uint8, dtype=torch.float32))


def case(family, scheme=None, *groups, **recipe):
    recipe |= {"scheme": scheme} if scheme else {"config_groups": dict(zip("abc", groups, strict=False))}
    return Case(family, partial(oneshot, **recipe), decompress)


_ATTENTION, _MLP = r"re:.*self_attn\.\w+_proj$", r"re:.*mlp\..*_proj$"
CASES = {
    "fp8 blocks": case("qwen3 moe", "FP8_BLOCK"),
    "fp8 blocks latent": case("deepseek v3", "FP8_BLOCK"),
    "fp8 channels": case("llama", "FP8_DYNAMIC"),
    "fp8 channels granite": case("granite 4 h", "FP8_DYNAMIC"),
    "fp8 channels gemma": case("gemma4 moe", "FP8_DYNAMIC"),
    "fp8 tensors and kv": case("phi3", "FP8", kv_cache_scheme=_FP8_KV),
    "w8a8": case("qwen2", "W8A8"),
    "w8a16 everywhere": case(
        "mistral", None, group("Linear", "Embedding", num_bits=8, strategy="channel", symmetric=False), ignore=()
    ),
    "w4a8": case("qwen3", "W4A8"),
    "w4a16": case("mixtral", "W4A16"),
    "w4a16 gpt-oss": case("gpt-oss", "W4A16"),
    "w4a16 asymmetric": case("qwen3.5 moe", "W4A16_ASYM"),
    "w4a16 gptq": case("llama", "W4A16", modifier="GPTQModifier", actorder="weight"),
    "mixed": case("qwen3 moe", None, group(_ATTENTION, num_bits=8, type="float"), group(_MLP, group_size=32)),
    "nvfp4": case("glm4 moe", "NVFP4"),
    "nvfp4 nemotron": case("nemotron 3", "NVFP4A16"),
    "mxfp4": case("qwen3 next", "MXFP4"),
    "mxfp8": case("gemma3", "MXFP8"),
    "stacked nvfp4": Case("gemma4 moe", partial(repacked, scheme="NVFP4"), decompress_apart),
    "stacked w4a16": Case("gemma4 moe", partial(repacked, scheme="W4A16_ASYM"), decompress_apart),
    "model-free fp8 blocks": Case("minimax m2", partial(model_free, scheme="FP8_BLOCK"), decompress),
    "model-free nvfp4": Case("qwen3 moe", partial(model_free, scheme="NVFP4A16"), decompress),
}
