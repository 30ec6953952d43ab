"""Checkpoints and updates as they are published: wrapped, fused or separate, and with unused tensors."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.tiny_families import FAMILIES
from disagg.weights.errors import UpdateFailed
from disagg.weights.schema import Schema
from disagg.weights.tensors import list_tensors
from engine.errors import LaunchError
from engine.families.config import load_config
from tests.checkpoints import edit_config, save_random
from tests.disagg.weights.support import load, ok, rows
from tests.disagg.weights.trainer import Remote
from tests.engine.families.support import EXACT, ROUNDING, float32_error, ours, scores
from tests.engines import running
from tests.fleet import Fleet

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
REFORMED = ["qwen3 moe", "mixtral", "minimax m2", "glm4 moe", "granite 4 moe"]


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def copy_with(folder, target, tensors):
    shutil.copytree(folder, target)
    save_file({name: each.clone() for name, each in tensors.items()}, target / "model.safetensors")
    return target


def as_trained(folder, target):
    """With the names and fused experts that transformers has in memory, which is what a trainer sends."""
    return copy_with(folder, target, transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict())


@pytest.mark.parametrize("name", REFORMED)
@pytest.mark.slow_except("mixtral|granite")
def test_fused_and_separate_experts_are_the_same_at_launch_and_in_an_update(name, written, tmp_path):
    old, new = written(name), written(name, seed=1)
    trained = as_trained(new, tmp_path / "trained")
    assert any(name.endswith("gate_up_proj") for name in tensors_of(trained).keys() - tensors_of(new).keys())
    expected = ours(new)
    assert torch.equal(ours(trained), expected)
    with running(old, chunked_prefill_size=64) as engine:
        assert not torch.equal(scores(engine), expected)
        path = trained / "model.safetensors"
        engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)
        assert torch.equal(scores(engine), expected)


@pytest.mark.slow
def test_a_trainer_may_send_another_form_and_a_piece_of_a_fused_tensor(written, tmp_path):
    old, new, piece = (
        written("mixtral"),
        written("mixtral", seed=1),
        "model.layers.1.block_sparse_moe.experts.2.w3.weight",
    )
    trained = as_trained(new, tmp_path / "trained")
    mixed = copy_with(new, tmp_path / "mixed", tensors_of(new) | {piece: tensors_of(old)[piece]})
    with Fleet(old, "--prefill-workers", 0, "--threads", 1) as fleet, Remote(fleet.url) as trainer:
        trainer.join()
        expected = [load(fleet, folder, "0") and rows(fleet) for folder in (new, mixed, old)]
        assert expected[0] != expected[1]
        status, reply = trainer.send(trained, list(tensors_of(trained)), weight_version="1")
        assert (status, reply["weight_version"], rows(fleet)) == (200, "1", expected[0])
        ok(fleet, "/begin_weight_update")
        assert trainer.send(old, [piece])[0] == 200
        ok(fleet, "/end_weight_update")
        assert rows(fleet) == expected[1]


def test_an_update_with_one_tensor_in_two_forms_is_refused(written):
    folder = written("mixtral")
    schema, stored = Schema((spec := load_config(folder)).shapes, spec), list_tensors(folder / "model.safetensors")
    both = "model.layers.0.mlp.experts.down_proj", "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    with pytest.raises(UpdateFailed, match=r"experts\.1\.down_proj\.weight came twice"):
        schema.remainder(both, stored)
    with pytest.raises(UpdateFailed, match=r"has shape \[6, 24, 48\]; expected \[6, 48, 24\]"):
        schema.check_tensor(both[0], "BF16", (6, 24, 48))


def test_a_checkpoint_with_one_tensor_under_two_names_is_refused(written, tmp_path):
    tensors = tensors_of(written("mixtral"))
    tensors["model.layers.0.mlp.gate.weight"] = tensors["model.layers.0.block_sparse_moe.gate.weight"]
    with pytest.raises(LaunchError, match="one tensor twice"):
        ours(copy_with(written("mixtral"), tmp_path / "twice", tensors))


@pytest.mark.parametrize(("family", "name"), [("Gemma3", "gemma3"), ("Gemma4", "gemma4 edge")])
def test_the_text_model_inside_a_multimodal_one(family, name, tmp_path):
    text = json.loads(json.dumps(FAMILIES[name] | {"architectures": None, "pad_token_id": 0}))
    vision = VISION | {"num_key_value_heads": 2, "position_embedding_size": 8} if family == "Gemma4" else VISION
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    folder = save_random(getattr(transformers, f"{family}ForConditionalGeneration")(config), tmp_path / "saved")
    assert any("vision_tower" in name for name in tensors_of(folder))
    assert float32_error(ours(folder, **EXACT), folder) < ROUNDING
    expected = ours(folder)
    assert torch.equal(ours(as_trained(folder, tmp_path / "trained")), expected)
    assert torch.equal(ours(edit_config(folder, text_config=text)), expected)  # the published keys


@pytest.mark.parametrize(
    ("name", "extra"),
    [("glm4 moe", "model.layers.3.eh_proj.weight"), ("gemma4 edge", "model.layers.3.self_attn.k_proj.weight")],
)
def test_tensors_that_are_published_and_unused_are_left_alone(name, extra, written, tmp_path):
    folder = written(name)
    more = copy_with(folder, tmp_path / "more", tensors_of(folder) | {extra: torch.ones(3, 3)})
    with running(folder) as plain, running(more) as engine:
        assert engine.weights.identity == plain.weights.identity
    unknown = copy_with(folder, tmp_path / "unknown", tensors_of(folder) | {extra.replace("3", "4"): torch.ones(3, 3)})
    with pytest.raises(LaunchError, match=r"not supported, such as model\.layers\.4"):
        ours(unknown)
