"""Quantized checkpoints and `--quantization`: the right values, exact replies, updates, and clear refusals."""

import json
import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import LaunchError
from engine.families.config import load_config
from engine.families.quantization import read_scheme
from engine.parts.part import weight
from engine.parts.scheme import Kind
from engine.request import SamplingParams
from engine.weights.checkpoint import Checkpoint
from engine.weights.layouts import Header, Layout
from engine.weights.tensors import ModelTensors
from tests.checkpoints import edit_config, tiny_family
from tests.disagg.weights.trainer import Remote
from tests.engine.families.support import EXACT, ROUNDING, float32_error, ours, scores, theirs
from tests.engine.spec.test_nextn import glm, lone  # noqa: F401
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import Fleet
from tests.heads import drafter_settings, tiny_target
from tests.quantized import (
    E4M3,
    LAYOUTS,
    SIZES,
    SKIPPED,
    compressed,
    compressed_packed,
    fp8,
    nvfp4,
    quantize,
    save_tensors,
    write_quantized,
)
from tests.served import ALL_REMOTE, as_flags, assert_same_bits, served

JOBS = mixed_jobs(count=6, new_tokens=10)
Q, K = (f"model.layers.0.self_attn.{each}_proj." for each in "qk")
EXPERTS = "model.layers.1.mlp.experts."
ROUNDED = {"int4": "gptq act-order", "fp8": "mxfp4 gpt-oss"}  # whose plain twin each flag is tried on


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda layout, seed=0: write_quantized(tmp_path_factory.mktemp("model"), layout, seed))


@pytest.fixture
def case(written):
    """The folder and settings for a layout or a flag."""

    def of(name, seed=0):
        if name in ROUNDED:
            return written(ROUNDED[name], seed)[1], {"quantization": name}
        return written(name, seed)[0], {}

    return of


def changed(folder, target, change=lambda tensors: {}, **config):
    tensors, stated = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    save_tensors(shutil.copytree(folder, target), tensors | change(tensors))
    return edit_config(target, quantization_config=stated["quantization_config"] | config)


def update(engine, folder):
    path = folder / "model.safetensors"
    engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_weight_changes_its_value(written, layout, monkeypatch):
    monkeypatch.setattr("engine.weights.layouts._AWQ_WORDS", 7)  # so that these small matrices take several turns
    spec = load_config(written(layout)[0])
    stored, plain = (ModelTensors(Checkpoint(folder), load_config(folder)) for folder in written(layout))
    for name, shape in spec.shapes.items():
        got, expected = stored.weight(name, *shape).float(), plain.weight(name, *shape).float()
        torch.testing.assert_close(got, expected, atol=0, rtol=2e-7 * layout.startswith("nvfp4"))  # it has a division
    assert sum(map(stored.is_quantized, spec.shapes)) >= 13 and not stored.is_quantized(f"{SKIPPED}.weight")
    stored.checkpoint.finish()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow_except("fp8 blocks")
def test_it_is_as_near_to_float32_as_transformers_in_bfloat16_is(written, layout):
    folder, plain = written(layout)
    truth = theirs(plain, torch.float32)
    assert float32_error(ours(folder, **EXACT), plain) < ROUNDING
    assert (ours(folder) - truth).abs().mean() <= (theirs(plain, torch.bfloat16) - truth).abs().mean()


