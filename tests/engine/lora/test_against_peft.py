"""Adapters that PEFT wrote give what PEFT computes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.lora.file import AdapterError
from tests.adapters import opened, our_logprobs, peft_logprobs, plain_adapter, write_adapter
from tests.checkpoints import tiny_family
from tests.engine.families.support import EXACT, PROMPT, ROUNDING
from tests.quantized import save_tensors, write_quantized

pytestmark = pytest.mark.slow

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"q_proj": 19, r"1\.mlp\.up_proj": 1}, "alpha_pattern": {"^model.layers.0.*": 3}}
CASES = {  # a family, and PEFT's options
    "all linear": ("llama", {}),
    "patterns": ("qwen3", {"use_rslora": True, "lora_alpha": 3, **PATTERNS}),
    "one layer in bfloat16": ("qwen2", {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1]}),
    "embeddings in float16": ("granite", {"target_modules": ["embed_tokens", "lm_head", "o_proj", *MLP]}),
    "tied embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    "fused": ("phi3", {}),
    "per-layer inputs": ("gemma4 edge", {}),
    "experts": ("qwen3 moe", {"target_modules": ATTENTION, "target_parameters": [*EXPERTS, "mlp.gate.weight"]}),
    "one expert matrix": ("mixtral", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "interleaved experts": ("gpt-oss", {"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 3}}),
    "latent": ("deepseek v3", {}),
    "delta net": ("qwen3 next", {}),
    "mamba": ("nemotron 3", {"target_modules": ["in_proj", "up_proj", "down_proj", "fc1_latent_proj", "v_proj"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_logprobs_are_as_near_to_float32_as_pefts_own_bfloat16(case, tmp_path):
    (family, options), saved_in = CASES[case], getattr(torch, case.partition(" in ")[2] or "float32")
    model = tiny_family(tmp_path / "model", family)
    adapter = write_adapter(model, tmp_path / "adapter", dtype=saved_in, **options)
    check_against_peft(model, model, adapter)


@pytest.mark.parametrize(
    "layout, options",
    [
        ("w4a16 act-order", {"target_modules": ["qkv_proj", "gate_up_proj", "down_proj", "lm_head"]}),
        ("nvfp4 and fp8 modelopt", {"target_modules": ATTENTION, "target_parameters": EXPERTS}),
        ("mxfp4 gpt-oss", {"target_parameters": EXPERTS}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_adapter_applies_to_a_quantized_checkpoint(layout, options, tmp_path):
    quantized, plain = write_quantized(tmp_path, layout)
    check_against_peft(quantized, plain, write_adapter(plain, tmp_path / "adapter", **options))


def test_a_module_for_each_expert_is_as_if_merged(tmp_path):
    """PEFT saved these while transformers had such modules, under the checkpoint's names."""
    quantized, plain = write_quantized(tmp_path, "awq")
    adapter, weights = plain_adapter(plain, tmp_path / "adapter"), load_file(plain / "model.safetensors")
    ours, factors = load_file(adapter / "adapter_model.safetensors"), {}
    for name in [name for name in weights if ".experts." in name]:
        stored = f"base_model.model.{name}".replace(".weight", ".lora_{}.weight")
        key = (
            stored.replace("block_sparse_moe", "mlp").replace("w1", MLP[0]).replace("w3", MLP[1]).replace("w2", MLP[2])
        )
        a, b = (factors.setdefault(stored.format(half), ours[key.format(half)]) for half in "AB")
        weights[name] = weights[name] + 2 * b.float() @ a.float()
    save_file(factors, adapter / "adapter_model.safetensors")
    save_tensors(plain, weights)
    adapted, base = our_logprobs(quantized, adapter, PROMPT[:30], **EXACT)
    _, merged = our_logprobs(plain, adapter, PROMPT[:30], **EXACT)
    assert len(factors) > 24 and (adapted - merged).abs().max() < ROUNDING < (base - merged).abs().median()


def check_against_peft(served, model, adapter):
    """PEFT runs `model`, which has the values of `served` as floats."""
    truth, (adapted, base) = peft_logprobs(model, adapter, PROMPT, torch.float32), our_logprobs(served, adapter, PROMPT)
    exact, _ = our_logprobs(served, adapter, PROMPT[:30], **EXACT)
    our_error, their_error = (
        (adapted - truth).abs(),
        (peft_logprobs(model, adapter, PROMPT, torch.bfloat16) - truth).abs(),
    )
    print(f"ours {our_error.mean():.4f}, PEFT's {their_error.mean():.4f}, {(base - truth).abs().mean():.4f}")
    assert (exact - truth[:29]).abs().max() < ROUNDING
    assert our_error.mean() <= their_error.mean()
    assert (base - truth).abs().median() > 5 * our_error.median(), "the adapter changes too little"


@pytest.mark.parametrize(
    "options, named",
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_plain_lora_is_refused_by_name(options, named, target, tmp_path):
    adapter = write_adapter(target, tmp_path, **options)
    with pytest.raises(AdapterError, match=f"^{named} is "):
        opened(None, adapter)
