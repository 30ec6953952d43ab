"""Replies on the cpu device are the same on every tier and processor, and change only with the numerics version.

Never edit a digest. Raise NUMERICS_VERSION, say so in the changelog, and add the digests that the failures show.
"""

import hashlib
import json

import pytest

from benchmarks.tiny_families import FAMILIES
from engine.device.cpu.library import available_tiers
from engine.families.config import parse_config
from engine.identity import NUMERICS_VERSION, digest_of
from engine.request import Grammar, SamplingParams
from tests.compat.seeded import EOS, write_model, write_tensors
from tests.compat.stored import STORED, replace_projections
from tests.engines import generate, replies_of, running

SCALED = {"factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": True}
CASES = {  # the family, its config and the weights' format
    "llama": ("Llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}, None),
    "mistral": ("Mistral", {"sliding_window": 21}, None),
    "qwen2": ("Qwen2", {"rope_scaling": {"rope_type": "yarn", **SCALED}}, None),
    "qwen3": ("Qwen3", {"rope_theta": 1e6}, None),
    "qwen3 moe": ("Qwen3Moe", EXPERTS, None),
    "qwen3 moe in int8": ("Qwen3Moe", EXPERTS, "int8"),
    "qwen3 moe in int4": ("Qwen3Moe", EXPERTS, "int4"),
    "qwen3 moe in fp8": ("Qwen3Moe", EXPERTS, "fp8"),
}

PROMPT = [index * index % 251 for index in range(150)]
SCORED = PROMPT, SamplingParams(max_new_tokens=8, seed=1, score_from=1)
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", 7, None]}, "minItems": 4, "maxItems": 6}
GRAMMAR = Grammar("json_schema", json.dumps(SCHEMA), (EOS,))
REQUESTS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "choice": 1, "mask": "support"},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2, "logit_bias": {5: 3}},
    "grammar": {"grammar": GRAMMAR, "stop_token_ids": (EOS,)},
    "logprobs": {"score_from": 1, "top_logprobs": 3, "probe_ids": (9, 0)},
}

# By numerics version and case, one for each of REQUESTS.
DIGESTS = {
    2: {
        "llama": "de1929a10603 d04b6b533ed7 bbd8accca4f7 d7c94f8c7bae ae311f2925c2",
        "mistral": "9690b6aa06dc 3f3e7804f3ae 4655744035dd 7868f2104a6f 694d983e96e1",
        "qwen2": "9a71d2a02bf7 bb259f2cd01a 613c0db0742e 4a4c4813a29d c5d6f3d30730",
        "qwen3": "3b664357830d 4de9e691f440 ca989316f63c 74074e6a61e3 670666166566",
        "qwen3 moe": "233499f1477c 06835533c5a5 e8604274efc0 250eb5ea9213 b2a8fd56d5f3",
        "qwen3 moe in int8": "bde6029e0ecd 9df15297c8ac 4fab9308aadb b3d9d85746f6 a968d157b5cc",
        "qwen3 moe in int4": "88411e982201 9d382929382a b916af2a223f 84aec7153240 c25dbae14b1c",
        "qwen3 moe in fp8": "a003385c05c5 7829ccf4f630 7b5d554743a7 507ff98eb135 48d20179d113",
    },
}


FASTEST, *SLOWER = available_tiers()


@pytest.fixture(params=[FASTEST, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOWER)])
def tier(request, monkeypatch):
    monkeypatch.setenv("BATON_CPU_TIER", request.param)


def digest(reply):
    assert reply.finish.reason in ("length", "stop")
    rows = [
        [each.id, each.logprob, each.top, each.mask.hex(), each.mask_logprobs.hex(), each.probes.hex()]
        for each in reply.scores + reply.tokens
    ]
    return hashlib.sha256(json.dumps([rows, reply.finish.reason]).encode()).hexdigest()[:12]


