"""Further variants of the Llama and Qwen configs against transformers, on tiny random checkpoints."""

import json

import pytest
import torch

from tests.checkpoints import edit_config, tiny_family, tiny_model
from tests.engine.families.support import EXACT, PROMPT, ROUNDING, float32_error, ours, theirs

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 5000.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 8.0, **SCALED}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
CASES = {
    "qwen3 moe": ("Qwen3Moe", {**EXPERTS, "norm_topk_prob": True}),
    "qwen3 moe with a dense layer": ("Qwen3Moe", {**EXPERTS, "mlp_only_layers": [0], "tie_word_embeddings": True}),
    "llama": ("Llama", {}),
    "llama tied, sharded, with biases": (
        "Llama",
        {"tie_word_embeddings": True, "attention_bias": True, "shard_size": "30KB"},
    ),
    "llama3 rope": ("Llama", {"rope_parameters": {**LLAMA3, **SCALED}}),
    "linear rope": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "mistral": ("Mistral", {"sliding_window": None, "num_key_value_heads": 6}),
    "mistral window": ("Mistral", {"sliding_window": 21}),
    "qwen2": ("Qwen2", {"head_dim": 8}),
    "qwen2 yarn": ("Qwen2", {"rope_parameters": YARN}),
    "qwen2 window": ("Qwen2", {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 24, "num_key_value_heads": 1}),
    "qwen3 tuned yarn": (
        "Qwen3",
        {"rope_parameters": {**YARN, "beta_fast": 4, "mscale": 1.5, "mscale_all_dim": 0.5, "truncate": False}},
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_except("sharded|tuned yarn|dense layer")
def test_a_family_matches_transformers(case, tmp_path):
    family, config = CASES[case]
    folder = tiny_model(tmp_path, family, **config)
    truth = theirs(folder, torch.float32)
    assert (ours(folder, device="reference", dtype="float32") - truth).abs().max() < 1e-4
    assert (ours(folder) - truth).abs().mean() <= (theirs(folder, torch.bfloat16) - truth).abs().mean()


def test_the_sharded_case_is_sharded(tmp_path):
    family, config = CASES["llama tied, sharded, with biases"]
    assert len(list(tiny_model(tmp_path, family, **config).glob("*.safetensors"))) > 2


@pytest.mark.parametrize("case", ["llama3 rope", "qwen2 yarn", "qwen2 window"])
def test_the_older_config_format_means_the_same(case, tmp_path):
    family, config = CASES[case]
    folder = tiny_model(tmp_path, family, **config)
    expected = ours(folder)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    scaling = None if kind == "default" else {"type": kind, **rope}
    edit_config(folder, rope_parameters=..., layer_types=..., rope_theta=theta, rope_scaling=scaling)
    assert torch.equal(ours(folder), expected)


def test_long_rope_is_chosen_by_the_config_and_never_by_a_length(tmp_path):
    folder, short = tiny_family(tmp_path, "phi4 mini"), PROMPT[:30]
    expected = ours(folder)[:29]
    assert torch.equal(ours(folder, short), expected)
    assert torch.equal(ours(folder, short, context_length=31), expected)
    edit_config(folder, max_position_embeddings=32)
    assert float32_error(ours(folder, short, **EXACT), folder, short) < ROUNDING
