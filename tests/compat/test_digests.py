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
from tests.adapters import opened, plain_adapter, with_adapters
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
        "llama": "2122b6852c95 8f7119cb087d 7cd890a5d896 a33059d40f42 081875dc04e5",
        "mistral": "f7ff2cc1a674 0bd1d9e7cc16 fda03a8ace6b bb461f83ed74 0614040fa85d",
        "qwen2": "7505da51bd20 5e6ddb71a61c 73ed65d64939 75efe28b6ea8 90dda2d8e71c",
        "qwen3": "c6ff3c953aca 8a3d57a516a8 19d59a63e77a 00002a43dbe8 93b22aec83f0",
        "qwen3 moe": "ab515b61ee8a 79aecfd8cfc3 e7c96ea0b96b ebb1598f2135 441078952d71",
        "qwen3 moe in int8": "4b9e3a06c796 a057674468e5 8be7c468fbd8 d19da603976e 5cbeb1e7828b",
        "qwen3 moe in int4": "758f99237d8a aa6d3f8c0876 b1e74eaf1507 9c54e312fc76 ca0311b91eb9",
        "qwen3 moe in fp8": "78be871e04e0 87789bf805d0 9729d50def32 2dbb3470ae97 03e66b567f70",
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
        "llama": "431d1ec21d2c",
        "mistral": "23a302aa3412",
        "qwen2": "9e23a1891155",
        "qwen3": "d668987527c9",
        "qwen3 moe": "fa642f564c66",
        "smollm3": "7f57a8d55aa5",
        "granite": "1aec1247177a",
        "granite moe": "67b3c297c881",
        "granite moe shared": "65503e014346",
        "granite 4": "9eeb7053296e",
        "granite 4 moe": "32bf205b5d27",
        "olmo2": "4d9fe9f37f02",
        "olmo3": "1f2c4db01b14",
        "phi3": "fe5ffe3603ec",
        "phi4 mini": "e02fa6a281f9",
        "mixtral": "52f54a858c8d",
        "minimax m2": "e00a063720ff",
        "glm4 moe": "2e2a0ad1e4d8",
        "deepseek v2": "da76666260d8",
        "deepseek v3": "05960e33dffd",
        "deepseek v3.2": "d054be5bd5ca",
        "glm4 moe lite": "dd22f01ad7ea",
        "glm5": "52b3b41d9792",
        "gpt-oss": "077f9cb1a97f",
        "gemma2": "c6215affbea6",
        "gemma3": "4388cda8d8aa",
        "gemma4 edge": "8ab2351630b1",
        "gemma4 moe": "f5f5c3d1c1e2",
        "qwen3 next": "c2e239e22c92",
        "qwen3.5": "8d8dec275f65",
        "qwen3.5 moe": "6f77022203d3",
        "nemotron-h": "5381d199eafe",
        "nemotron 3": "4a25fde6fee3",
        "granite 4 h": "284aca0d56ec",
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
        "fp8 blocks": "d40bb75ff139",
        "w8a8": "873cff6c89d0",
        "w4a16": "97ab0148bbed",
        "awq": "b31f779c2a8b",
        "gptq": "4959ad20dda1",
        "nvfp4": "fc36744da4cb",
        "mxfp4": "401b51df8834",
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


# By numerics version and family, with an adapter on every matrix.
ADAPTER_DIGESTS = {2: {"qwen3 moe": "d8f22b15933b", "deepseek v3": "b44bd04f6e9f"}}


@pytest.mark.parametrize("name", ADAPTER_DIGESTS[2])
def test_an_adapter_keeps_its_bits(name, tier, tmp_path):
    shapes = parse_config(FAMILIES[name], FAMILIES[name]["architectures"][0]).shapes
    with running(folder := write_tensors(tmp_path / "model", FAMILIES[name], shapes)) as engine:
        id = opened(engine, plain_adapter(folder, tmp_path / "adapter", rank=20, targets=[""]))
        adapted, base = map(digest, generate(engine, with_adapters([SCORED] * 2, [id, ""])))
    assert base == FAMILY_DIGESTS.get(NUMERICS_VERSION, {}).get(name) != adapted
    assert adapted == ADAPTER_DIGESTS.get(NUMERICS_VERSION, {}).get(name), f'"{name}": "{adapted}",'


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
