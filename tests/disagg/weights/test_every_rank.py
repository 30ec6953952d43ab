"""New weights reach every rank: in groups, on other hosts, after a freeze, and after the router has restarted."""

import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg import wire
from disagg.staging import StagedWeights
from disagg.weights import download
from disagg.weights.download import Download, read_chunk
from disagg.weights.store import WeightStore
from engine.errors import LaunchError
from tests.checkpoints import tiny_model
from tests.disagg.planted import planted
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import Command, Fleet
from tests.heads import TARGET_LAYERS, drafter_settings
from tests.served import ALL_REMOTE, as_flags, assert_all_pages_come_back, assert_same_bits, served

JOBS = mixed_jobs(count=6, new_tokens=10)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 21, "attention_bias": True}


def update(fleet, folder, version):
    response = fleet.post("/update_weights_from_disk", {"model_path": str(folder), "weight_version": version})
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("Qwen3Moe", EXPERTS, {}),
        ("Qwen2", {"tie_word_embeddings": True}, {}),
        ("Qwen3", {}, {"quantization": "int8"}),
        ("Llama", {}, {"device": "reference"}),
    ],
)
def test_an_engine_with_replaced_weights_is_one_launched_with_them(tmp_path, family, config, settings):
    old, new = (tiny_model(tmp_path / str(seed), family, seed, **config) for seed in range(2))
    with running(old, **settings) as engine, running(new, **settings) as fresh:
        before = generate(engine, JOBS)
        path = new / "model.safetensors"
        engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)
        assert generate(engine, JOBS) == generate(fresh, JOBS) != before
        assert engine.weights.identity == fresh.weights.identity


def test_a_tied_model_refuses_a_head_of_its_own(tmp_path):
    tied, untied = tiny_model(tmp_path / "a", tie_word_embeddings=True), tiny_model(tmp_path / "b")
    with running(tied) as engine, pytest.raises(LaunchError, match="the model ties them"):
        engine.weights.examine(untied / "model.safetensors", lambda numbers: None)


def test_weights_that_overflow_when_they_are_rounded_are_refused(tiny, tmp_path):
    save_file(load_file(tiny / "model.safetensors") | {"lm_head.weight": torch.full((259, 48), 3.4e38)}, tmp_path / "w")
    with running(tiny) as engine, pytest.raises(LaunchError, match="not finite in bfloat16"):
        engine.weights.examine(tmp_path / "w", lambda numbers: None)


@pytest.mark.slow
def test_groups_change_their_weights_together_while_they_serve(target, tmp_path):
    new = tiny_model(tmp_path / "new", seed=4, num_hidden_layers=TARGET_LAYERS)
    settings = {**drafter_settings("EAGLE", tmp_path), "speculative_num_steps": 2}  # it shares the target's embedding
    groups = ("--dp-size", 2, "--enable-dp-attention", "--prefill-tp-size", 2)
    flags, env = (*ALL_REMOTE, *groups, *as_flags(settings)), planted("slow-rank")
    with Fleet(target, *flags, env=env) as fleet, ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(served, fleet, mixed_jobs(count=2, new_tokens=400))
        fleet.wait_until(lambda: all(each["running"] for each in fleet.workers() if each["role"] == "decode"))
        assert fleet.post("/pause_generation", {"mode": "in_place"}).status_code == 200
        steps = {each["counters"]["steps"] for each in fleet.workers() if each["role"] == "decode"}
        assert len(steps) == 1 and fleet.metric("baton_spec_draft_tokens_total")
        update(fleet, new, "v1")
        assert fleet.post("/continue_generation").status_code == 200
        update(fleet, target, "v2")
        update(fleet, new, "v3")
        assert any(len(info["weight_versions"]) > 1 for info in streaming.result(120))
        infos, fresh = served(fleet, JOBS, at_once=False), replies_of(new, JOBS, **settings)
        assert_same_bits(infos, fresh)
        assert [info["spec_accept_token_num"] for info in infos] == [each.stats.accepted_tokens for each in fresh]
        assert [each["weight_version"] for each in fleet.workers()] == ["v3"] * 4
        assert_all_pages_come_back(fleet)


