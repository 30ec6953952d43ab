"""A config.json means what it means to transformers, also where it leaves keys out or puts them elsewhere."""

import json
from contextlib import suppress
from copy import deepcopy

import pytest
import transformers
from huggingface_hub.errors import StrictDataclassError

from benchmarks.tiny_families import FAMILIES
from engine.errors import LaunchError
from engine.families.config import load_config, parse_config
from tests.checkpoints import edit_config, tiny_model
from tests.engine.families.support import EXACT, ROUNDING, float32_error, ours

LONG = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + pair for pair in range(8)]}
YARN = {"type": "yarn", "factor": 8.0}
LLAMA3 = {"type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def completed(raw, architecture):
    """With all that transformers fills in."""
    config = getattr(transformers, architecture).config_class(**deepcopy(raw))
    return json.loads(json.dumps(config.to_dict()))


def loaded(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return load_config(folder)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow_except("llama|qwen3 moe|deepseek v3.2")
def test_a_key_that_is_absent_or_null_has_transformers_default(name):
    (architecture,), compared = FAMILIES[name]["architectures"], 0
    whole = completed(FAMILIES[name], architecture)
    for key in whole:
        for raw in ({each: value for each, value in whole.items() if each != key}, whole | {key: None}):
            with suppress(LaunchError, StrictDataclassError, TypeError):  # one of the two refuses it
                given, filled = (parse_config(each, architecture) for each in (raw, completed(raw, architecture)))
                if given.shapes == filled.shapes:  # or the tensors refuse it
                    assert (given.differences(filled), given.arithmetic) == ([], filled.arithmetic), key
                    compared += 1
    assert compared > len(whole) / 2


@pytest.mark.parametrize(
    "scaling", [LONG, YARN, LLAMA3 | {"original_max_position_embeddings": 256}], ids=["longrope", "yarn", "llama3"]
)
def test_the_original_length_may_be_at_the_top_level(scaling, tmp_path):
    changes = {"rope_parameters": ..., "rope_scaling": scaling, "original_max_position_embeddings": 64}
    folder = edit_config(tiny_model(tmp_path), **changes)
    assert float32_error(ours(folder, **EXACT), folder) < ROUNDING


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "glm4 moe lite"])
def test_yarn_stretches_the_context_of_every_kind_of_attention(name, tmp_path):
    assert loaded(tmp_path, FAMILIES[name] | {"rope_scaling": YARN, "max_position_embeddings": 64}).max_positions == 512


@pytest.mark.parametrize(("name", "other"), [("olmo3", "Olmo2"), ("smollm3", "Llama"), ("granite", "Llama")])
def test_the_type_overrules_an_architecture_with_the_same_tensors(name, other, tmp_path):
    mislabelled = FAMILIES[name] | {"model_type": name, "architectures": [f"{other}ForCausalLM"]}
    assert loaded(tmp_path, mislabelled) == loaded(tmp_path, FAMILIES[name])


@pytest.mark.parametrize("named", [["Gemma3ForConditionalGeneration"], None])
def test_gemma_3_leaves_most_keys_out(named, tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    raw = {"architectures": named, "model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text}
    spec = loaded(tmp_path, raw)
    assert spec == loaded(tmp_path, completed(raw, "Gemma3ForConditionalGeneration"))
    assert (spec.hidden_size, spec.depth, spec.eos_token_ids, spec.tied_embeddings) == (2560, 34, (1, 106), True)
