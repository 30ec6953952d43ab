"""Tiny checkpoints with random codes, in each tool's layout, beside plain ones that have the same values."""

import random
import re
import shutil
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_config, tiny_family, tiny_model

SIZES = {"hidden_size": 96, "intermediate_size": 160}  # whole groups of 32, but not of 64
E4M3 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SKIPPED = "model.layers.1.self_attn.o_proj"


def in_words(codes, bits):
    """Along the last dimension, with the first in the lowest bits."""
    each = codes.numpy().astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits)
    return torch.from_numpy((each << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32))


def scales_for(shape, block, size, dtype):
    """And the same for each weight. `size` is that of a typical code."""
    blocks = [each or whole for each, whole in zip(block, shape, strict=True)]
    grid = [-(-whole // each) for each, whole in zip(blocks, shape, strict=True)]
    scales = ((torch.rand(grid) + 0.7) * shape[1] ** -0.5 / size).to(dtype)
    return scales, expanded(scales.float(), blocks, shape)


def expanded(table, blocks, shape):
    return table.repeat_interleave(blocks[0], 0).repeat_interleave(blocks[1], 1)[: shape[0], : shape[1]]


def fp8(shape, block, key="weight_scale", dtype=torch.float32):
    codes, (scales, each) = (torch.randn(shape) * 80).clamp(-448, 448).to(E4M3), scales_for(shape, block, 80, dtype)
    stored = {"weight": codes, key: scales.view(()) if block == (0, 0) else scales, "input_scale": torch.ones(())}
    return stored, codes.float() * each


def modelopt_blocks(shape):
    stored, values = fp8(shape, (128, 128))
    return stored | {"weight_scale": stored["weight_scale"][:, None, :, None]}, values


def mxfp8(shape):
    codes, exponents = fp8(shape, (0, 0))[0]["weight"], torch.randint(116, 119, (shape[0], shape[1] // 32))
    values = codes.float() * (2.0 ** (exponents - 127)).repeat_interleave(32, -1)
    return {"weight": codes, "weight_scale": exponents.byte()}, values


def integers(shape, bits, group, dtype, symmetric, act_order=False):
    """Unsigned codes, zero points, scales, each input's group, and the values."""
    middle, group = 1 << bits - 1, group or shape[1]
    codes, (scales, _) = torch.randint(2 * middle, shape), scales_for(shape, (1, group), 0.7 * middle, dtype)
    zeros = torch.full(scales.shape, middle) if symmetric else torch.randint(middle // 2, middle * 3 // 2, scales.shape)
    zeros[5, 0] *= symmetric  # 0 is a special case in GPTQ
    groups = torch.arange(shape[1]) // group
    groups = groups[random.Random(shape[1]).sample(range(shape[1]), shape[1])] if act_order else groups
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales.float()[:, groups]


def compressed_int8(shape):
    codes, _, scales, _, values = integers(shape, 8, 0, torch.bfloat16, True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def compressed_packed(shape, symmetric, group=32):
    codes, zeros, scales, groups, values = integers(shape, 4, group, torch.bfloat16, symmetric, not symmetric)
    stored = {"weight_packed": in_words(codes, 4), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return stored | ({} if symmetric else {"weight_zero_point": in_words(zeros.T, 4).T, "weight_g_idx": groups}), values


def gptq(shape, bits, group, symmetric, act_order=False, first_format=True):
    codes, zeros, scales, groups, values = integers(shape, bits, group, torch.float16, symmetric, act_order)
    qzeros = in_words(zeros.T, bits) - first_format * in_words(torch.ones(32 // bits), bits)
    stored = {"qweight": in_words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}
    return stored | ({"bias": torch.zeros(shape[0]).half()} if first_format else {}), values


def awq(shape, group=32):
    codes, zeros, scales, _, values = integers(shape, 4, group, torch.float16, False)
    order = (torch.arange(0, shape[0], 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    return {"qweight": in_words(codes[order].T, 4), "qzeros": in_words(zeros[order].T, 4), "scales": scales.T}, values


def nvfp4(shape, modelopt=False):
    codes, overall = torch.randint(16, shape), torch.rand(()) * 500 + 1000
    (scales, each), packed = scales_for(shape, (1, 16), 3 / overall, E4M3), in_words(codes, 4).view(torch.uint8)
    if modelopt:
        stored = {"weight": packed, "weight_scale_2": 1 / overall}
    else:
        stored = {"weight_packed": packed, "weight_global_scale": overall[None], "input_global_scale": torch.ones(1)}
    return stored | {"weight_scale": scales}, FP4[codes] * each / overall


def mxfp4(shape):
    codes, exponents = torch.randint(16, shape), torch.randint(121, 124, (*shape[:-1], shape[-1] // 32))
    values = FP4[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, -1)
    return {"weight_packed": in_words(codes, 4).view(torch.uint8), "weight_scale": exponents.byte()}, values


def compressed(format, num_bits, type, strategy, **weights):
    weights |= {"num_bits": num_bits, "type": type, "strategy": strategy}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": [SKIPPED]}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "modules_to_not_convert": [SKIPPED]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_BY_LAYER = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
}
# A class with its own keys or one of FAMILIES, a quantization_config, and what makes a matrix.
LAYOUTS = {
    "fp8 blocks": (
        ("Qwen3Moe", _EXPERTS),
        _FP8 | {"weight_block_size": [32, 64]},
        partial(fp8, block=(32, 64), key="weight_scale_inv"),
    ),
    "fp8 hybrid": (("qwen3.5", None), _FP8 | {"weight_block_size": [32, 32]}, partial(fp8, block=(32, 32))),
    "fp8 latent": (("deepseek v3.2", None), _FP8 | {"weight_block_size": [32, 32]}, partial(fp8, block=(32, 32))),
    "fp8 tensors": (("Phi3", {}), _FP8, partial(fp8, block=(0, 0))),
    "fp8 channels": (
        ("Llama", {}),
        compressed("float-quantized", 8, "float", "channel"),
        partial(fp8, block=(1, 0), dtype=torch.bfloat16),
    ),
    "w8a8": (("Qwen2", {}), compressed("int-quantized", 8, "int", "channel"), compressed_int8),
    "w4a16": (
        ("Llama", {"tie_word_embeddings": True}),
        compressed("pack-quantized", 4, "int", "group", group_size=32),
        partial(compressed_packed, symmetric=True),
    ),
    "w4a16 act-order": (
        ("Phi3", {}),
        compressed("pack-quantized", 4, "int", "group", group_size=32, symmetric=False, actorder="group"),
        partial(compressed_packed, symmetric=False),
    ),
    "nvfp4": (("Llama", {}), compressed("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16), nvfp4),
    "nvfp4 modelopt": (
        ("Qwen3", {}),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        partial(nvfp4, modelopt=True),
    ),
    "nvfp4 and fp8 modelopt": (
        ("Qwen3Moe", _EXPERTS),
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": _BY_LAYER},
        lambda shape: nvfp4(shape, modelopt=True) if 64 in shape else fp8(shape, (0, 0)),
    ),
    "fp8 modelopt": (("Llama", {}), {"quant_method": "modelopt", "quant_algo": "FP8"}, partial(fp8, block=(0, 0))),
    "fp8 modelopt blocks": (("Llama", {}), {"quant_algo": "fp8_pb_wo"}, modelopt_blocks),
    "fp8 fbgemm": (
        ("Llama", {}),
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        partial(fp8, block=(1, 0)),
    ),
    "mxfp8": (("Llama", {}), compressed("mxfp8-quantized", 8, "float", "group", group_size=32), mxfp8),
    "mxfp4": (("Llama", {}), compressed("mxfp4-pack-quantized", 4, "float", "group", group_size=32), mxfp4),
    "mxfp4 gpt-oss": (("gpt-oss", None), {"quant_method": "mxfp4"}, mxfp4),
    "awq": (
        ("Mixtral", {"num_local_experts": 4}),
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
        awq,
    ),
    "gptq": (("Llama", {}), _GPTQ | {"sym": True}, partial(gptq, bits=4, group=32, symmetric=True)),
    "gptq act-order": (
        ("Qwen3Moe", _EXPERTS),
        _GPTQ | {"sym": False, "desc_act": True, "group_size": 64},
        partial(gptq, bits=4, group=64, symmetric=False, act_order=True),
    ),
    "gptq v2 int8": (
        ("Qwen2", {}),
        _GPTQ | {"sym": False, "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        partial(gptq, bits=8, group=0, symmetric=False, first_format=False),
    ),
}


def write_quantized(root, layout, seed=0):
    """Gives its folder, and that of the plain one, which is in float32."""
    (family, keys), plain = LAYOUTS[layout][0], root / "plain"
    if keys is None:
        tiny_family(plain, family, seed=seed, **SIZES)
    else:
        tiny_model(plain, family, seed, **SIZES, **keys)
    return quantize(plain, root / "quantized", layout), plain


def quantize(plain, folder, layout):
    """Gives the matrices of `plain` random values that the layout can hold, and writes them in it to `folder`."""
    (family, _), config, make = LAYOUTS[layout]
    values, stored = load_file(plain / "model.safetensors"), {}
    for name, tensor in values.items():
        if family == "gpt-oss" and name.endswith("_proj"):
            parts, turned = make(tuple(tensor.mT.shape))
            stored[f"{name}_blocks"] = parts["weight_packed"].unflatten(-1, (-1, 16))
            stored[f"{name}_scales"], values[name] = parts["weight_scale"], turned.mT
        elif (
            family != "gpt-oss"
            and re.search(r"((?<!eh)_proj|in_proj_qkv|in_proj_z|with_mqa|wk|wq_b|w\d)\.weight$", name)
            and not name.startswith(SKIPPED)
        ):
            parts, values[name] = make(tuple(tensor.shape))
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        else:
            stored[name] = tensor
    save_tensors(plain, values)
    save_tensors(shutil.copytree(plain, folder), stored)
    return edit_config(folder, quantization_config=config)


def save_tensors(folder, tensors):
    """A value of None leaves the tensor out."""
    kept = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items() if each is not None
    }
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
