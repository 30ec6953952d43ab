"""Adapters that PEFT wrote give what PEFT computes."""

import pytest
import torch

from engine.lora.file import AdapterError
from tests.adapters import opened, our_logprobs, peft_logprobs, write_adapter
from tests.checkpoints import tiny_family
from tests.engine.families.support import EXACT, PROMPT, ROUNDING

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
    truth, (adapted, base) = peft_logprobs(model, adapter, PROMPT, torch.float32), our_logprobs(model, adapter, PROMPT)
    exact, _ = our_logprobs(model, adapter, PROMPT[:30], **EXACT)
    our_error, their_error = (
        (adapted - truth).abs(),
        (peft_logprobs(model, adapter, PROMPT, torch.bfloat16) - truth).abs(),
    )
    print(f"{case}: ours {our_error.mean():.4f}, PEFT's {their_error.mean():.4f}, {(base - truth).abs().mean():.4f}")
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
