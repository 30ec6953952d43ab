"""`baton profile`, `predict` and `recommend`, as users run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from baton.cli import main, predict, recommend, serve
from engine.settings import Settings
from tests.fleet import Fleet

ROOT = Path(__file__).parents[3]
EXAMPLE = str(ROOT / "configs/predict.yaml")
ESTIMATED = "model_path: Qwen/Qwen3-8B\ngpu: h100\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def baton(*arguments, **environment):
    command = [sys.executable, "-m", "baton", *map(str, arguments)]
    environment |= {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    ran = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def prediction():
    return json.loads(Path("prediction.json").read_text())


def test_the_example_runs_anywhere_and_says_that_it_is_an_estimate(capsys):
    assert main(["predict", "--config", EXAMPLE]) == 0
    shown, found = capsys.readouterr(), prediction()
    assert "ESTIMATE" in shown.out and "Time to first token" in shown.out and "100%" in shown.err
    assert (found["version"], found["estimate"], found["summary"]["completed"]) == (1, True, 150)
    assert found["summary"]["cached_tokens"] > 0 and found["utilisation"]["prefill"]["kv_link"]["max"] > 0


@pytest.mark.slow
def test_the_hash_seed_changes_no_byte():
    flags = ["--requests", 30, "--rate", 200, "--prefill-workers", 2, "--dp-size", 2, "--enable-dp-attention"]
    flags += ["--speculative-algorithm", "NGRAM", "--draft-acceptance", 0.6, "--max-total-tokens", 3000]
    for seed in "012":
        baton("predict", "--config", EXAMPLE, *flags, "--output", seed, PYTHONHASHSEED=seed)
    assert Path("0").read_bytes() == Path("1").read_bytes() == Path("2").read_bytes()
    counters = json.loads(Path("0").read_text())["counters"]
    assert all(counters[name] for name in ("rebootstraps", "spec_accepted_tokens", "kv_transfer_bytes"))


def test_a_config_names_its_trace_and_its_costs_from_its_own_folder(capsys):
    Path("plans").mkdir()
    assert main(["profile", "--model-path", "Qwen/Qwen3-8B", "--gpu", "l40s", "--output", "plans/c.json"]) == 0
    assert "ESTIMATE" in capsys.readouterr().out
    lines = [{"timestamp": 5000 * at, "input_length": 600, "output_length": 5, "hash_ids": [0, at]} for at in (1, 2)]
    Path("plans/t.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    Path("plans/p.yaml").write_text("cost_model: c.json\ntrace: t.jsonl\n")
    assert main(["predict", "--config", "plans/p.yaml"]) == 0
    found = prediction()
    assert (found["summary"]["cached_tokens"], found["estimate"], found["load"]["trace"]) == (512, True, "t.jsonl")
    assert 5 < found["summary"]["seconds"] < 6


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("predict", "decode_wrokers: 2", "line 3: unknown key 'decode_wrokers'; did you mean decode_workers"),
        ("predict", "rate: fast", "line 3: rate must be a number"),
        ("predict", "\nrate: -1", "line 4: rate must be a number above 0"),
        ("predict", "input_tokens: 9-3", "line 3: input_tokens must be"),
        ("predict", "decode_workers: 0", "line 3: decode_workers must be at least 1"),
        ("predict", "gpu_efficiency: 70", "line 3: gpu_efficiency must be between"),
        ("predict", "speculative_algorithm: NGRAM", "line 3: speculative_algorithm needs --draft-acceptance"),
        ("predict", "draft_acceptance: 0.7", "line 3: draft_acceptance needs --speculative-algorithm"),
        ("predict", "decode_workers: 5000", "line 3: decode_workers and the others make 5001 ranks"),
        ("predict", "context_length: 99999", "line 3: context_length 99999 is more than the model's"),
        ("predict", "cost_model: c.json", "line 3: give either cost_model"),
        ("predict", "output: c.yaml", "line 3: output would overwrite"),
        ("predict", "trace: t.jsonl", "t.jsonl, line 1: object missing required field `output_length`"),
        ("recommend", "", "--devices must be given"),
        ("recommend", "devices: 2\nchunk_sizes: 64, x", "line 4: chunk_sizes must be a whole number"),
        ("recommend", "devices: 2\nchunk_size: [64]", "did you mean chunk_sizes"),
        ("recommend", "devices: 2\nchunk_sizes: [[64]]", "line 4: a setting has one plain value"),
        ("recommend", "devices: 2\ndecode_workers: 1", "line 4: decode_workers is what this command chooses"),
        ("recommend", "devices: 1\ntp_size: 2", "line 3: devices is 1, but one worker takes 2"),
        ("recommend", "devices: 1\nrequests: 1\nttft_ms: 0.1", "no fleet serves any request within the targets"),
    ],
)
def test_a_mistake_names_its_line_and_field_and_writes_nothing(capsys, command, text, message):
    Path("c.yaml").write_text(ESTIMATED + text)
    Path("t.jsonl").write_text('{"timestamp": 0, "input_length": 5}')
    assert main([command, "--config", "c.yaml"]) == 1
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["c.yaml", "t.jsonl"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"per_burst"', '"per_brust"', "router.per_brust: unknown key; did you mean per_burst?"),
        ('"per_row": 3', '"per_row": -3', "host.per_row: expected `float` >= 0"),
        ("[4, ", '["four", ', "target.by_tokens.2.0: expected `int`"),
        ('"version": 1', '"version": 2', "this release of Baton reads only version 1"),
        ('"vocab_size":', '"vocab_size"', "not valid JSON"),
    ],
)
def test_a_broken_cost_model_names_its_line_and_field(capsys, old, new, message):
    assert main(["profile", "--model-path", "Qwen/Qwen3-8B", "--gpu", "h100"]) == 0
    text = Path("cost-model.json").read_text()
    Path("cost-model.json").write_text(text.replace(old, new, 1), encoding="utf-8-sig", newline="\r\n")
    assert main(["predict", "--cost-model", "cost-model.json"]) == 1
    assert f"line {len(text[: text.index(old) + 1].splitlines())}: {message}" in capsys.readouterr().err


def test_a_flag_for_the_hardware_beats_either_kind_in_a_config():
    assert main(["profile", "--model-path", "Qwen/Qwen3-8B", "--gpu", "l40s"]) == 0
    Path("gpu.yaml").write_text(ESTIMATED + "gpu_efficiency: 0.5")
    Path("file.yaml").write_text("model_path: Qwen/Qwen3-8B\ncost_model: cost-model.json")
    _, from_file, _ = predict.parse(["--config", "gpu.yaml", "--cost-model", "cost-model.json"])
    _, estimated, _ = predict.parse(["--config", "file.yaml", "--gpu", "h100"])
    assert "L40S" in from_file.costs.hardware and "H100" in estimated.costs.hardware


@pytest.mark.parametrize("written", ["64, 256", "[64, 256]", "\n  - 64\n  - 256"])
def test_a_config_may_spell_a_list_as_yaml_does(written):
    Path("c.yaml").write_text(f"{ESTIMATED}devices: 2\nchunk_sizes: {written}")
    assert recommend.parse(["--config", "c.yaml"])[1].chunk_sizes == [64, 256]


def test_another_card_takes_its_figures(capsys):
    flags = ["profile", "--model-path", "Qwen/Qwen3-8B", "--gpu", "mine", "--gpu-memory-gb", "32", "--gpu-tflops", "99"]
    assert main(flags) == 1
    assert "another card needs --gpu-bandwidth-gb-s" in capsys.readouterr().err
    assert main([*flags, "--gpu-bandwidth-gb-s", "900"]) == 0
    assert json.loads(Path("cost-model.json").read_text())["memory_bytes"] == 32e9


@pytest.mark.parametrize(
    ("network", "advice", "prefill_workers"), [([], "disaggregate", 1), (["--network-gbit-s", "1"], "colocate", 0)]
)
@pytest.mark.slow
def test_it_recommends_either_kind_of_fleet(capsys, network, advice, prefill_workers):
    load = "requests: 20\nrate: 1\ninput_tokens: 2000\noutput_tokens: 200\nttft_ms: 3000\ngap_ms: 40"
    Path("c.yaml").write_text(
        f"model: Qwen/Qwen3-8B\ngpu: a100\ndevices: 2\nchunked_prefill_size: 2048\nport: 99\n{load}"
    )
    assert main(["recommend", "--config", "c.yaml", *network, "--plot", "p.svg"]) == 0
    assert f"Recommendation: {advice}." in capsys.readouterr().out
    assert all("ESTIMATE" in Path(name).read_text() for name in ("recommended.yaml", "p.svg"))
    sizes = {"prefill_workers": prefill_workers, "decode_workers": 2 - prefill_workers, "chunked_prefill_size": 2048}
    written = serve.parse(["--config", "recommended.yaml"], {})
    assert written == Settings.of(model_path="Qwen/Qwen3-8B", port=99, mem_fraction_static=0.9, **sizes)


def test_a_recommendation_says_what_it_could_not_compare_and_what_it_left_unserved(capsys):
    large = ["--model-path", "meta-llama/Llama-3.1-70B-Instruct", "--gpu", "h100", "--tp-size", "4", "--devices", "8"]
    load = ["--requests", "8", "--rate", "50", "--output-tokens", "20", "--max-queued-requests", "5"]
    assert main(["recommend", *large, *load, "--chunk-sizes", "512", "--plot", "p.svg"]) == 0
    for text in (capsys.readouterr().out, Path("recommended.yaml").read_text()):
        assert "No disaggregated fleet could be compared: --prefill-tp-size 1 is too few ranks" in text
        assert "3 requests failed: the queue is full" in text and "No targets were given" in text


@pytest.mark.slow
def test_a_measured_model_leads_to_a_config_that_serves(tiny, capsys):
    drafting = ["--speculative-algorithm", "STANDALONE"]
    flags = ["--model-path", tiny, "--threads", 1, "--device", "cpu", *drafting, "--speculative-draft-model-path", tiny]
    shown = baton("profile", *flags, "--seconds", 0.5)
    costs = json.loads(Path("cost-model.json").read_text())
    assert "held out" in shown and "ESTIMATE" not in shown and not costs["estimate"]
    assert costs["target"]["kv_bytes_per_token"] == costs["drafter"]["kv_bytes_per_token"] == 256
    assert all(costs[name]["by_tokens"][-1][1] > 0 for name in ("target", "drafter"))

    planning = ["--cost-model", "cost-model.json", "--requests", "4", "--output-tokens", "8"]
    assert main(["predict", *planning, "--threads", "2"]) == 1
    assert "--threads is 2, but the cost model was made with 1" in capsys.readouterr().err
    searching = ["--devices", "1", "--draft-acceptance", "0.9", "--draft-lengths", "2"]
    assert main(["recommend", *planning, *drafting, *searching]) == 0
    with Fleet(tiny, "--config", "recommended.yaml") as fleet:
        fleet.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 8, "ignore_eos": True})
        assert [worker["role"] for worker in fleet.workers()] == ["null"]
        assert fleet.metric("baton_spec_draft_tokens_total") > 0