@pytest.mark.slow
def test_workers_on_other_hosts_get_the_weights_however_late_they_come(tiny, tmp_path):
    """Each --weights-dir stands for a host."""
    new = tiny_model(tmp_path / "new", seed=4)
    expected = replies_of(new, JOBS)
    with ExitStack() as stack:
        endpoint = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/router"

        def router(host):
            flags = ("--worker-endpoint", endpoint, "--weights-dir", tmp_path / host, "--worker-timeout", 2)
            return stack.enter_context(Fleet(tiny, *flags, command="router"))

        def worker(role, host):
            flags = ("--router", endpoint, "--disaggregation-mode", role, "--weights-dir", tmp_path / host)
            return stack.enter_context(Command("worker", "--model-path", tiny, *flags, *ALL_REMOTE))

        def serve(fleet, *versions):
            ready = [("ready", version) for version in versions]
            fleet.wait_until(lambda: [(w["state"], w["weight_version"]) for w in fleet.workers()] == ready, 120)

        decode, prefill, fleet = worker("decode", "a"), worker("prefill", "b"), router("r")
        serve(fleet, "default", "default")
        os.kill(prefill.process.pid, signal.SIGSTOP)
        try:
            update(fleet, new, "v1")  # it returns once the frozen worker is out of service
            assert [each["role"] for each in fleet.workers()] == ["decode"]
            shutil.rmtree(new)
        finally:
            os.kill(prefill.process.pid, signal.SIGCONT)
        serve(fleet, "v1", "v1")
        assert_same_bits(served(fleet, JOBS), expected)
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0

        fleet.stop(), decode.stop()
        worker("decode", "c")
        fleet = router("d")  # now only the prefill worker has the weights
        serve(fleet, "v1", "v1")
        assert_same_bits(served(fleet, JOBS), expected)
        fleet.wait_until(lambda: sorted(path.parent.name for path in tmp_path.glob("?/*.safetensors")) == [*"bcdr"])
    assert sorted(path.parent.name for path in tmp_path.glob("?/*.safetensors")) == [*"dr"]  # for the routers' restarts


def test_a_staged_file_lasts_while_anyone_holds_it_and_leftovers_are_swept(tmp_path):
    store, leftover = WeightStore(str(tmp_path)), tmp_path / f"{'0' * 32}.part"
    leftover.touch(), (tmp_path / "notes.txt").touch()
    first = store.create()
    second = store.open(first.id)
    first.release(), store.create().release()
    assert sorted(tmp_path.iterdir()) == sorted([second.path, tmp_path / "notes.txt"])
    second.release()
    assert store.open(first.id) is None
    assert read_chunk(store, wire.ReadWeights("../notes", 0)) is None


def test_one_rank_of_a_host_downloads_through_lost_chunks_and_the_other_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "CHUNK_BYTES", 100)
    source, store = WeightStore(str(tmp_path / "source")), WeightStore(str(tmp_path / "host"))
    data, staged, asked = torch.randperm(500).numpy().tobytes(), source.create(), ([], [])
    staged.path.write_bytes(data)
    ranks = [
        Download(StagedWeights(staged.id), store, each.append, lambda path, _: path.read_bytes().hex(), 1e9)
        for each in asked
    ]
    for turn in range(100_000):
        for rank in ranks:
            rank.advance(turn)
        while asked[0]:
            request = asked[0].pop(0)
            if (turn, request.offset) != (0, 300):
                ranks[0].receive(read_chunk(source, request))
        if all(rank.result for rank in ranks):
            break
    assert [rank.result for rank in ranks] == [wire.Prepared(staged.id, data.hex())] * 2
    assert asked[1] == []


def test_a_download_that_nobody_answers_fails(tmp_path):
    rank = Download(StagedWeights("0" * 32), WeightStore(str(tmp_path)), lambda request: None, None, timeout=10)
    rank.advance(0), rank.advance(11)
    assert "no process sent the weights" in rank.result.error
    rank.close()
    assert not list(tmp_path.iterdir())
