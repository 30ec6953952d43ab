"""Whatever a model's, a head's or an adapter's files hold, reading them gives a value or one clear line."""

import json
from contextlib import suppress
from functools import partial

import pytest
import torch
from safetensors import SafetensorError, deserialize
from safetensors.torch import save

from benchmarks.tiny_families import FAMILIES
from engine.errors import LaunchError
from engine.families.config import load_config, parse_config
from engine.families.keys import MOST_EXPERTS, MOST_LAYERS
from engine.layers.rope import rotation_table
from engine.lora.file import AdapterError, AdapterFile, split
from engine.lora.matching import matched
from engine.lora.patterns import MOST_EXPRESSIONS, MOST_PATTERNS, check_patterns
from engine.lora.peft import CONFIG, convert
from engine.parts.cache_layout import cache_layout
from engine.spec.head_layout import read_head
from engine.weights.checkpoint import Checkpoint
from engine.weights.header import ITEM_BYTES, LENGTH, header_of
from tests.adapters import plain_adapter
from tests.engine.mutations import assert_read_or_refused, damaged, mutated
from tests.heads import ALL_HEADS, DFlash
from tests.quantized import LAYOUTS

ROPES = [
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 2},
]
MODEL_KEYS = "text_config", "compression_config", "layer_types", "rope_parameters", "num_nextn_predict_layers"
HEAD_KEYS = "draft_vocab_size", "layer_types", "eagle_config", "target_hidden_size", "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(params=[100, pytest.param(1500, marks=pytest.mark.slow)])
def check(request):
    return partial(assert_read_or_refused, times=request.param)


def with_header(data, change):
    end = header_of(memoryview(data)).size
    text = json.dumps(change(json.loads(data[LENGTH.size : end]))).encode()
    return LENGTH.pack(len(text)) + text + data[end:]


def spoilt(data, rng):
    if rng.random() < 0.5:
        return damaged(data, rng, header_of(memoryview(data)).size)
    return with_header(data, lambda header: mutated(header, rng))


def assert_usable(spec):
    assert spec.arithmetic and cache_layout(spec).page_width >= 0
    assert all(type(size) is int and size > 0 for shape in spec.shapes.values() for size in shape)
    for rope, width in {part.cache.table for part in spec.parts} - {None}:
        if width <= 1024:  # a wider one fails on its tensors' shapes first
            assert rotation_table(rope, width, 2).isfinite().all()


def test_a_safetensors_header(check, tmp_path):
    tensors = {"a": torch.ones(2, 3), "b": torch.ones(5).bfloat16(), "none": torch.ones(0, 2), "one": torch.tensor(7)}
    whole, path = save(tensors | {"mask": torch.ones(3).bool()}, {"format": "pt"}), tmp_path / "model.safetensors"

    def trial(rng):
        path.unlink(missing_ok=True)
        path.write_bytes(data := spoilt(whole, rng))
        with suppress(SafetensorError):  # what the library reads, we read alike
            theirs = {name: (each["dtype"], tuple(each["shape"]), each["data"]) for name, each in deserialize(data)}
            if all(size < 2**48 for _, shape, _ in theirs.values() for size in shape):
                assert split(memoryview(data))[1] == theirs
        checkpoint = Checkpoint(tmp_path)
        for name, (dtype, shape, stored) in split(memoryview(data))[1].items():
            tensor = checkpoint.tensor(name, *shape)
            assert dtype not in ITEM_BYTES or tensor.view(-1).view(torch.uint8).numpy().tobytes() == stored

    check(trial, LaunchError)


def test_a_models_config(check, tmp_path):
    def trial(rng):
        raw = rng.choice(list(FAMILIES.values()))
        extras = {"rope_scaling": rng.choice(ROPES)}, {"quantization_config": rng.choice(list(LAYOUTS.values()))[1]}, {}
        extra = rng.choice(extras)
        raw = raw | mutated(extra, rng) if extra else mutated(raw, rng, MODEL_KEYS)
        (tmp_path / "config.json").write_text(json.dumps(raw))
        assert_usable(load_config(tmp_path))

    check(trial, LaunchError)


def test_a_heads_config(check, target, tmp_path):
    folders = [kind(tmp_path / kind.__name__).folder for kind in (*ALL_HEADS, DFlash, DFlash)]
    heads = [(json.loads((each / "config.json").read_text()), list(Checkpoint(each).shapes)) for each in folders]
    spec = load_config(target)

    def trial(rng):
        raw, names = rng.choice(heads)
        (tmp_path / "config.json").write_text(json.dumps(mutated(raw, rng, HEAD_KEYS)))
        layout = read_head(tmp_path, names if rng.random() < 0.8 else rng.sample(names, len(names) // 2), spec)
        assert_usable(layout.config)
        assert type(layout.draft_vocab_size) is int and 0 < layout.draft_vocab_size <= spec.vocab_size
        assert layout.taps and all(0 <= tap <= spec.depth for tap in layout.taps)

    check(trial, LaunchError)


def test_an_adapter_as_it_is_saved_and_as_it_is_staged(check, tiny, tmp_path):
    spec, staged = load_config(tiny), tmp_path / "staged"
    config = json.loads((plain_adapter(tiny, tmp_path, targets=["q_proj"]) / CONFIG).read_text())
    config |= {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {".*_proj": 2}, "target_parameters": ["experts.up"]}

    def trial(rng):
        keys, in_config = ("use_rslora", "bias", "init_lora_weights"), rng.random() < 0.5
        (tmp_path / CONFIG).write_text(json.dumps(mutated(config, rng, keys) if in_config else config))
        convert(tmp_path, staged)
        data = staged.read_bytes() if in_config else spoilt(staged.read_bytes(), rng)
        matched(AdapterFile(memoryview(bytearray(data))), spec, int)

    check(trial, AdapterError)


@pytest.mark.parametrize(("key", "most"), [("num_hidden_layers", MOST_LAYERS), ("num_local_experts", MOST_EXPERTS)])
def test_the_limits_of_a_config(key, most):
    parse_config(FAMILIES["mixtral"] | {key: most}, "MixtralForCausalLM")
    with pytest.raises(LaunchError, match=f"{key} to be at most {most}"):
        parse_config(FAMILIES["mixtral"] | {key: most + 1}, "MixtralForCausalLM")


@pytest.mark.parametrize(("form", "most"), [("{}", MOST_PATTERNS), ("{}.*", MOST_EXPRESSIONS)])
def test_the_limits_of_an_adapters_patterns(form, most):
    check_patterns([form.format(index) for index in range(most)])
    with pytest.raises(ValueError, match="it may have"):
        check_patterns([form.format(index) for index in range(most + 1)])
