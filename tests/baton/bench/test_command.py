import json
import signal
import threading

import pytest

from baton.cli import main
from tests.baton.bench.imitation import PATIENCE, event, imitation, usual
from tests.checkpoints import VOCAB, tiny_model
from tests.fleet import Command, Fleet


@pytest.fixture
def bench(tmp_path, capsys):
    """Gives the exit status, the JSON's runs and all that was printed."""

    def run(url, *flags):
        (output := tmp_path / "out.json").unlink(missing_ok=True)
        status = main(["bench", "--base-url", url, "--output", str(output), *map(str, flags)])
        return status, json.loads(output.read_text())["runs"] if output.exists() else [], "".join(capsys.readouterr())

    return run


def test_it_keeps_the_concurrency_and_sends_the_key(bench):
    together, lock, open_now, most = threading.Barrier(3), threading.Lock(), set(), []

    def answer(body):
        if body["max_tokens"] == 9:
            with lock:
                open_now.add(id(body))
                most.append(len(open_now))
            together.wait(PATIENCE)
            open_now.remove(id(body))
        return usual(body)

    with imitation(answer) as server:
        flags = ("--concurrency", 3, "--requests", 9, "--output-tokens", 9, "--api-key", "sesame")
        status, (run,), printed = bench(server.url + "/v1/", *flags, "--extra-body", '{"temperature": null}')
    assert (status, max(most), run["summary"]["output_tokens"], run["summary"]["input_tokens"]) == (0, 3, 81, 9 * 128)
    assert {(path, key) for path, key, _ in server.seen} == {("/v1/completions", "Bearer sesame")}
    assert all(body["model"] == "imitation" and "temperature" not in body for body in server.bodies)
    assert "9 of 9" in printed


def test_failures_are_reported_by_reason(bench):
    token = event({"choices": [{"text": "a"}]})
    faults = [(429, "full, key sesame"), (429, "full"), [token, event({"error": "lost"})], [token, "drop"], ["hang"]]
    waiting = list(faults)
    with imitation(lambda body: waiting.pop(0) if body["max_tokens"] == 5 and waiting else usual(body)) as server:
        flags = ("--requests", 8, "--output-tokens", 5, "--concurrency", 1, "--api-key", "sesame", "--timeout", 2)
        status, (run,), printed = bench(server.url, *flags)
        waiting += faults[:4]
        assert bench(server.url, *flags, "--max-failed-share", 0.5)[0] == 0
    assert run["summary"]["failures"] == {"HTTP 429": 2, "cut stream": 1, "error event": 1, "timeout": 1}
    assert (status, run["summary"]["output_tokens"]) == (1, 15)
    assert "2 failed with HTTP 429: full, key [key]" in printed
    assert "5 of 8 requests failed" in printed
    assert "sesame" not in printed + json.dumps(run)


def test_a_strict_server_gets_text_and_only_openais_fields(bench):
    def answer(body):
        if "ignore_eos" in body or body["stream_options"] != {"include_usage": True} or body["prompt"][0] != " ":
            return 400, "not allowed"
        return usual(body | {"max_tokens": 2})

    with imitation(answer) as server:
        status, (run,), printed = bench(server.url, "--requests", 2, "--input-tokens", 30)
        assert len(server.bodies[-1]["prompt"].split()) == 30
        assert bench(server.url, "--prompts", "ids")[:2] == (1, [])
    assert (status, run["summary"]["output_tokens"]) == (0, 4)
    assert "Sending text prompts with only OpenAI's fields" in printed
    assert "2 requests ended before the length" in printed


@pytest.mark.parametrize(
    ("form", "gives_ids", "reply"),
    [("auto", True, [7, 7]), ("auto", False, " ok ok"), ("chat", True, [{"role": "assistant", "content": " ok ok"}])],
)
def test_a_turn_extends_the_last_prompt_and_its_reply(bench, form, gives_ids, reply):
    with imitation(lambda body: usual(body if gives_ids else body | {"return_token_ids": False})) as server:
        flags = ("--load", "multi-turn", "--turns", 2, "--requests", 3, "--concurrency", 1, "--output-tokens", 2)
        assert bench(server.url, *flags, "--prompts", form)[0] == 0
    first, second, other = (body.get("prompt") or body["messages"] for body in server.bodies[-3:])
    assert second[: len(first + reply)] == first + reply != second
    assert other[: len(first)] != first