@pytest.mark.parametrize("name", [*LAYOUTS, *ROUNDED])
@pytest.mark.slow_except("int4")
def test_a_reply_is_the_same_however_it_is_computed(case, name):
    (folder, settings), (draft, _) = case(name), case("awq" if "hybrid" in name else name, seed=1)
    with running(folder, disable_radix_cache=True, disable_weight_sharing=True, **settings) as engine:
        alone = [generate(engine, [job])[0] for job in JOBS]
        assert any(each.format for each in engine.weights.loader.matrices.values())
    assert replies_of(folder, JOBS, chunked_prefill_size=7, threads=3, **settings) == alone
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(draft)}
    assert (drafted := replies_of(folder, JOBS, **drafter, speculative_num_steps=3, **settings)) == alone
    assert sum(each.stats.drafted_tokens for each in drafted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EAGLE3", "DFLASH", "STANDALONE"])
def test_a_drafter_is_rounded_with_its_target(name, tmp_path):
    target, settings = tiny_target(tmp_path / "target"), {"quantization": "int4"}
    drafted = replies_of(target, JOBS, **drafter_settings(name, tmp_path / "head"), speculative_num_steps=3, **settings)
    assert drafted == replies_of(target, JOBS, **settings) and sum(each.stats.drafted_tokens for each in drafted)


@pytest.mark.slow
def test_prediction_layers_may_be_quantized(lone, tmp_path):  # noqa: F811
    plain = shutil.copytree(lone, tmp_path / "plain")
    folder, settings = quantize(plain, tmp_path / "fp8", "fp8 blocks"), {"speculative_algorithm": "NEXTN"}
    settings |= {"speculative_num_steps": 2, **EXACT}
    jobs = [(prompt, SamplingParams(24, logit_bias={5: 50, 6: 50}, seed=1)) for prompt, _ in JOBS[:3]]
    accepted = [[each.stats.accepted_tokens for each in replies_of(one, jobs, **settings)] for one in (folder, plain)]
    assert accepted[0] == accepted[1] and sum(accepted[0])


@pytest.mark.parametrize("name", ["fp8 tensors", "mxfp4 gpt-oss", "gptq act-order", *ROUNDED])
@pytest.mark.slow_except("gptq")
def test_an_engine_with_replaced_weights_is_one_launched_with_them(case, name):
    (old, settings), (new, _) = case(name), case(name, seed=1)
    with running(old, **settings) as engine, running(new, **settings) as fresh:
        before = generate(engine, JOBS)
        update(engine, new)
        assert generate(engine, JOBS) == generate(fresh, JOBS) != before
        assert engine.weights.identity == fresh.weights.identity


@pytest.mark.parametrize("layout", ["fp8 blocks", "w8a8", "nvfp4", "gptq", "gptq act-order"])
@pytest.mark.slow_except("w8a8")
def test_floats_in_an_update_are_rounded_to_the_served_formats(written, layout):
    new = written(layout, seed=1)[1]
    with running(written(layout)[0], device="reference") as engine, running(new, device="reference") as exact:
        update(engine, new)
        for each, matrix in engine.weights.loader.matrices.items():
            expected = exact.weights.loader.matrices[each].data
            error = (matrix.data - expected).norm() / expected.norm()
            assert 0 < error < (0.14 if matrix.format.bits == 4 else 0.04) if matrix.format else error == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("fp8 hybrid", ("--tp-size", 2)),
        ("gptq act-order", ("--prefill-tp-size", 2, "--dp-size", 2, "--enable-dp-attention")),
        ("mxfp4 gpt-oss", ("--tp-size", 2)),
        ("int4", ("--tp-size", 2, "--quantization", "int4")),
    ],
)
def test_ranks_disaggregation_and_updates_change_nothing(case, written, name, flags):
    (old, settings), (new, _) = case(name), case(name, seed=1)
    with Fleet(old, *ALL_REMOTE, "--threads", 1, *flags) as fleet:
        assert_same_bits(served(fleet, JOBS), replies_of(old, JOBS, **settings))
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0
        response = fleet.post("/update_weights_from_disk", {"model_path": str(new)})
        assert response.status_code == 200, response.text
        assert_same_bits(served(fleet, JOBS), replies_of(new, JOBS, **settings))


@pytest.mark.slow
def test_trainers_and_drafters_updates_reach_a_quantized_fleet(written, tmp_path):
    (old, _), (new, trained) = written("gptq"), written("gptq", seed=1)
    drafter = {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": str(old),
        "speculative_num_steps": 2,
    }
    names, tensors = [f"{Q}weight", "model.norm.weight"], load_file(trained / "model.safetensors")
    replaced = {Q + key: None for key in ("qweight", "qzeros", "scales", "g_idx", "bias")}
    with running(old) as engine:
        update(engine, changed(old, tmp_path / "part", lambda _: replaced | {name: tensors[name] for name in names}))
        partly = generate(engine, JOBS)

    def from_disk(folder, **fields):
        return fleet.post("/update_weights_from_disk", {"model_path": str(folder), **fields})

    with Fleet(old, "--prefill-workers", 0, *as_flags(drafter)) as fleet, Remote(fleet.url) as trainer:
        trainer.join()
        assert trainer.send(trained, names)[0] == 200 == fleet.post("/end_weight_update").status_code
        assert_same_bits(served(fleet, JOBS), partly)
        assert partly != replies_of(old, JOBS)
        assert "part of a quantized matrix" in str(trainer.send(new, [f"{Q}scales"]))
        assert "it is quantized as gptq" in from_disk(changed(new, tmp_path / "v2", checkpoint_format="gptq_v2")).text
        assert from_disk(new).status_code == 200 == from_disk(new, selector="draft").status_code
        assert_same_bits(infos := served(fleet, JOBS, at_once=False), replies_of(new, JOBS))
        assert sum(info["spec_accept_token_num"] for info in infos) > 0.8 * sum(
            info["spec_draft_token_num"] for info in infos
        )


