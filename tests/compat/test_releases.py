"""What worked in a release works still. Each folder in releases/ was written by record.py, from that release."""

import json
import shutil
from contextlib import chdir, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
import yaml

from baton import cli
from baton.plan.cost import format_costs, read_costs
from baton.train import job
from engine.request import SamplingParams
from tests.compat import surface
from tests.compat.seeded import SKELETON, flesh_out
from tests.compat.surface import PROBE, RECORDS, as_arguments, fields_of, parsed
from tests.engines import replies_of
from tests.fleet import SMALL_MODEL, Command, Fleet

# What a release had and has been taken away on purpose, as a failure here names it, with the changelog's words for it.
BROKEN: dict[str, dict[str, str]] = {
    "cf0f662": dict.fromkeys(
        (f"scatter {field}" for field in fields_of({"ph": "", "pid": 0, "tid": 0, "name": "", "ts": 0, "dur": 0})),
        "one `run_experts` span",
    )
    | dict.fromkeys(
        ("GET /load_lora_adapter", "GET /unload_lora_adapter", "GET /update_weights_from_tensor"), "a 405, not a 400"
    )
}


def releases_with(name):
    return [path.parent.name for path in sorted(RECORDS.glob(f"*/{name}"))]


def with_keys_of(recorded, opened):
    """A later release may add keys, at any depth."""
    if not isinstance(recorded, dict):
        return opened
    return {name: with_keys_of(each, opened[name]) for name, each in recorded.items()}


def read(name):
    return json.loads(Path(name).read_text())


def assert_none_lost(release, recorded, found):
    assert recorded, "nothing was recorded"
    assert set(recorded) - set(found) == set(recorded) & BROKEN.get(release, {}).keys()


def unpack(release, folder):
    shutil.copytree(RECORDS / release, folder, dirs_exist_ok=True)
    surface.furnish(folder)
    for skeleton in folder.rglob(f"*{SKELETON}"):
        flesh_out(skeleton, seed=1)  # the seed of the model in updated/


def greedy_ids(model):
    (reply,) = replies_of(model, [(PROBE["input_ids"], SamplingParams(max_new_tokens=24, temperature=0))])
    return reply.ids


@contextmanager
def router_and_worker(router, worker):
    endpoint = f"ipc://{Path('sockets/router').resolve()}"
    with (
        Command("worker", "--router", endpoint, *worker),
        Fleet("model", "--worker-endpoint", endpoint, *router, command="router") as fleet,
    ):
        fleet.wait_until(lambda: [each["state"] for each in fleet.workers()] == ["ready"], fleet.launch_seconds)
        yield fleet


@pytest.fixture(scope="class", params=releases_with("commands.json"))
def release(request, tmp_path_factory):
    """Tests run in a copy of its record."""
    unpack(request.param, folder := tmp_path_factory.mktemp("r"))
    with chdir(folder):
        yield request.param


class TestCommands:
    def test_every_flag_parses_in_each_of_its_spellings(self, release):
        aliases = read("aliases.json")
        for command, lines in read("commands.json").items():
            parse = cli.module_of(command).parse
            for line in lines:
                line = {flag: value for flag, value in line.items() if flag not in BROKEN.get(release, ())}
                expected = parsed(parse, as_arguments(line))
                for flag in line.keys() & aliases.keys():
                    for alias in aliases[flag].split():
                        renamed = {alias if name == flag else name: value for name, value in line.items()}
                        assert parsed(parse, as_arguments(renamed)) == expected, (command, alias)
                if command != "health":
                    assert surface.other_spellings(parse, line) == 3 * [expected], (command, line)

    def test_the_variables_that_are_no_flags_are_read(self, release, monkeypatch):
        # BATON_CONFIG is one of the spellings above.
        assert set(Path("variables.txt").read_text().split()) == {"BATON_CONFIG", "BATON_CPU_TIER"}
        monkeypatch.setenv("BATON_CPU_TIER", "abacus")
        with pytest.raises(Exception, match="abacus"):
            greedy_ids("model")

    def test_its_cost_model_opens_whole(self, release):
        recorded, opened = read("cost-model.json"), json.loads(format_costs(read_costs(Path("cost-model.json"))))
        assert with_keys_of(recorded, opened) == recorded

    def test_its_costs_and_its_trace_give_a_prediction_that_its_readers_can_read(self, release):
        assert cli.main([*read("ran.json")["predict"].split(), "--output", "new.json"]) == 0
        recorded, found = read("prediction.json"), read("new.json")
        assert_none_lost(release, fields_of(recorded), fields_of(found))
        assert [found[name] for name in ("version", "hardware", "load")] == [
            recorded[name] for name in ("version", "hardware", "load")
        ]
        assert counts(found["summary"]) == counts(recorded["summary"])

    def test_its_unfinished_job_goes_on_to_a_head(self, release, monkeypatch, capsys, request):
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        state, real = read("job/baton-training/state.json"), job.train_draft
        saved = torch.load("job/baton-training/trainer.pt", weights_only=True)
        clock = partial(next, count(0, 0.1))  # it moves when it is read, so every machine does the same work
        monkeypatch.setattr(job, "train_draft", lambda order, text, show, started: real(order, text, show, clock))
        monkeypatch.setattr("signal.signal", lambda *arguments: None)
        minutes = (state["seconds"] + 20) / 60
        assert cli.main([*read("ran.json")["train"].split(), "--output", "job", "--minutes", str(minutes)]) == 0
        shown = capsys.readouterr()
        assert f"Training: step {saved['steps'] + 1}," in shown.err and "Generating" not in shown.err
        assert f" on {state['reply_tokens']:,} tokens" in shown.out
        assert_none_lost(release, fields_of(read("head/config.json")), fields_of(read("job/config.json")))