def test_a_recorded_trace_replays_the_same_requests_and_no_run_repeats_another_unasked(bench, tmp_path):
    def sent(*flags):
        with imitation() as server:
            assert bench(server.url, "--concurrency", 1, *flags)[0] == 0
        return server.bodies[1:]

    trace, load = tmp_path / "sent.jsonl", ("--load", "shared-prefix", "--requests", 5, "--output-tokens", "2-9")
    recorded = sent(*load, "--record", trace, "--salt", "s")
    assert len(recorded) == 5
    assert sent("--trace", trace, "--salt", "s") == recorded
    assert sent(*load)[0]["prompt"][:16] != sent(*load)[0]["prompt"][:16]


def test_a_sweep_keeps_to_each_rate_and_is_drawn(bench, tmp_path):
    with imitation() as server:
        flags = ("--requests", 20, "--output-tokens", 3, "--ttft-ms", 60000, "--plot", tmp_path / "sweep.svg")
        status, runs, _ = bench(server.url, "--rates", "50, 400", *flags)
    assert (status, [run["load"]["rate"] for run in runs]) == (0, [50, 400])
    assert runs[0]["summary"]["seconds"] > 0.2
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 41
    assert all(word in (tmp_path / "sweep.svg").read_text() for word in ("goodput", "p99", "target"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_it_measured(tmp_path, stop):
    with imitation(lambda body: usual(body) if len(server.seen) <= 4 else ["hang"]) as server:
        files = ("--output", tmp_path / "out.json", "--record", tmp_path / "sent.jsonl")
        with Command("bench", "--base-url", server.url, "--concurrency", 1, "--requests", 10, *files) as command:
            command.wait_until(lambda: len(server.seen) == 5)
            command.process.send_signal(stop)
            assert command.process.wait(PATIENCE) == 130
            assert "3 of 3" in command.log()
            assert "Traceback" not in command.log()
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (run["summary"]["completed"], run["unfinished"]) == (3, 7)
    assert len((tmp_path / "sent.jsonl").read_text().splitlines()) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-tokens 9-3", "--input-tokens must be a count"),
        ("--rates=", "--rates is empty"),
        ("--rates 1,x", "--rates must be a number"),
        ("--rates 1,2 --rate 3", "--rates cannot go with --rate"),
        ("--rates 1,2 --plot p.bmp", "must end in one of .png"),
        ("--plot p.png", "--plot needs a sweep"),
        ("--record nowhere/t.jsonl", "--record must be a file that can be written"),
        ("--trace t.jsonl --record t.jsonl", "--record would overwrite"),
        ("--trace t.jsonl", "t.jsonl, line 1: object missing required field `input_length`"),
        ("--config c.yaml", "c.yaml, line 2: ttft_ms must be a number above 0"),
        ("--extra-body [1]", "--extra-body must be a JSON object"),
        ("--base-url ftp://127.0.0.1", "--base-url must look like"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(bench, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jsonl").write_text('{"timestamp": 0}')
    (tmp_path / "c.yaml").write_text("rate: 1\nttft_ms: -1\n")
    with imitation() as server:
        status, _, printed = bench(server.url, *flags.split())
    assert (status, server.seen) == (1, [])
    assert message in printed


def test_a_refused_key_ends_it_at_the_first_request(bench):
    with imitation(lambda body: (401, "who are you")) as server:
        status, runs, printed = bench(server.url)
    assert (status, runs, len(server.seen)) == (1, [], 1)
    assert "HTTP 401: who are you; give the server's key with --api-key" in printed


def test_its_counts_agree_with_a_real_server_that_sends_bursts(bench, tmp_path):
    flags = ("--prefill-workers", 0, "--max-total-tokens", 2048, "--speculative-algorithm", "STANDALONE")
    model = tiny_model(tmp_path / "model")
    with Fleet(model, *flags, "--speculative-draft-model-path", model, "--speculative-num-steps", 3) as fleet:
        load = ("--load", "multi-turn", "--turns", 2, "--requests", 4, "--input-tokens", 40, "--output-tokens", 30)
        status, (run,), _ = bench(fleet.url, *load, "--vocab-size", VOCAB)
        assert fleet.metric("baton_spec_accepted_tokens_total") > 0
        assert (
            bench(fleet.url, *load, "--prompts", "chat", "--input-tokens", 4)[1][0]["summary"]["output_tokens"] == 120
        )
    summary = run["summary"]
    assert (status, summary["output_tokens"], summary["input_tokens"]) == (0, 120, 2 * (40 + 110))
    assert summary["cached_tokens"] == 2 * 64  # whole pages of the first turn, most of them its reply's
    assert summary["itl_ms"]["mean"] < summary["gap_ms"]["mean"]