# By numerics version and family, for the logprobs of PROMPT.
FAMILY_DIGESTS = {
    2: {
        "llama": "d6199adaa046",
        "mistral": "fe397e21e67d",
        "qwen2": "b274f329f818",
        "qwen3": "0f0156bfdcdf",
        "qwen3 moe": "7476a5331fba",
        "smollm3": "32bf68df5b4c",
        "granite": "c7cf26157ba6",
        "granite moe": "c66667863042",
        "granite moe shared": "d95f74587a08",
        "granite 4": "bb4d5c0fef38",
        "granite 4 moe": "ada871c9ed3c",
        "olmo2": "75847a1dc499",
        "olmo3": "d7c7f0e0f60e",
        "phi3": "9ddede60ce36",
        "phi4 mini": "102ce7ee308f",
        "mixtral": "6c9d360b5f16",
        "minimax m2": "1c75cf42e13a",
        "glm4 moe": "ce597fffa929",
        "deepseek v2": "831838e1b058",
        "deepseek v3": "7a5803606cbf",
        "deepseek v3.2": "f75fa2d2b0ca",
        "glm4 moe lite": "886c87fe5145",
        "glm5": "b27bae5c3c9d",
        "gpt-oss": "a43bf750f818",
        "gemma2": "6544cc42a45b",
        "gemma3": "342d5120ce7a",
        "gemma4 edge": "cb9d92e74c2a",
        "gemma4 moe": "42050ffaa852",
        "qwen3 next": "4e1aae7a5e55",
        "qwen3.5": "77491e47909d",
        "qwen3.5 moe": "55fab4f9cdd1",
        "nemotron-h": "6507edab8b14",
        "nemotron 3": "1e8e26a1da38",
        "granite 4 h": "ede2a441a9e4",
    },
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_keeps_its_bits(name, tier, tmp_path):
    shapes = parse_config(FAMILIES[name], FAMILIES[name]["architectures"][0]).shapes
    folder = write_tensors(tmp_path / "model", FAMILIES[name], shapes)
    (reply,) = replies_of(folder, [SCORED])
    assert digest(reply) == FAMILY_DIGESTS.get(NUMERICS_VERSION, {}).get(name), f'"{name}": "{digest(reply)}",'


# By numerics version and the layout of a checkpoint, likewise.
STORED_DIGESTS = {
    2: {
        "fp8 blocks": "bc6d01bf5be5",
        "w8a8": "96723acf069b",
        "w4a16": "69672c7f436a",
        "awq": "71aef28a10c3",
        "gptq": "5f0d6741ea73",
        "nvfp4": "c90bed8f6123",
        "mxfp4": "c689f87c47b5",
    },
}


@pytest.mark.parametrize("name", STORED)
def test_each_stored_format_keeps_its_bits(name, tier, tmp_path):
    make, scheme = STORED[name]
    config = FAMILIES["qwen3 moe"] | {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 64}
    shapes = parse_config(config, config["architectures"][0]).shapes
    folder = write_tensors(tmp_path / "model", config | {"quantization_config": scheme}, shapes)
    with running(replace_projections(folder, make)) as engine:
        assert "stored as" in engine.weights.identity.dtype
        (reply,) = generate(engine, [SCORED])
    assert digest(reply) == STORED_DIGESTS.get(NUMERICS_VERSION, {}).get(name), f'"{name}": "{digest(reply)}",'


# Routers' saved state and training jobs hold these, whatever the numerics version.
ARITHMETIC = {
    "llama": "180c020d7ca2670460e5c1d0c9294191",
    "mistral": "39d2ddde8066721f0063099952210fa0",
    "qwen2": "e1cf59a2eb222c0e364a78c6c7c80de1",
    "qwen3": "a9784ae757dd3230a521521325421a30",
    "qwen3 moe": "ca52fef066fba6d187ac8e2952b73d21",
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_stored_state_still_knows_its_model(name):
    spec = parse_config(FAMILIES[name], FAMILIES[name]["architectures"][0])
    assert digest_of(spec.arithmetic) == ARITHMETIC[name]


@pytest.mark.parametrize("case", CASES)
def test_replies_are_those_of_this_numerics_version(case, tier, tmp_path):
    family, config, quantization = CASES[case]
    jobs = [(PROMPT, SamplingParams(max_new_tokens=64, seed=1, **each)) for each in REQUESTS.values()]
    replies = replies_of(write_model(tmp_path / "model", family, 2, **config), jobs, quantization=quantization)
    assert [each.finish.reason for each in replies] == ["length", "length", "length", "stop", "length"]
    found = " ".join(map(digest, replies))
    assert found == DIGESTS.get(NUMERICS_VERSION, {}).get(case), f'"{case}": "{found}",'
