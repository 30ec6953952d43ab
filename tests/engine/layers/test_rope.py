"""RoPE tables have the same bits on every processor, and are as near to transformers' as float32 allows."""

import hashlib
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from engine.errors import LaunchError
from engine.families.config import parse_config
from engine.layers.rope import rope_frequencies, rotation_table

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6, "original_max_position_embeddings": 32768}
ROPES = {
    "plain": {"rope_type": "default", "rope_theta": 1e6},
    "linear": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4},
    "llama3": {**LLAMA3, "rope_theta": 5e5, "original_max_position_embeddings": 8192},
    "yarn": YARN,
    "tuned yarn": {**YARN, "beta_fast": 4, "mscale": 1.5, "mscale_all_dim": 0.5, "truncate": False},
}
SHAPE = {"vocab_size": 8, "hidden_size": 128, "intermediate_size": 8, "num_attention_heads": 1}
SHAPE |= {"num_hidden_layers": 1, "max_position_embeddings": 131072}
DIGESTS = {
    "plain": "8c8db706da80d122",
    "linear": "d0da052ccdf57fcb",
    "llama3": "6b9265e04c3a7b43",
    "yarn": "b72eafdfc24754b3",
    "tuned yarn": "939cd5cd70bc99c1",
}

DIGEST_TABLES = """
import hashlib, json, sys
from engine.families.config import parse_config
from engine.layers.rope import rotation_table

for raw in json.loads(sys.argv[1]):
    table = rotation_table(parse_config(raw, "LlamaForCausalLM").attention.rope, 128, 4096)
    print(hashlib.sha256(table.numpy().data).hexdigest()[:16])
"""


def rope_of(parameters):
    return parse_config(SHAPE | {"rope_parameters": parameters}, "LlamaForCausalLM").attention.rope


@pytest.mark.slow
def test_the_tables_are_the_same_where_the_host_libraries_have_no_vector_code():
    here = {name: rotation_table(rope_of(each), 128, 4096).numpy() for name, each in ROPES.items()}
    here = {name: hashlib.sha256(table.data).hexdigest()[:16] for name, table in here.items()}
    plain = {"ATEN_CPU_CAPABILITY": "default", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2"}
    plain["NPY_DISABLE_CPU_FEATURES"] = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    configs = json.dumps([SHAPE | {"rope_parameters": each} for each in ROPES.values()])
    there = subprocess.check_output([sys.executable, "-c", DIGEST_TABLES, configs], env=os.environ | plain, timeout=120)
    assert dict(zip(ROPES, there.decode().split(), strict=True)) == here
    assert here == DIGESTS, "other tables need another NUMERICS_VERSION"


@pytest.mark.parametrize("name", ROPES)
def test_frequencies_are_transformers_but_for_the_last_bit_of_its_pow(name):
    theirs = LlamaRotaryEmbedding(LlamaConfig(**SHAPE, rope_parameters=dict(ROPES[name])))
    frequencies, scale = rope_frequencies(rope_of(ROPES[name]), 128)
    ulps = np.abs(np.asarray(frequencies).view(np.int32) - theirs.inv_freq.numpy().view(np.int32))
    assert ulps.max() <= 2 and np.count_nonzero(ulps) <= 4
    assert math.isclose(scale, theirs.attention_scaling, rel_tol=1e-15)


@pytest.mark.parametrize("positions", [1 << 15, pytest.param(1 << 20, marks=pytest.mark.slow)])
def test_entries_are_the_rounded_cosines_and_sines_at_every_position(positions):
    rope = rope_of(ROPES["plain"])
    table = rotation_table(rope, 16, positions)
    angles = torch.outer(torch.arange(positions).float(), torch.as_tensor(rope_frequencies(rope, 16)[0])).double()
    truth = torch.cat([angles.cos(), angles.sin()], dim=1)
    assert ((table - truth).abs() <= truth.abs() * 2.0**-24 + 1e-15).all()
    assert torch.equal(rotation_table(rope, 16, 131)[:131], table[:131])


def test_the_yarn_keys_that_only_vllm_and_sglang_read():
    frequencies, scale = rope_frequencies(rope_of(YARN), 128)
    assert rope_frequencies(rope_of(YARN | {"attn_factor": 0.5}), 128)[1] == scale / 2
    assert rope_frequencies(rope_of(YARN | {"apply_yarn_scaling": False, "attn_factor": 0.5}), 128)[1] == 0.5
    stretched, _ = rope_frequencies(rope_of(YARN | {"extrapolation_factor": 0}), 128)
    assert (stretched[0], frequencies[0], stretched[-1]) == (0.25, 1, frequencies[-1])
    specs = [
        parse_config(SHAPE | {"rope_scaling": YARN | own}, "LlamaForCausalLM") for own in ({}, {"attn_factor": 0.5})
    ]
    assert specs[0].arithmetic != specs[1].arithmetic


@pytest.mark.parametrize("change", [{"rope_theta": 1}, {"factor": 0}, {"beta_slow": 0}])
def test_parameters_that_give_no_table_are_refused_by_name(change):
    with pytest.raises(LaunchError, match=next(iter(change))):
        rope_of(YARN | change)
