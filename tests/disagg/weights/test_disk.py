import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import edit_config
from tests.disagg.weights.support import POOL, assert_serves, holds_one_copy, load, ok, refused
from tests.disagg.weights.trainer import PROMPT, weights_of
from tests.fleet import Fleet

NORM = "model.norm.weight"


def test_a_sharded_checkpoint_is_copied_and_equals_a_fresh_server(fleet, new, store, tmp_path):
    assert len(list(new.folder.glob("*.safetensors"))) > 2
    saved = shutil.copytree(new.folder, tmp_path / "saved")
    assert load(fleet, saved, 1)["weight_version"] == "1"
    shutil.rmtree(saved)
    assert_serves(fleet, new, "1")
    fleet.wait_until(lambda: holds_one_copy(store))
    staged = weights_of(store)
    assert staged.keys() == set(new.names)
    assert all(torch.equal(staged[name], value) for name, value in weights_of(new.folder).items())


def test_wider_numbers_and_rope_buffers_are_taken_and_the_label_stays(fleet, new, edited):
    wider = {name: value.float() for name, value in weights_of(new.folder).items()}
    load(fleet, edited(new.folder, wider | {"model.rotary_emb.inv_freq": torch.ones(8)}), None)
    assert_serves(fleet, new, "0")


def truncate(folder, size):
    os.truncate(path := folder / "model.safetensors", size % path.stat().st_size)


@pytest.mark.parametrize(
    ("tensors", "damage", "reason"),
    [
        ({NORM: None}, None, f"such as {NORM}"),
        ({"lm_head.weight": None}, None, "such as lm_head.weight"),
        ({NORM: torch.ones(47)}, None, "has shape [47]; expected [48]"),
        ({NORM: torch.ones(48, dtype=torch.int8)}, None, f"{NORM} is I8"),
        ({"score.weight": torch.ones(2)}, None, "no tensor score.weight"),
        ({NORM: torch.full((48,), torch.nan)}, None, NORM),
        ({}, lambda folder: truncate(folder, -1), "it ends before"),
        ({}, lambda folder: truncate(folder, 100), "not a whole safetensors file"),
        ({}, lambda folder: truncate(folder, 0), "not a whole safetensors file"),
        ({}, lambda folder: (folder / "model.safetensors").unlink(), "no .safetensors"),
        ({}, lambda folder: edit_config(folder, rms_norm_eps=0.1), "eps is 0.1"),
        ({}, lambda folder: (folder / "config.json").write_text("{"), "cannot read"),
        ({}, shutil.rmtree, "does not exist"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(fleet, old, new, edited, store, tensors, damage, reason):
    folder = edited(new.folder, tensors)
    if damage:
        damage(folder)
    response = fleet.post("/update_weights_from_disk", {"model_path": str(folder), "weight_version": "1"})
    refused(response, reason, "0")
    assert_serves(fleet, old, "0")
    fleet.wait_until(lambda: holds_one_copy(store))


def test_a_missing_shard_is_named(fleet, new, tmp_path):
    saved = shutil.copytree(new.folder, tmp_path / "saved")
    (shard := max(saved.glob("*.safetensors"))).unlink()
    refused(fleet.post("/update_weights_from_disk", {"model_path": str(saved)}), f"{shard.name} is missing", "0")


@pytest.mark.parametrize("abort", [False, True])
def test_an_update_under_a_stream_marks_its_tokens_or_aborts_it(fleet, new, abort):
    sampling = {"max_new_tokens": 60000, "ignore_eos": True}
    body = {"input_ids": PROMPT, "sampling_params": sampling, "stream": True, "rid": "long"}
    with fleet.http.stream("POST", f"{fleet.url}/generate", json=body) as response:
        events = (json.loads(line[6:])["meta_info"] for line in response.iter_lines() if line.startswith("data: {"))
        next(events)
        update = {"model_path": str(new.folder), "weight_version": "1", "abort_all_requests": abort}
        ok(fleet, "/update_weights_from_disk", update)
        info = next(info for info in events if info["finish_reason"] or len(info["weight_versions"]) > 1)
    spans = info["weight_versions"]
    assert [span["version"] for span in spans] == (["0"] if abort else ["0", "1"])
    assert (info["finish_reason"] or {}).get("type") == ("abort" if abort else None)
    assert_serves(fleet, new, "1")


def test_a_sample_that_starts_after_an_update_says_which_weights_scored_its_prompt(old, new):
    scoring = {"input_ids": PROMPT, "return_logprob": True, "logprob_start_len": 0}
    body = scoring | {"sampling_params": {"max_new_tokens": 60000, "ignore_eos": True, "n": 2}, "stream": True}
    flags = ("--prefill-workers", 0, "--max-running-requests", 1, "--incremental-streaming-output")
    with Fleet(old.folder, *POOL, *flags) as fleet:
        before = fleet.generate(**scoring)["meta_info"]
        with fleet.http.stream("POST", f"{fleet.url}/generate", json=body) as response:
            events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            first = next(events)["meta_info"]
            load(fleet, new.folder, "1")
            ok(fleet, "/abort_request", {"rid": first["id"]})
            second = next(event for event in events if event["index"] == 1)["meta_info"]
        after = fleet.generate(**scoring)["meta_info"]
    assert (second["input_weight_version"], second["weight_versions"][0]["version"]) == ("default", "1")
    assert second["input_token_logprobs"] == before["input_token_logprobs"] != after["input_token_logprobs"]
    assert after["input_weight_version"] == "1"


def test_a_shard_left_from_an_earlier_save_is_never_taken_for_the_update(fleet, old, new, edited):
    folder = edited(new.folder)
    (folder / "model.safetensors").rename(folder / "model-1-of-1.safetensors")
    shutil.copy(old.folder / "model.safetensors", folder / "model-2-of-2.safetensors")
    refused(fleet.post("/update_weights_from_disk", {"model_path": str(folder)}), "is in both", "0")
    assert_serves(fleet, old, "0")


def test_a_tensor_in_two_shards_comes_from_the_indexed_one_as_at_a_launch(fleet, old, new, edited):
    folder, stale, fresh = edited(new.folder), weights_of(old.folder), weights_of(new.folder)
    (folder / "model.safetensors").unlink()
    files = {name: f"{index % 2}.safetensors" for index, name in enumerate(fresh)}
    for file in set(files.values()):
        save_file({name: (fresh if files[name] == file else stale)[name] for name in fresh}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    load(fleet, folder, 1)
    assert_serves(fleet, new, "1")