def counts(summary):
    return [summary[name] for name in ("requests", "completed", "input_tokens", "output_tokens")]


def rows_of(trace):
    """But for the times, which are those at which requests were really sent."""
    return [json.loads(line) | {"timestamp": 0} for line in Path(trace).read_text().splitlines()]


@pytest.fixture(scope="class")
def fleet(release):
    """Launched from the release's config, with its draft head, and adding to its Chrome trace."""
    worker = [*read("ran.json")["worker"].split(), "--profile", "chrome-trace.json"]
    with router_and_worker(["--config", "recommended.yaml"], worker) as fleet:
        yield fleet


class TestServing:
    def test_every_key_of_its_config_holds(self, fleet):
        config, shown = yaml.safe_load(Path("recommended.yaml").read_text()), fleet.get("/server_info").json()
        del config["version"]
        assert {name: shown[name] for name in config} == config

    def test_its_head_drafts_and_changes_no_reply(self, fleet):
        reply = fleet.generate(**PROBE)
        assert reply["output_ids"] == greedy_ids("model") and reply["meta_info"]["spec_draft_token_num"]

    def test_its_chrome_trace_is_added_to(self, fleet, release):
        def kinds(events):
            return {f"{each['name']} {field}" for each in events for field in fields_of(each)}

        def events():
            return [json.loads(line[1:]) for line in Path("chrome-trace.json").read_text().split("\n")[:-1]]

        recorded = read(RECORDS / release / "chrome-trace.json")
        wanted = kinds(recorded[1:]) - BROKEN.get(release, {}).keys()
        fleet.wait_until(lambda: fleet.generate(**PROBE) and wanted <= kinds(events()[len(recorded) :]))
        assert events()[: len(recorded)] == recorded

    def test_its_load_trace_replays_into_results_that_its_readers_can_read(self, fleet, release):
        outputs = f"--base-url {fleet.url} --output new.json --record new.jsonl"
        with Command(*read("ran.json")["bench"].split(), *outputs.split()) as bench:
            assert bench.process.wait(60) == 0
        recorded, found = read("bench.json"), read("new.json")
        assert_none_lost(release, fields_of(recorded), fields_of(found))
        assert found["version"] == recorded["version"]
        assert counts(found["runs"][0]["summary"]) == counts(recorded["runs"][0]["summary"])
        assert sorted(rows_of("new.jsonl"), key=str) == sorted(rows_of("load-trace.jsonl"), key=str)

    def test_every_field_of_a_request_is_declared(self, fleet, release):
        found = surface.request_fields(fleet.get("/openapi.json").json())
        for route, fields in read("request-fields.json").items():
            assert_none_lost(release, fields.split(), found[route])

    def test_every_route_answers_with_its_fields_and_every_metric_is_exported(self, fleet, release):
        """Last, since it changes the weights."""
        recorded = read("http.json")
        for call in recorded["calls"]:
            if call["route"] not in BROKEN.get(release, ()):
                status, reply = surface.answer_of(fleet.http, fleet.url, call["route"], call["body"])
                assert status in (200, call["status"]), (call["route"], reply)  # a refusal may become a feature
                if fields := call.get("reply"):
                    assert_none_lost(release, fields.split(), fields_of(reply))
        assert_none_lost(release, recorded["metrics"], surface.metrics_of(fleet.get("/metrics").text))


@pytest.mark.parametrize("name", releases_with("state"))
def test_a_router_goes_on_from_saved_state(name, tmp_path_factory, monkeypatch):
    unpack(name, folder := tmp_path_factory.mktemp("r"))
    monkeypatch.chdir(folder)
    state, weights = Path("state/state.json"), ["--weights-dir", folder / "state/weights"]
    state.write_text(state.read_text().replace("{folder}", str(folder)))
    desired = read(state)["desired"]
    with router_and_worker(
        ["--state-store", f"file://{folder}/state", *weights], ["--model", "model", *weights]
    ) as fleet:
        assert desired["paused"] and fleet.get("/ready").status_code == 503
        assert fleet.post("/continue_generation").json()["weight_version"] == desired["weights"]["version"]
        assert fleet.generate(**PROBE)["output_ids"] == greedy_ids("updated") != greedy_ids("model")
        saved_again = {"paused": False, "has_buckets": False} | read(state)["desired"]  # defaults are left out
    assert desired["drained"] and {name: saved_again[name] for name in desired} == desired | {"paused": False}


@pytest.mark.slow
@pytest.mark.parametrize("name", releases_with("programs.json"))
def test_the_programs_in_its_manual_run(name, capsys):
    with Fleet(SMALL_MODEL, "--max-total-tokens", 2048) as fleet:
        for page, programs in read(RECORDS / name / "programs.json").items():
            for program in programs:
                exec(program.replace(surface.ADDRESS, fleet.url), {})
                assert capsys.readouterr().out.strip() not in ("", "False", "None"), page


def test_the_changelog_owns_to_each_break():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert [words for broken in BROKEN.values() for words in broken.values() if words not in changelog] == []
    assert releases_with("commands.json") and releases_with("programs.json") and releases_with("state")