def test_the_identity_tells_formats_apart(written, tmp_path):
    folder, plain = written("gptq v2 int8")
    cases = [(plain, None), (plain, "int4"), (plain, "fp8"), (folder, None), (folder, "int4")]
    cases.append((changed(folder, tmp_path / "v1", checkpoint_format="gptq"), None))  # the same tensors
    found = set()
    for model, quantization in cases:
        with running(model, quantization=quantization) as engine:
            found.add(engine.weights.identity.dtype)
    assert len(found) == len(cases)


@pytest.mark.parametrize("layout, quantization", [("w4a16", None), ("w4a16", "int4"), ("fp8 channels", None)])
def test_sizing_knows_what_the_matrices_take(written, layout, quantization):
    with running(written(layout)[0], quantization=quantization) as engine:
        loader = engine.weights.loader
        assert loader.weight_bytes() == pytest.approx(sum(len(each.data) for each in loader.matrices.values()), 0.12)


def test_tensors_that_are_stacked_in_one_matrix_may_differ_in_format(written, tmp_path):
    folder, plain = written("w8a8")  # with biases
    values = load_file(plain / "model.safetensors")[f"{K}weight"]
    mixed = changed(folder, tmp_path / "mixed", lambda tensors: {f"{K}weight": values, f"{K}weight_scale": None})
    assert (ours(mixed, **EXACT) - ours(plain, **EXACT)).abs().max() < ROUNDING
    with running(mixed) as engine:
        (stacked,) = [each for each in engine.weights.loader.matrices.values() if each.pieces]
        assert [bool(piece.format) for piece in stacked.pieces] == [True, False, True]
        before = scores(engine)
        update(engine, folder)  # K's codes become floats
        assert torch.equal(scores(engine), before) and (before - ours(plain, **EXACT)).abs().mean() < 0.02


