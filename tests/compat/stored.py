"""Quantized checkpoints that are the same on every host: one for each kind of `Format`, in a layout that has it."""

import random

import torch
from safetensors.torch import load_file, save_file

from tests.compat.seeded import numbers


def codes(name, rows, row_bytes, dtype=torch.uint8):
    return (numbers(name, (rows, row_bytes)) * 512).to(torch.int8).view(dtype)


def scales(name, rows, columns, size, dtype):
    """With all the digits that the dtype has. `size` is that of a typical code."""
    return ((numbers(f"{name} scales", (rows, columns)) + 1) / (7 * size)).to(dtype)


def fp8(name, outputs, inputs):
    return {
        "weight": (codes(name, outputs, inputs) & 0xF7).view(torch.float8_e4m3fn),  # so none is NaN
        "weight_scale_inv": scales(name, outputs // 32, inputs // 32, 50, torch.float32),
    }


def w8a8(name, outputs, inputs):
    weight = codes(name, outputs, inputs, torch.int8)
    return {"weight": weight, "weight_scale": scales(name, outputs, 1, 70, torch.bfloat16)}


def w4a16(name, outputs, inputs):
    words = codes(name, outputs, inputs // 2, torch.int32)
    return {"weight_packed": words, "weight_scale": scales(name, outputs, inputs // 32, 4, torch.bfloat16)}


def awq(name, outputs, inputs):
    return {
        "qweight": codes(name, inputs, outputs // 2, torch.int32),
        "qzeros": codes(f"{name} zeros", inputs // 32, outputs // 2, torch.int32),
        "scales": scales(name, inputs // 32, outputs, 6, torch.float16),
    }


def gptq(name, outputs, inputs):
    return {
        "qweight": codes(name, inputs // 4, outputs * 4, torch.int32),
        "qzeros": codes(f"{name} zeros", inputs // 32, outputs, torch.int32),
        "scales": scales(name, inputs // 32, outputs, 100, torch.float16),
        "g_idx": torch.tensor(random.Random(inputs).sample(range(inputs), inputs), dtype=torch.int32) // 32,
    }


def nvfp4(name, outputs, inputs):
    return {
        "weight_packed": codes(name, outputs, inputs // 2),
        "weight_scale": scales(name, outputs, inputs // 16, 0.003, torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([1003.0]),
    }


def mxfp4(name, outputs, inputs):
    exponents = codes(f"{name} scales", outputs, inputs // 32) % 3 + 121
    return {"weight_packed": codes(name, outputs, inputs // 2), "weight_scale": exponents}


def compressed(format, num_bits, type, strategy, **weights):
    weights |= {"num_bits": num_bits, "type": type, "strategy": strategy}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


# What makes a matrix's tensors, and the quantization_config.
STORED = {
    "fp8 blocks": (fp8, {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    "w8a8": (w8a8, compressed("int-quantized", 8, "int", "channel")),
    "w4a16": (w4a16, compressed("pack-quantized", 4, "int", "group", group_size=32)),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}),
    "gptq": (gptq, {"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": False, "desc_act": True}),
    "nvfp4": (nvfp4, compressed("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16)),
    "mxfp4": (mxfp4, compressed("mxfp4-pack-quantized", 4, "float", "group", group_size=32)),
}


def replace_projections(folder, make):
    tensors = load_file(path := folder / "model.safetensors")
    for name in [each for each in tensors if each.endswith("_proj.weight")]:
        parts = make(name, *tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    save_file(tensors, path)
    return folder
