"""GPTQModel."""

import re
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import torch

from tests.quantizers.writing import IGNORED, Case, calibration, taken, tokenizer_of


def _tool():
    """It matches names with pypcre, which has no wheel. Python's own module knows those patterns too."""
    flags = SimpleNamespace(CASELESS=re.IGNORECASE, DOTALL=re.DOTALL, MULTILINE=re.MULTILINE)
    vars(sys.modules.setdefault("pcre", ModuleType("pcre"))).update(vars(re), Flag=flags)
    import gptqmodel

    return gptqmodel


def quantize(source, folder, dynamic=None, **config):
    tool, dynamic = _tool(), {f"-:{re.escape(IGNORED)}": {}} | (dynamic or {})
    config = tool.QuantizeConfig(dynamic=dynamic, device="cpu", offload_to_disk=False, **config)
    model = tool.GPTQModel.load(str(source), config, dtype=torch.bfloat16)
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration().tolist()]
    model.quantize(rows, tokenizer=tokenizer_of(source), backend=_backend(config))
    model.save(str(folder))


def _backend(config):
    return _tool().BACKEND[f"{config.method.name}_TORCH"]


def dequantize(folder, tensors):
    """By the layers that it serves with."""
    tool = _tool()
    model = tool.GPTQModel.load(
        str(folder), device="cpu", backend=_backend(tool.QuantizeConfig.from_pretrained(folder))
    )
    for start, parts in taken(tensors, "qweight"):
        (layer,) = [each for each in model.modules() if _same(getattr(each, "qweight", None), parts["qweight"])]
        layer.scales = parts["scales"].float()  # it would round them to the model's dtype
        tensors[f"{start}weight"] = _weights(layer).T


def _same(held, stored):
    return isinstance(held, torch.Tensor) and torch.equal(held, stored)


def _weights(layer):
    if hasattr(layer, "dequantize_weight"):
        return layer.dequantize_weight()
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    return dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, layer.bits, layer.group_size)


def case(family, **config):
    return Case(family, partial(quantize, **config), dequantize)


_MIXED = {r"+:.*\.down_proj": {"bits": 8, "group_size": 32}, r"+:.*\.v_proj": {"group_size": 64, "sym": False}}
CASES = {
    "gptq": case("llama", bits=4, group_size=128),
    "gptq asymmetric": case("phi3", bits=4, group_size=32, sym=False),
    "gptq act-order": case("mixtral", bits=4, group_size=32, desc_act=True),
    "gptq v2 act-order": case("qwen2", bits=4, group_size=64, sym=False, desc_act=True, format="gptq_v2"),
    "gptq int8 rows": case("mistral", bits=8, group_size=-1, sym=False, act_group_aware=False),
    "gptq mixed": case("qwen3", bits=4, group_size=128, dynamic=_MIXED),
    "awq": case("mistral", bits=4, group_size=32, method="awq", format="gemm"),
}
