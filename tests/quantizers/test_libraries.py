"""Checkpoints that compressed-tensors and transformers write or read. The other tools are in checks.py."""

import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from tests import quantized
from tests.quantizers.compare import assert_near_transformers, assert_same_replies, assert_same_values
from tests.quantizers.llm_compressor import decompress
from tests.quantizers.writing import IGNORED, Case, write


def compress(source, folder, scheme):
    """By plain rounding."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).requires_grad_(False)
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head", IGNORED])
    apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "quantization_scheme")):
        weights, overall = layer.quantization_scheme.weights, getattr(layer, "weight_global_scale", None)
        if overall is not None:
            overall.copy_(generate_gparam(*layer.weight.aminmax()))
        low, high = layer.weight.view(*layer.weight_scale.shape, -1).aminmax(dim=-1)
        scales, zeros = calculate_qparams(low, high, weights, overall)
        layer.weight_scale.copy_(scales)
        if not weights.symmetric:
            layer.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(shutil.copytree(source, folder))
    compressor.update_config(folder)


def fine_grained(source, folder, **config):
    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head", IGNORED], **config)
    _in_fp8(source, quantization_config=config).save_pretrained(shutil.copytree(source, folder))


def _in_fp8(folder, **options):
    """Only running the model needs the GPU that it asks for."""
    with patch("transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment"):
        return AutoModelForCausalLM.from_pretrained(folder, **options)


def loaded_as_codes(folder, tensors):
    """With `dequantize`, transformers would pass over the stacked scales that it saved."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    tensors.clear()
    tensors.update(_in_fp8(folder).state_dict())
    for name in [name.removesuffix("_scale_inv") for name in tensors if name.endswith("_scale_inv")]:
        parts = {"weight": tensors[name], "weight_scale_inv": tensors.pop(f"{name}_scale_inv")}
        tensors[name] = Fp8Dequantize(None).convert(parts)["weight"]


def loaded(folder, tensors, config):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config(dequantize=True)
    )
    tensors.clear()
    tensors.update(model.state_dict())


_FP8 = partial(loaded, config=FineGrainedFP8Config)
CASES = {
    **{
        scheme: Case("qwen3", partial(compress, scheme=scheme), decompress)
        for scheme in ("FP8_DYNAMIC", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16", "MXFP8A16")
    },
    "fp8 blocks": Case("qwen3", partial(fine_grained, weight_block_size=(32, 128)), _FP8),
    "fp8 ue8m0": Case("phi3", partial(fine_grained, weight_block_size=(32, 64), scale_fmt="ue8m0"), _FP8),
    "fp8 experts": Case("mixtral", partial(fine_grained, weight_block_size=(32, 128)), loaded_as_codes),
    # Its writer needs a kernel from the Hub, so only the reader is theirs.
    "mxfp4 gpt-oss": Case(
        "gpt-oss", partial(quantized.quantize, layout="mxfp4 gpt-oss"), partial(loaded, config=Mxfp4Config)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_means_what_its_library_takes_it_to(name, tmp_path):
    folder, plain = write(CASES[name], tmp_path)
    assert_same_values(folder, plain)
    assert_near_transformers(folder, plain)
    assert_same_replies(folder)


@pytest.mark.slow
def test_a_comparison_fails_if_one_expert_has_the_scales_of_another(tmp_path):
    folder, plain = write(CASES["fp8 experts"], tmp_path)
    tensors = load_file(folder / "model.safetensors")
    name = min(name for name in tensors if name.endswith("experts.gate_up_proj_scale_inv"))
    tensors[name][0] = tensors[name][1]
    quantized.save_tensors(folder, tensors)
    for check in assert_same_values, assert_near_transformers:
        with pytest.raises(AssertionError):
            check(folder, plain)