def test_modelopts_own_file_is_read(written, tmp_path):
    folder = edit_config(shutil.copytree(written("nvfp4 modelopt")[0], tmp_path / "old"), quantization_config=...)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert load_config(folder).quantization == load_config(written("nvfp4 modelopt")[0]).quantization
    assert load_config(folder).quantization == read_scheme({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"})


def test_compressed_tensors_first_key_is_read(written, tmp_path):
    folder = shutil.copytree(written("w8a8")[0], tmp_path / "old")
    edit_config(folder, quantization_config=..., compression_config=LAYOUTS["w8a8"][1])
    assert load_config(folder).quantization == read_scheme(LAYOUTS["w8a8"][1])


def assert_same_matrices(folder, other):
    spec = load_config(folder)
    first, second = (ModelTensors(Checkpoint(each), spec) for each in (folder, other))
    for name, shape in spec.shapes.items():
        assert torch.equal(first.weight(name, *shape), second.weight(name, *shape))
        assert first.format(name, *shape) == second.format(name, *shape)
    first.checkpoint.finish()


@pytest.mark.parametrize("layout", ["nvfp4", "w4a16", "fp8 channels"])
@pytest.mark.slow_except("nvfp4")
def test_compressed_tensors_may_stack_a_layers_experts(tmp_path, layout):
    plain = tiny_family(tmp_path / "plain", "qwen3 moe", **SIZES, moe_intermediate_size=32)
    apart, at = quantize(plain, tmp_path / "apart", layout), EXPERTS

    def stack(tensors):
        def of(piece, key):
            return torch.stack([torch.atleast_1d(tensors[f"{at}{index}.{piece}_proj.{key}"]) for index in range(6)])

        stacked = {name: None for name in tensors if name.startswith(at)} | {f"{at}novices": torch.ones(0)}
        for key in [name.rpartition(".")[2] for name in tensors if name.startswith(f"{at}0.up_proj.")]:
            stacked[f"{at}gate_up_proj.{key}"] = torch.cat([of("gate", key), of("up", key)], dim=1)
            stacked[f"{at}down_proj.{key}"] = of("down", key)
        return stacked

    assert_same_matrices(changed(apart, tmp_path / "stacked", stack), apart)


def with_stacked_scales(tmp_path, size):
    """A mixture in FP8, and the same as transformers would save it."""
    plain = tiny_family(tmp_path / "plain", "qwen3 moe", **SIZES, moe_intermediate_size=size)
    apart = quantize(plain, tmp_path / "apart", "fp8 blocks")

    def stack(tensors):
        gate, up, down = (
            torch.stack([tensors[f"{EXPERTS}{index}.{piece}_proj.weight_scale_inv"] for index in range(6)])
            for piece in ("gate", "up", "down")
        )
        stacked = {name: None for name in tensors if name.startswith(EXPERTS) and name.endswith("scale_inv")}
        stacked[f"{EXPERTS}gate_up_proj_scale_inv"] = torch.cat([gate, up], dim=1)
        return stacked | {f"{EXPERTS}down_proj_scale_inv": down}

    return apart, changed(apart, tmp_path / "stacked", stack)


def test_fp8_experts_may_have_their_codes_apart_and_their_scales_stacked(tmp_path):
    apart, stacked = with_stacked_scales(tmp_path, 128)
    assert_same_matrices(stacked, apart)


def test_stacked_scales_are_refused_if_a_block_is_part_gate_and_part_up(tmp_path):
    _, stacked = with_stacked_scales(tmp_path, 112)
    with pytest.raises(LaunchError, match=r"gate_up_proj_scale_inv .* blocks of its own"):
        ModelTensors(Checkpoint(stacked), load_config(stacked))


@pytest.mark.slow
def test_updates_reach_experts_whose_scales_are_stacked(tmp_path):
    (apart, stacked), name = with_stacked_scales(tmp_path, 128), f"{EXPERTS}2.up_proj.weight"
    floats = {name: -load_file(tmp_path / "plain/model.safetensors")[name], f"{name}_scale_inv": None}
    with running(apart) as engine:
        before = generate(engine, JOBS)
        update(engine, trained := changed(apart, tmp_path / "trained", lambda _: floats))
        after = generate(engine, JOBS)
    assert after != before
    with Fleet(stacked, "--prefill-workers", 0) as fleet, Remote(fleet.url) as trainer:
        trainer.join()
        assert trainer.send(trained, [name])[0] == 200 == fleet.post("/end_weight_update").status_code
        assert_same_bits(served(fleet, JOBS), after)
        response = fleet.post("/update_weights_from_disk", {"model_path": str(stacked)})
        assert response.status_code == 200, response.text
        assert_same_bits(served(fleet, JOBS), before)


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_modelopt_has_gpt_osss_experts_with_their_outputs_last(written, tmp_path, algorithm):
    plain, name = written("mxfp4 gpt-oss")[1], "model.layers.0.mlp.experts.gate_up_proj"
    parts, values = nvfp4((6 * 320, 96), modelopt=True) if algorithm == "NVFP4" else fp8((6 * 320, 96), (0, 0))
    stored = {f"{name}_{key}": each.view(6, 320, -1).mT if each.dim() else each for key, each in parts.items()}
    stored |= {name: stored.pop(f"{name}_weight"), f"{K}k_bias": torch.ones(1, 2, 1, 16)}
    folder = edit_config(shutil.copytree(plain, tmp_path / "model"), quantization_config={"quant_algo": algorithm})
    save_tensors(folder, load_file(plain / "model.safetensors") | stored)
    tensors = ModelTensors(Checkpoint(folder), load_config(folder))
    up = tensors.weight("model.layers.0.mlp.experts.4.up_proj.weight", 160, 96)
    torch.testing.assert_close(up, values.view(6, 320, 96)[4, 1::2], atol=0, rtol=2e-7)
    assert f"{K}k_bias" not in tensors.checkpoint


def test_an_act_order_that_was_never_set_leaves_the_inputs_in_place():
    config, (stored, values) = LAYOUTS["w4a16"][1], compressed_packed((8, 64), symmetric=True)
    tensors = {"codes": stored["weight_packed"], "scales": stored["weight_scale"], "groups": torch.full((64,), -1)}
    assert torch.equal(values_of(config, (8, 64), **tensors), values)


def values_of(config, shape, **tensors):
    headers = {role: Header(role, tuple(each.shape), each.dtype) for role, each in tensors.items()}
    return Layout.find(read_scheme(config), shape, headers, "here").read(tensors).values()


def test_a_row_of_blocks_is_not_taken_for_as_many_channels():
    shape, unsized = (32, 4096), {"quant_method": "fp8"}  # as in a hybrid's gates: 32 scales either way
    for block in (128, 128), (1, 0):
        stored, values = fp8(shape, block)
        tensors = {"codes": stored["weight"], "scales": stored["weight_scale"]}
        assert torch.equal(values_of(unsized, shape, **tensors), values)
    with pytest.raises(LaunchError, match=re.escape("has shape [32, 1]; expected [1, 32]")):
        values_of(unsized | {"weight_block_size": [128, 128]}, shape, **tensors)


@pytest.mark.parametrize("first", [{"num_bits": 4, "symmetric": False}, {"num_bits": 8}])
def test_a_matrix_may_be_of_a_later_group_whose_tensors_look_like_the_firsts(first):
    config = compressed("int-quantized", type="int", strategy="channel", **first)
    config["config_groups"]["group_1"] = {"weights": {"num_bits": 8, "strategy": "channel", "symmetric": False}}
    codes, zeros = torch.arange(-64, 64, dtype=torch.int8).view(4, 32), torch.full((4, 1), 3, dtype=torch.int8)
    assert torch.equal(values_of(config, (4, 32), codes=codes, scales=torch.ones(4, 1), zeros=zeros), codes - 3.0)


@pytest.mark.parametrize(
    ("entry", "listed", "other"),
    [
        ("gate", "mlp.gate", "mlp.experts.0.gate_proj"),
        ("model.layers.1", "mlp.up_proj", None),
        ("model.layers.1.", "mlp.up_proj", None),
        ("model.layers.*.self_attn", "self_attn.q_proj", "mlp.up_proj"),
        ("re:.*shared_experts.*", "mlp.shared_experts.up_proj", "mlp.experts.0.up_proj"),
    ],
)
def test_an_estimate_leaves_out_only_the_listed_modules(entry, listed, other):
    scheme = read_scheme({"quant_method": "fp8", "modules_to_not_convert": [entry]})
    assert not scheme.likely_format(weight(f"model.layers.1.{listed}.weight", 32, 32, axis="mlp"))
    assert scheme.likely_format(weight(f"model.layers.10.{other or listed}.weight", 32, 32, axis="mlp"))


def spoiled(key, value):
    def change(tensors):
        tensor = tensors[Q + key].clone()
        tensor.view(-1)[0] = value
        return {Q + key: tensor}

    return change


_EXPERT = "model.layers.0.mlp.experts.1.down_proj.weight"
DAMAGE = {
    "has no scales": ("fp8 channels", lambda t: {f"{Q}weight_scale": None}, {}),
    "comes without its zeros": ("awq", lambda t: {f"{Q}qzeros": None}, {}),
    "comes without its codes": ("w4a16", lambda t: {f"{Q}weight_packed": None}, {}),
    "comes without its divisor": ("nvfp4", lambda t: {f"{Q}weight_global_scale": None}, {}),
    "one tensor twice": ("w4a16", lambda t: {f"{Q}weight": torch.zeros(96, 96)}, {}),
    "weight_zero_point has no use": ("fp8 channels", lambda t: {f"{Q}weight_zero_point": torch.ones(96, 1)}, {}),
    "is torch.bfloat16; expected": ("fp8 channels", lambda t: {f"{Q}weight": t[f"{Q}weight"].bfloat16()}, {}),
    "has shape [3, 2]; expected [1, 1]": ("fp8 blocks", lambda t: {}, {"weight_block_size": [128, 128]}),
    "has shape [11, 96]": ("gptq", lambda t: {f"{Q}qweight": t[f"{Q}qweight"][1:]}, {}),
    "not finite": ("fp8 channels", lambda t: {f"{Q}weight": torch.full((96, 96), torch.nan).to(E4M3)}, {}),
    "has values that are not finite": ("awq", spoiled("scales", torch.inf), {}),
    "values that are not finite": ("mxfp4", spoiled("weight_scale", 255), {}),
    "negative or not finite": ("nvfp4", spoiled("weight_scale", -1), {}),
    "is 0.0": ("nvfp4", spoiled("weight_global_scale", 0), {}),
    "is not [96, 96]": ("w4a16", spoiled("weight_shape", 95), {}),
    "zero points off the middle": ("gptq", lambda t: {}, {"checkpoint_format": "gptq_v2"}),
    "does not put the inputs": ("gptq act-order", spoiled("g_idx", 7), {}),
    "the groups that the config declares": ("gptq act-order", lambda t: {}, {"desc_act": False}),
    "their g_idx differ": ("gptq act-order", lambda t: {f"{Q}g_idx": t[f"{Q}g_idx"].flip(0)}, {}),
    "the model has no such bias": ("gptq", spoiled("bias", 1), {}),
    "pre_quant_scale": ("nvfp4 modelopt", lambda t: {f"{Q}pre_quant_scale": torch.ones(96)}, {}),
    "more than one format": ("fp8 blocks", lambda t: {_EXPERT: torch.ones(96, 64), f"{_EXPERT}_scale_inv": None}, {}),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_or_inconsistent_checkpoint_is_refused(written, tmp_path, words):
    layout, change, config = DAMAGE[words]
    folder = changed(written(layout)[0], tmp_path / "damaged", change, **config)
    with pytest.raises(LaunchError, match=re.escape(words)), running(folder):
        pass


@pytest.mark.parametrize("layout", ["awq", "w4a16", "fp8 blocks"])
def test_a_checkpoint_that_lost_its_quantization_config_is_refused(written, tmp_path, layout):
    folder = edit_config(shutil.copytree(written(layout)[0], tmp_path / "lost"), quantization_config=...)
    with pytest.raises(LaunchError, match="quantization_config"), running(folder):
        pass


def test_an_update_is_checked_before_it_replaces_anything(written, tmp_path):
    folder, _ = written("gptq act-order")
    changes = {
        "g_idx differ": DAMAGE["their g_idx differ"][1],
        "not finite": spoiled("scales", torch.nan),
        "the served model has it in int4": lambda t: {f"{Q}scales": t[f"{Q}scales"].bfloat16()},
    }
    with running(folder) as engine:
        for words, change in changes.items():
            with pytest.raises(LaunchError, match=words):
                engine.weights.examine(changed(folder, tmp_path / words, change) / "model.safetensors", int)


_W4 = compressed("pack-quantized", 4, "int", "group", group_size=128)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        ({"quant_method": ["fp8"]}, "quant_method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "awq", "version": "gemv"}, "version"),
        ({"quant_method": "gptq", "bits": 3}, "bits"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 24}, "group_size"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 2}}}, "bits"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo"),
        ({"quant_algo": "MIXED_PRECISION"}, "quant_algo"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "INT8_SQ"}}}, "quant_algo"),
        (_W4 | {"format": "marlin-24"}, "format"),
        (_W4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (_W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (_W4 | {"config_groups": {"group_0": 3}}, "group_0"),
        (compressed("pack-quantized", 6, "int", "channel"), "num_bits"),
        (compressed("float-quantized", 8, "float", "channel", symmetric=False), "symmetric"),
    ],
)
def test_what_would_change_the_values_is_refused_by_name(config, key):
    with pytest.raises(LaunchError, match=f"quantization_config (has|needs) {key} "):
        read_scheme(config)


