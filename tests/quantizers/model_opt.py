"""NVIDIA's Model Optimizer."""

from copy import deepcopy
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from tests.quantizers.writing import IGNORED, Case, calibration, taken, tokenizer_of


def export(source, folder, preset, also=None, only="*"):
    """`also` is a second preset, which goes for the quantizers that match `only`."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = deepcopy(getattr(mtq, f"{preset}_CFG"))
    for rule in getattr(mtq, f"{also}_CFG")["quant_cfg"] if also else ():
        if "cfg" in rule:
            config["quant_cfg"].append(rule | {"quantizer_name": only.rstrip("*") + rule["quantizer_name"]})
    config["quant_cfg"].append({"quantizer_name": f"{IGNORED}.*", "enable": False})
    export_hf_checkpoint(mtq.quantize(model, config, lambda model: model(calibration())), export_dir=folder)
    tokenizer_of(source).save_pretrained(folder)


def dequantize(folder, tensors):
    for start, parts in taken(tensors, "weight_scale"):
        if start.endswith("."):
            tensors[f"{start}weight"] = _values(parts["weight"], parts["weight_scale"], parts.get("weight_scale_2"))
            continue
        codes, scales = tensors.pop(start[:-1]), parts["weight_scale"]  # gpt-oss's, with the outputs last
        scales = scales.mT if scales.dim() == 3 else scales
        tensors[start[:-1]] = _values(codes.mT.contiguous(), scales, parts.get("weight_scale_2")).mT
    for name in [name for name in tensors if name.endswith((".k_scale", ".v_scale", ".k_bias", ".v_bias"))]:
        del tensors[name]


def _values(codes, scale, double_scale):
    from modelopt.torch.quantization import qtensor

    shape, known = list(codes.shape), {"scale": scale}
    if codes.dtype == torch.uint8:
        shape[-1] *= 2
        kind = qtensor.MXFP4QTensor if double_scale is None else qtensor.NVFP4QTensor
        known |= {"double_scale": double_scale, "block_sizes": {-1: shape[-1] // scale.shape[-1]}}
    elif scale.dtype == torch.uint8:
        kind = qtensor.MXFP8QTensor
    else:
        kind = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
        if scale.dim() == 4:
            known = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
        elif scale.dim() == 1:
            known = {"scale": scale[:, None]}
    return kind(torch.Size(shape), torch.float32, codes).dequantize(torch.float32, **known)


def case(family, preset, **options):
    return Case(family, partial(export, preset=preset, **options), dequantize)


CASES = {
    "fp8 tensors and kv": case("llama", "FP8_DEFAULT", also="FP8_AFFINE_KV"),
    "fp8 tensors gpt-oss": case("gpt-oss", "FP8_DEFAULT"),
    "fp8 channels": case("mixtral", "FP8_PER_CHANNEL_PER_TOKEN"),
    "fp8 blocks": case("qwen3", "FP8_2D_BLOCKWISE_WEIGHT_ONLY"),
    "mxfp8": case("phi3", "MXFP8_DEFAULT"),
    "fp8 tensors granite": case("granite 4 h", "FP8_DEFAULT"),
    "w8a8": case("olmo2", "INT8_DEFAULT"),
    "w8a16": case("qwen2", "INT8_WEIGHT_ONLY"),
    "nvfp4": case("qwen3 moe", "NVFP4_DEFAULT", also="FP8_KV"),
    "nvfp4 latent": case("deepseek v3", "NVFP4_DEFAULT"),
    "nvfp4 gpt-oss": case("gpt-oss", "NVFP4_MLP_ONLY"),
    "nvfp4 nemotron": case("nemotron 3", "MAMBA_MOE_NVFP4_CONSERVATIVE"),
    "nvfp4 gemma": case("gemma4 moe", "NVFP4_EXPERTS_ONLY"),
    "nvfp4 and fp8": case("qwen3.5 moe", "W4A16_NVFP4", also="FP8_DEFAULT", only="*self_attn"),
    "nvfp4 groups of 32": case("mistral", "W4A8_NVFP4_FP8"),
    "mxfp4": case("qwen3 moe", "MXFP4_DEFAULT"),
    "mxfp4 w4a8": case("llama", "W4A8_MXFP4_FP8"),
}
