"""Replies on the portable tier, whose bits are the same on every processor, change only with the numerics version.

Never edit a digest. Raise NUMERICS_VERSION, say so in the changelog, and add the digests that the failures show.
"""

import hashlib
import json

import pytest

from benchmarks.tiny_families import FAMILIES
from engine.families.config import parse_config
from engine.identity import NUMERICS_VERSION, digest_of
from engine.request import Grammar, SamplingParams
from tests.compat.seeded import EOS, write_model, write_tensors
from tests.engines import replies_of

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
}

PROMPT = [index * index % 251 for index in range(150)]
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
        "llama": "df4c2217d0dd dae960b2eba5 7b366ad2f3d6 736e0c8bf98c d06339541f7b",
        "mistral": "4b990d67a523 fdb64b016881 4a581b7513d9 d01a486f4964 102dc073b9a0",
        "qwen2": "b49f7809275b cc1c0c924ef1 e682b99843d3 d8ad37bbdc4f c4bb3c850141",
        "qwen3": "f2aa6fbae9cb bc26767e9632 4d034f3d737f 5766a94f7c0a f60687c34676",
        "qwen3 moe": "15eeaf509536 d6f563d65065 b29f5c736a35 a91661f9d7f1 cd705af699bc",
        "qwen3 moe in int8": "4a1fe64e74d9 f1d394cdec3c 88de4380e2aa 0fc9a52a0409 e42a51e0d660",
    },
}


def digest(reply):
    rows = [
        [each.id, each.logprob, each.top, each.mask.hex(), each.mask_logprobs.hex(), each.probes.hex()]
        for each in reply.scores + reply.tokens
    ]
    return hashlib.sha256(json.dumps([rows, reply.finish.reason]).encode()).hexdigest()[:12]


# By numerics version and family, for the logprobs of PROMPT.
FAMILY_DIGESTS = {
    2: {
        "llama": "40e858306c10",
        "mistral": "8175d1fbe6a6",
        "qwen2": "6434af3b116a",
        "qwen3": "e33a91cfd234",
        "qwen3 moe": "9def730a24d9",
        "smollm3": "c124bbb9fef3",
        "granite": "7bf2ec095a9a",
        "granite moe": "c235a8d57463",
        "granite moe shared": "269f12ac7650",
        "granite 4": "c2dd2936e86e",
        "granite 4 moe": "8149ebb989dd",
        "olmo2": "cece8c030747",
        "olmo3": "1419bed51116",
        "phi3": "67ecffe5c681",
        "phi4 mini": "0869cb0a55d2",
        "mixtral": "4e949b13bbb8",
        "minimax m2": "7537c178491f",
        "glm4 moe": "ac4b63c67cad",
        "deepseek v2": "f3623af6b9be",
        "deepseek v3": "f16ef18a9e86",
        "deepseek v3.2": "58352a021038",
        "glm4 moe lite": "273a9cd36807",
        "glm5": "f7e2ae9eac65",
        "gpt-oss": "b96e86cdc8e8",
        "gemma2": "bfb2e8db64d6",
        "gemma3": "3f7ee668bd5c",
        "gemma4 edge": "35896512afa1",
        "gemma4 moe": "170ab57e3855",
        "qwen3 next": "f65492eae2c0",
        "qwen3.5": "2ac3435d2499",
        "qwen3.5 moe": "faada599b163",
        "nemotron-h": "0fd3ad591dd1",
        "nemotron 3": "8f5b9c836aff",
        "granite 4 h": "2d95df6fed30",
    },
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_keeps_its_bits(name, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CPU_TIER", "portable")
    shapes = parse_config(FAMILIES[name], FAMILIES[name]["architectures"][0]).shapes
    folder = write_tensors(tmp_path / "model", FAMILIES[name], shapes)
    (reply,) = replies_of(folder, [(PROMPT, SamplingParams(max_new_tokens=8, seed=1, score_from=1))])
    assert digest(reply) == FAMILY_DIGESTS.get(NUMERICS_VERSION, {}).get(name), f'"{name}": "{digest(reply)}",'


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
def test_replies_are_those_of_this_numerics_version(case, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CPU_TIER", "portable")
    family, config, quantization = CASES[case]
    jobs = [(PROMPT, SamplingParams(max_new_tokens=64, seed=1, **each)) for each in REQUESTS.values()]
    replies = replies_of(write_model(tmp_path / "model", family, 2, **config), jobs, quantization=quantization)
    assert [each.finish.reason for each in replies] == ["length", "length", "length", "stop", "length"]
    found = " ".join(map(digest, replies))
    assert found == DIGESTS.get(NUMERICS_VERSION, {}).get(case), f'"{case}": "{found}",'