_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_UNUSED = {"kv_cache_scheme": None, "sparsity_config": {}, "transform_config": {}, "quantization_status": "compressed"}
_UNSET = {"block_structure": None, "dynamic": False, "scale_dtype": None, "zp_dtype": None, "symmetric": True}


@pytest.mark.parametrize(
    ("config", "kinds"),
    [
        (_BLOCKS | {"scale_fmt": "ue8m0"}, [("fp8", 128, 128, True)]),  # DeepSeek-V3.2
        (_BLOCKS | {"fmt": "float8_e4m3fn"}, [("fp8", 128, 128, True)]),  # MiniMax-M2
        (  # RedHatAI's W4A16
            compressed("pack-quantized", 4, "int", "group", group_size=128, actorder="static", **_UNSET) | _UNUSED,
            [("int4", 1, 128, True)],
        ),
        ({"quant_algo": "W4A8_NVFP4_FP8", "group_size": 32}, [("fp4", 1, 32, True, True)]),
        ({"quant_algo": "W4A16_MXFP4", "group_size": 32}, [("fp4", 1, 32, True)]),
        ({"quant_method": "awq", "zero_point": False}, [("int4", 1, 128, False)]),  # GPTQModel's default
        ({"quant_algo": "W8A16"}, [("int8", 1, 0, True)]),
        (LAYOUTS["nvfp4 and fp8 modelopt"][1], [("fp4", 1, 16, True, True), ("fp8", 0, 0, True)]),
    ],
)
def test_published_spellings_mean_what_their_tools_mean(config, kinds):
    assert list(read_scheme(config).kinds) == [Kind(*each) for each in kinds]
