"""`baton run-batch`, from its command line."""

import json
import signal

import pytest

from tests.checkpoints import tiny_model
from tests.fleet import LAUNCH_SECONDS, Command, Fleet
from tests.processes import alive

pytestmark = pytest.mark.slow
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
FLAGS = ("--served-model-name", "tiny", "--context-length", 256, "--threads", 1)


def line(custom_id, url, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def good_line(number):
    """They share a prefix, end out of order, and mostly have no seed."""
    text, seed = f"{'a shared prefix, ' * 3}é {number % 7}", {"seed": number} if number % 3 == 0 else {}
    options = {"max_tokens": 1 + number * 7 % 40, "return_token_ids": True, "n": 1 + number % 2, **seed}
    if number > 50 and number % 5 == 0:
        return line(f"r{number}", "/v1/responses", input=text, max_output_tokens=20, **seed)
    if number % 4 < 2:
        return line(f"r{number}", CHAT, messages=[{"role": "user", "content": text}], logprobs=True, **options)
    return line(f"r{number}", TEXT, model="tiny", prompt=text, logprobs=1, rid="one", stream=True, **options)


BAD = {
    b'{"custom_id": "cut", "url"': (None, "not one whole JSON object"),
    b"[1]": (None, "must be one JSON object"),
    b'{"custom_id": "caf\xe9"}': (None, "not UTF-8"),
    b'{"url": "/v1/completions", "body": {}}': (None, "custom_id is required"),
    line([["a list"]], TEXT, prompt="a"): (None, "must be a string"),
    line("url", "/update_weights_from_disk"): ("url", "url must be one of"),
    line("field", TEXT, prompt="a", temprature=1): ("field", "did you mean temperature?"),
    line("model", TEXT, prompt="a", model="other"): ("model", "does not exist"),
    line("long", TEXT, prompt="a" * 300): ("long", "context length is 256"),
    line("r3", TEXT, prompt="a"): (None, "row 4 already has the custom_id 'r3'"),
    line("grammar", TEXT, prompt="a", regex="("): ("grammar", "regex"),
}
LINES = [*map(good_line, range(10)), *BAD, *map(good_line, range(10, 400))]


def batch(model, source, target, *flags):
    return Command("run-batch", "--model-path", model, "-i", source, "-o", target, *FLAGS, *flags)


def finished(*arguments):
    with batch(*arguments, "--prefill-workers", 0) as job:
        return job.process.wait(LAUNCH_SECONDS), job.log()


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    (folder / "in").write_bytes(b"\n".join(LINES) + b"\n")
    code, log = finished(tiny, folder / "in", folder / "out")
    assert code == 0 and f"{len(LINES)}/{len(LINES)}" in log and f"{len(BAD)} of them errors" in log
    return folder / "in", folder / "out"


def rows_of(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


def test_a_bad_line_gets_an_error_row_and_the_rest_go_on(files):
    for given, row in zip(LINES, rows_of(files[1]), strict=True):
        if given in BAD:
            assert row["custom_id"] == BAD[given][0] and BAD[given][1] in row["error"]["message"]
        else:
            assert (row["custom_id"], row["error"]) == (json.loads(given)["custom_id"], None)


def test_rows_have_the_bits_of_http(tiny, files):
    seeds = []
    with Fleet(tiny, *FLAGS, "--prefill-workers", 0) as fleet:
        for given, row in list(zip(LINES, rows_of(files[1]), strict=True))[21:45]:
            request, reply = json.loads(given), row["response"]["body"]
            over_http = fleet.post(request["url"], {"seed": reply["seed"]} | request["body"] | {"stream": False})
            assert reply["choices"] == over_http.json()["choices"]
            seeds.append(reply["seed"])
    assert len(set(seeds)) == len(seeds)


def test_killed_and_run_again_on_another_fleet_it_gives_the_same_file(tiny, files, tmp_path):
    (source, whole), target = files, tmp_path / "out"
    target.touch()
    for number in (signal.SIGKILL, signal.SIGINT):
        before = len(target.read_bytes())
        with batch(tiny, source, target, "--max-queued-requests", 2, "--prefill-workers", 0) as job:
            job.wait_until(lambda before=before: target.stat().st_size > before + 30_000, LAUNCH_SECONDS)
            family = job.processes()
            job.process.send_signal(number)
            assert job.process.wait() == (130 if number == signal.SIGINT else -number)
            job.wait_until(lambda family=family: not any(map(alive, family)))
        assert whole.read_bytes().startswith(target.read_bytes()) and target.stat().st_size < whole.stat().st_size
        target.write_bytes(target.read_bytes()[:-25])  # as when the kill comes within a write
    missing = len(LINES) - target.read_bytes().count(b"\n")
    source = tmp_path / "as windows saves it"
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n \r\n".join(LINES))
    with batch(tiny, source, target, "--max-queued-requests", 16, "--page-size", 8, "--log-level", "debug") as job:
        assert job.process.wait(LAUNCH_SECONDS) == 0
        assert job.log().count("': 200 in ") == missing
    assert target.read_bytes() == whole.read_bytes()


def test_a_later_run_keeps_the_date_and_the_context_of_the_first(tiny, tmp_path):
    source, target, template = tmp_path / "in", tmp_path / "out", tmp_path / "dated.jinja"
    # Not the date itself, since on some days the tiny model would say the same for both.
    template.write_text("{{ 'then' if strftime_now('%F') == '2025-01-31' else 'later' }} {{ messages[0].content }}")
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8, "seed": 1}
    then = {"chat_template_kwargs": {"strftime_now": "2025-01-31"}}
    response = {"input": "a", "max_output_tokens": 20, "seed": 1}
    lines = [
        line("first", TEXT, prompt="a", max_tokens=1),
        *(line("chat", CHAT, **chat), line("chat then", CHAT, **chat, **then)),
        *(line("response", "/v1/responses", **response), line("response then", "/v1/responses", **response, **then)),
        line("fills the context", TEXT, prompt="a", max_tokens=1000, ignore_eos=True),
    ]
    source.write_bytes(b"\n".join(lines))

    def run(pool):
        flags = "--chat-template", template, "--max-total-tokens", pool, "--max-queued-requests", 1, "--threads", 1
        with Command("run-batch", tiny, "-i", source, "-o", target, "--prefill-workers", 0, *flags) as job:
            return job.process.wait(LAUNCH_SECONDS), job.log()

    def said(row):
        body = row["response"]["body"]
        return body["choices"] if "choices" in body else body["output"][0]["content"]

    assert run(128)[0] == 0
    first = rows_of(target)
    assert said(first[1]) != said(first[2]) and said(first[3]) != said(first[4])
    *_, context, today, _ = first[0]["id"].split("_")
    target.write_bytes(target.read_bytes().splitlines(keepends=True)[0].replace(today.encode(), b"20250131"))
    code, log = run(64)  # it goes on until the smaller pool would show
    assert code == 1 and f"row 6 needs the context of {context} tokens" in log and len(rows_of(target)) == 5
    assert run(256)[0] == 0
    assert list(map(said, rows_of(target))) == [said(first[index]) for index in (0, 2, 2, 4, 4, 5)]
    assert first[5]["response"]["body"]["usage"]["total_tokens"] == int(context) <= 128


def test_the_output_of_another_model_or_input_is_left_alone(tiny, files, tmp_path):
    (source, whole), target = files, tmp_path / "out"
    target.write_bytes(part := whole.read_bytes()[:5000])
    code, log = finished(tiny_model(tmp_path / "other", seed=1), source, target)
    assert code == 1 and "other weights" in log
    (tmp_path / "in").write_bytes(b"\n".join(LINES[:-1]))
    code, log = finished(tiny, tmp_path / "in", target)
    assert code == 1 and "another input" in log
    code, log = finished(tiny, target, target)
    assert code == 1 and "which is the input" in log
    assert target.read_bytes() == part
    code, log = finished(tmp_path / "no model", source, tmp_path / "new")
    assert code == 1 and not (tmp_path / "new").exists()
