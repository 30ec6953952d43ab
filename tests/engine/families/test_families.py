"""Each family and each config feature against transformers, on tiny random checkpoints."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine.request import SamplingParams
from tests.checkpoints import VOCAB, edit_config, tiny_model
from tests.engines import replies_of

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
PROMPT = random.Random(0).choices(range(VOCAB), k=150)


def ours(folder, **settings):
    """The logprob of each prompt token after the first."""
    params = SamplingParams(max_new_tokens=0, score_from=1)
    (reply,) = replies_of(folder, [(PROMPT, params)], chunked_prefill_size=64, **settings)
    assert [score.id for score in reply.scores] == PROMPT[1:]
    return torch.tensor([score.logprob for score in reply.scores])


def theirs(folder, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        logprobs = model(torch.tensor([PROMPT])).logits[0, :-1].float().log_softmax(-1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]]


@pytest.mark.parametrize("case", CASES)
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
