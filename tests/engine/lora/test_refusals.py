"""What cannot be served exactly as PEFT would run it is refused, and the message names it."""

import json
import math

import pytest
import torch
from safetensors import deserialize
from safetensors.torch import load_file, save_file

from engine.lora.file import AdapterError, AdapterFile, split
from engine.lora.peft import CONFIG, WEIGHTS, convert
from tests.adapters import opened, plain_adapter
from tests.compat.seeded import VOCAB, WIDTH, numbers, write_model
from tests.engines import running

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with running(write_model(tmp_path_factory.mktemp("lora") / "model", layers=1), max_lora_rank=8) as engine:
        yield engine


def changed(engine, folder, config=None, tensors=None, **options):
    """A tensor of None is removed."""
    plain_adapter(engine.folder, folder, **options)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | (config or {})))
    merged = load_file(folder / WEIGHTS) | (tensors or {})
    save_file({name: each.clone() for name, each in merged.items() if each is not None}, folder / WEIGHTS)
    return folder


def pair(module, inputs=WIDTH):
    return {f"{module}.lora_A.weight": torch.ones(4, inputs), f"{module}.lora_B.weight": torch.ones(WIDTH, 4)}


REFUSED = {
    'peft_type is "IA3"': ({"peft_type": "IA3", "feedforward_modules": ["x"]}, {}),
    'task_type is "SEQ_CLS"': ({"task_type": "SEQ_CLS"}, {}),
    "use_dora is true": ({"use_dora": True}, {}),
    "of_next_year is 3": ({"of_next_year": 3}, {}),
    "olora.*path_initial_model_for_weight_conversion": ({"init_lora_weights": "olora"}, {}),
    r"not valid.*\$.r": ({"r": 0}, {}),
    "cannot be used: unclosed group": ({"rank_pattern": {"(": 2}}, {}),
    "cannot be used: look-around": ({"alpha_pattern": {"(?!k)._proj": 2}}, {}),
    "at rank 3 this model needs": ({"rank_pattern": {"((.*)*)*x": 2, ".*[qv]_proj": 3}}, {}),  # `re` would never end
    "is not JSON": ({"lora_alpha": math.inf}, {}),
    "not finite in bfloat16": ({"lora_alpha": 1e60}, {}),
    "at rank 2 this model needs": ({"rank_pattern": {"q_proj": 2}}, {}),
    "lora_B.weight in .* not finite": ({}, {B: torch.full((96, 4), math.nan, dtype=torch.float16)}),
    "lacks lora_B of model.layers.0.self_attn.q_proj": ({}, {B: None}),
    "is I8": ({}, {A: torch.ones(4, WIDTH, dtype=torch.int8)}),
    "lora_magnitude_vector in .* is not LoRA": ({}, {f"{QUERY}.lora_magnitude_vector": torch.ones(96)}),
    "norm.weight in .* is not LoRA": ({}, {"base_model.model.model.norm.weight": torch.ones(WIDTH)}),
    r"shapes \[4, 50\] and \[96, 4\].*for another": ({}, {A: torch.ones(4, 50)}),
    "model.layers.1.mlp.down_proj, which is no matrix": ({}, pair("model.layers.1.mlp.down_proj", 88)),
    "twice, under two names": ({}, {A.removeprefix("base_model.model."): torch.ones(4, WIDTH)}),
    "embed_tokens.weight of its own": ({}, {TABLE: torch.ones(VOCAB, WIDTH)}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_adapter_is_refused_by_name(engine, message, tmp_path):
    with pytest.raises(AdapterError, match=message):
        opened(engine, changed(engine, tmp_path, *REFUSED[message]))


def test_a_config_may_be_saved_on_windows(engine, tmp_path):
    id = opened(engine, changed(engine, tmp_path))
    (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert opened(engine, tmp_path) == id


def test_a_rank_above_the_limit_names_the_flag(engine, tmp_path):
    with pytest.raises(AdapterError, match="has rank 9, but --max-lora-rank is 8"):
        opened(engine, changed(engine, tmp_path, rank=9))


def test_an_adapter_must_fit_the_memory_of_a_slot(engine, tmp_path):
    with running(engine.folder, host_memory=1 / 16, max_loras_per_batch=256) as tight:
        assert tight.limits.adapters * tight.limits.adapter_bytes <= 0.15 * 2**26
        assert opened(tight, changed(engine, tmp_path, targets=["k_proj"])) in tight.adapters
        with pytest.raises(AdapterError, match="lower --max-loras-per-batch"):
            opened(tight, changed(engine, tmp_path, targets=[""]))


def test_damaged_and_missing_files_are_refused(engine, tmp_path):
    convert(changed(engine, tmp_path), staged := tmp_path / "staged")
    whole = staged.read_bytes()
    for damaged in (b"", whole[:20], whole[:-1], whole.replace(b'"baton_adapter":"1"', b'"baton_adapter":"2"')):
        staged.write_bytes(damaged)
        with pytest.raises(AdapterError, match="cannot read"):
            engine.adapters.open(staged)
    saved = (tmp_path / WEIGHTS).read_bytes()
    for damaged in (b"", saved[:20], saved[:-1], saved + b" ", saved.replace(b'"shape":[4,', b'"shape":[5,')):
        (tmp_path / WEIGHTS).write_bytes(damaged)
        with pytest.raises(AdapterError, match="cannot read"):
            convert(tmp_path, staged)
    (tmp_path / WEIGHTS).write_bytes(b"cut short")
    for message in ("cannot read", r"only adapter_model\.bin"):
        with pytest.raises(AdapterError, match=message):
            convert(tmp_path, staged)
        (tmp_path / WEIGHTS).unlink(missing_ok=True)
        (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(AdapterError, match="is not a folder with adapter_config"):
        convert(tmp_path / "nowhere", staged)
    with pytest.raises(AdapterError, match=r"but .*/run/checkpoint-5 is$"):
        convert(changed(engine, tmp_path / "run/checkpoint-5").parent, staged)


def test_tensors_are_read_as_the_library_reads_them_but_without_a_copy(engine, tmp_path):
    path = changed(engine, tmp_path, {}, {A: torch.ones(4, WIDTH, dtype=torch.bfloat16)}) / WEIGHTS
    tensors = split(memoryview(saved := path.read_bytes()))[1]
    theirs = {name: (each["dtype"], tuple(each["shape"]), each["data"]) for name, each in deserialize(saved)}
    assert tensors == theirs and all(each.data.obj is saved for each in tensors.values())


def test_the_id_follows_what_decides_the_results(engine, tmp_path):
    def id_of(*changes, **options):
        return opened(engine, changed(engine, tmp_path, *changes, **options))

    assert id_of() == id_of({"base_model_name_or_path": "elsewhere", "lora_dropout": 0.1, "of_next_year": None})
    assert len({id_of(), id_of(seed=1), id_of({"lora_alpha": 9}), id_of({"use_rslora": True})}) == 4
    assert convert(tmp_path, tmp_path / "staged") == AdapterFile(tmp_path / "staged").digest()
    engine.adapters.close(id := id_of())
    assert id not in engine.adapters


def test_a_copy_of_the_models_own_embedding_is_accepted(engine, tmp_path):
    copy = numbers("model.embed_tokens.weight", (VOCAB, WIDTH))
    assert opened(engine, changed(engine, tmp_path, {}, {TABLE: copy}, targets=["embed_tokens"])) in engine.adapters
