"""Records what a release offers, by running it: python -m tests.compat.record NAME [--source FOLDER]

It writes releases/NAME/, to which test_releases.py then holds every later release. No record is ever rewritten.
"""

import argparse
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

import httpx

from tests.compat import surface
from tests.compat.seeded import SKELETON, skeleton_of

MODEL = {"--model-path": "model"}
NEEDED = {
    "health": {},
    "bench": {},
    "predict": {"--cost-model": "cost-model.json"},
    "recommend": {"--cost-model": "cost-model.json", "--devices": "2"},
    "train-draft": MODEL | {"--output": "new-output"},
}
# Values that are no default come first, so that a spelling which is ignored shows.
VALUES = ("3", "0.75", "4099", "2", "1", "0")
OWN_VALUES = {
    r"model(-path)?": "model",
    r"speculative-draft-model-path": "head",
    r".*-key": "a-key-that-is-long-enough-for-a-cluster",
    r".*-file": "key.txt",
    r"chat-template": "template.jinja",
    r"prompts": "prompts.txt",
    r"(kv-)?host": "127.0.0.2",
    r"(health|weights)-dir|profile|salt|served-model-name": "{flag}",
    r".*url": "http://127.0.0.1:1234",
    r"router|worker-endpoint": "ipc://sockets/router",
    r"dist-init-addr": "127.0.0.1:1234",
    r"allowed-origins": "https://example.com",
    r"state-store": "file:///srv/state",
    r"cost-model": "cost-model.json",
    r"trace": "load-trace.jsonl",
    r"gpu": "h100",
    r"plot": "plot.png",
    r"output|record": "new-{flag}",
    r"extra-body": '{"temperature": 0.7}',
    r"tool-call-parser": "qwen25",
    r"reasoning-parser": "qwen3",
}
DRAFTS = {"--speculative-algorithm": "EAGLE", "--speculative-draft-model-path": "head"}
COMPANIONS = [  # what some flags are refused without
    {},
    DRAFTS,
    DRAFTS | {"--draft-acceptance": "0.75"},
    {"--speculative-draft-model-path": "head"},
    {"--speculative-draft-model-path": "head", "--draft-acceptance": "0.75"},
    {"--draft-acceptance": "0.75"},
    {"--dp-size": "3"},
    {"--nnodes": "3", "--dp-size": "3", "--dist-init-addr": "127.0.0.1:1234"},
    {"--kind": "shared-prefix"},
    {"--kind": "multi-turn"},
    {"--trace": "load-trace.jsonl"},
    {"--rates": "3"},
    MODEL | {"--gpu": "h100", "--cost-model": ...},
]

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "logprobs": True, "top_logprobs": 1}
TEXT = {"prompt": "Hi", "max_tokens": 2, "logprobs": 0, "echo": True, "return_token_ids": True}
NATIVE = {"text": "Hi", "return_logprob": True, "top_logprobs_num": 1, "return_sampling_mask": True}
FIXED = {"temperature": 0, "logit_bias": {"64": 100}}  # a completion's logprobs have tokens as their keys
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
BODIES = {  # in the order of the calls; the other routes come last, with no body
    "/v1/chat/completions": [CHAT | FIXED | {"return_meta_info": True}, CHAT | FIXED | STREAM],
    "/v1/completions": [TEXT | FIXED, TEXT | FIXED | STREAM],
    "/generate": [surface.PROBE | {"stream": True}, NATIVE | {"sampling_params": FIXED | {"max_new_tokens": 2}}],
    **{path: [{"prompt": "Hi"}] for path in ("/tokenize", "/v1/tokenize")},
    **{path: [{"tokens": [64]}] for path in ("/detokenize", "/v1/detokenize")},
    "/abort_request": [{"abort_all": True}],
    "/pause_generation": [{"mode": "retract"}],
    "/continue_generation": [{}],
    "/begin_weight_update": [{}],
    "/end_weight_update": [{}],
    "/update_weights_from_disk": [{"model_path": "updated", "weight_version": "1"}],
    "/update_weight_version": [{"new_version": "2"}],
}
LOAD = "--kind multi-turn --requests 4 --turns 2 --input-tokens 20-40 --output-tokens 200 --think-seconds 0.01"
BENCH = "bench --trace load-trace.jsonl --vocab-size 256 --salt s --ttft-ms 60000"
PREDICT = "predict --cost-model cost-model.json --trace load-trace.jsonl --ttft-ms 60000"
TRAIN = "train-draft --model-path model --prompts prompts.txt --draft-vocab-size 64 --threads 1"
ENDPOINT = "ipc://{folder}/sockets/router"
ROUTER, WORKER = f"--worker-endpoint {ENDPOINT}", f"--router {ENDPOINT}"


class Recorder:
    """Works in the current folder, and copies into `target` what is to be kept."""

    def __init__(self, source, target):
        entry = tomllib.loads((source / "pyproject.toml").read_text())["project"]["scripts"]["baton"].partition(":")[0]
        sys.path.insert(0, str(source))
        self.cli, self.source, self.target = import_module(entry), source, target
        assert Path(self.cli.__file__).is_relative_to(source)
        self.command = [sys.executable, "-c", f"import sys, {entry}; sys.exit({entry}.main())"]
        os.environ.update(PYTHONPATH=str(source), XDG_STATE_HOME=str(Path("home").resolve()), COLUMNS="400")
        self.http = httpx.Client(timeout=120, trust_env=False)

    def run(self, line):
        subprocess.run([*self.command, *line.split()], check=True, timeout=300)

    @contextmanager
    def running(self, line):
        """Gives the process, and a function that waits for a pattern in its output."""
        with tempfile.NamedTemporaryFile() as log:
            words = line.format(folder=Path.cwd()).split()
            process = subprocess.Popen([*self.command, *words], stdout=log, stderr=log)

            def output():
                assert process.poll() is None, f"baton {line} has exited"
                return Path(log.name).read_text()

            try:
                yield process, lambda pattern: _until(lambda: re.search(pattern, output()))
            finally:
                process.send_signal(signal.SIGINT)
                process.wait(60)
                print(Path(log.name).read_text())

    @contextmanager
    def fleet(self, router, worker):
        with (
            self.running(f"router --port 0 {ROUTER} {router}") as (_, shown),
            self.running(f"worker {WORKER} {worker}"),
        ):
            url = shown(r"Ready at (http://\S+)\s")[1]
            _until(lambda: self.http.get(f"{url}/ready").status_code == 200)
            yield url

    def keep(self, *paths):
        for path in map(Path, paths):
            is_text = path.suffix not in (".pt", ".safetensors")
            text = path.read_text().replace(str(Path.cwd()), "{folder}") if is_text else skeleton_of(path)
            self.write(f"{path}" if is_text else f"{path}{SKELETON}", text)

    def write(self, name, text):
        (self.target / name).parent.mkdir(parents=True, exist_ok=True)
        (self.target / name).write_text(text)

    def write_json(self, name, entries):
        rows = ",\n".join(f" {json.dumps(key)}: {_rows(value)}" for key, value in entries.items())
        self.write(name, f"{{\n{rows}\n}}\n")

    def files(self):
        self.run("profile --model-path model --seconds 1 --threads 1 --max-total-tokens 2048")
        self.run(f"recommend --cost-model cost-model.json --devices 2 --chunk-sizes 128 --page-size 8 {LOAD}")
        with self.running(f"{TRAIN} --output job --minutes 0.5") as (process, shown):
            shown("Generating")
            time.sleep(0.2)
            process.send_signal(signal.SIGSTOP)  # for the rest of its time to generate, so that the job stays small
            time.sleep(12)
            process.send_signal(signal.SIGCONT)
            shown("Training: step")
        shutil.copytree("job", "head")
        self.run(f"{TRAIN} --output head --minutes 0.5")
        head = "--speculative-algorithm EAGLE3 --speculative-draft-model-path head --speculative-num-steps 2"
        worker = f"--config recommended.yaml {head}"
        with self.fleet("--config recommended.yaml", f"{worker} --profile chrome-trace.json") as url:
            self.http.post(f"{url}/generate", json=surface.PROBE | {"sampling_params": {"max_new_tokens": 2}})
        with self.fleet("--config recommended.yaml", worker) as url:
            self.run(f"bench --base-url {url} --vocab-size 256 {LOAD} --record load-trace.jsonl")
            self.run(f"{BENCH} --base-url {url} --output bench.json")
            self.routes(url)
        self.run(PREDICT)
        self.keep("cost-model.json", "recommended.yaml", "chrome-trace.json", "load-trace.jsonl", "bench.json")
        self.keep("prediction.json", *Path("head").iterdir(), *Path("job").glob("*/*"))
        self.write_json("ran.json", {"worker": worker, "bench": BENCH, "predict": PREDICT, "train": TRAIN})

    def programs(self):
        """Those in its manual that call a server at the default address."""
        pages = [self.source / "README.md", *sorted(self.source.glob("docs/*.md"))]
        found = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in pages}
        found = {page: [each for each in programs if surface.ADDRESS in each] for page, programs in found.items()}
        self.write_json("programs.json", {page: programs for page, programs in found.items() if programs})

    def routes(self, url):
        fields = surface.request_fields(self.http.get(f"{url}/openapi.json").json())
        self.write_json("request-fields.json", {route: " ".join(each) for route, each in fields.items() if each})
        calls = [(f"POST {path}", body) for path, bodies in BODIES.items() for body in bodies]
        calls += [(route, None) for route in fields if route.split()[1] not in BODIES]
        answers = []
        for route, body in calls:
            status, reply = surface.answer_of(self.http, url, route, body)
            assert status == 200 or body is None, (route, reply)
            shown = {"reply": " ".join(surface.leaves_of(reply))} if status == 200 else {}
            answers.append({"route": route, "body": body, "status": status, **shown})
        metrics = sorted(surface.metrics_of(self.http.get(f"{url}/metrics").text))
        self.write_json("http.json", {"calls": answers, "metrics": metrics})

    def flags(self):
        listed = {command: self._listed(command) for command in self.cli.COMMANDS}
        everywhere = [each for flags in listed.values() for each in flags]
        self.write_json("commands.json", {name: self._lines(name, flags, everywhere) for name, flags in listed.items()})
        aliases = {names[0]: " ".join(names[1:]) for names, _ in everywhere if len(names) > 1}
        self.write_json("aliases.json", aliases)
        sources = "".join(path.read_text() for path in self.source.glob("*/**/*.py") if self._is_product(path))
        self.write("variables.txt", "".join(sorted({f"{name}\n" for name in re.findall('"(BATON_[A-Z_]+)"', sources)})))

    def _is_product(self, path):
        return (self.source / path.relative_to(self.source).parts[0] / "__init__.py").exists()

    def _listed(self, command):
        """The names of each flag in --help, and the values to try."""
        with redirect_stdout(io.StringIO()) as shown, suppress(SystemExit):
            self.cli.main([command, "--help"])
        flags = []
        for usage in re.findall(r"^  (--\S+(?: \S+)*)", shown.getvalue(), re.MULTILINE):
            names, kind = re.findall(r"--[\w-]+", usage), usage.split()[-1]
            if names[0] not in ("--config", "--help"):
                is_switch = kind.startswith("--") or "BOOL" in kind
                flags.append((names, [None] if is_switch else [] if kind.isupper() and "|" not in kind else kind))
        return [(names, each.strip("[]").split("|") if isinstance(each, str) else each) for names, each in flags]

    def _lines(self, command, listed, everywhere):
        """A few accepted command lines that between them have every flag, and every choice that is accepted."""
        parse, lines, seen = self.cli.module_of(command).parse, [], set()

        def refusal(line):
            with redirect_stderr(io.StringIO()) as shown:
                try:
                    surface.parsed(parse, surface.as_arguments(line))
                except (Exception, SystemExit) as error:
                    return f"{error} {shown.getvalue()}"
            return ""

        def place(flag, value):
            if any(line.get(flag, ...) == value for line in lines):
                return True
            for line in lines:
                if flag not in line and not refusal(line | {flag: value}):
                    line[flag] = value
                    return True
            for companions in COMPANIONS:
                line = NEEDED.get(command, MODEL) | companions | {flag: value}
                if not refusal(line := {name: each for name, each in line.items() if each is not ...}):
                    lines.append(line)
                    return True
            return False

        takes_only_flags = command == "health"
        for (flag, *aliases), choices in listed if takes_only_flags else [*listed, *everywhere]:  # some are unlisted
            if flag in seen or "unknown flag" in refusal({flag: "1"}):
                continue
            seen.update([flag, *aliases])
            own = [
                each.replace("{flag}", flag[2:]) for name, each in OWN_VALUES.items() if re.fullmatch(name, flag[2:])
            ]
            if not any([place(flag, each) for each in choices] or (place(flag, each) for each in own or VALUES)):
                print(f"left out: {command} {flag}, which refuses all of VALUES, OWN_VALUES and COMPANIONS")
        for line in () if takes_only_flags else lines:
            assert surface.other_spellings(parse, line) == 3 * [surface.parsed(parse, surface.as_arguments(line))]
        return lines

    def state(self):
        with self.fleet(
            "--model model --state-store file://{folder}/state", "--model model --weights-dir state/weights"
        ) as url:

            def call(path, **body):
                self.http.post(url + path, json=body).raise_for_status()

            (worker,) = self.http.get(f"{url}/server_info").json()["workers"]
            call("/update_weights_from_disk", model_path="updated", weight_version="step-7")
            call("/pause_generation")
            os.kill(worker["pid"], signal.SIGSTOP)  # or it would leave at once, and its drain be forgotten
            try:
                call("/drain_worker", id=worker["id"])
                self.keep("state/state.json", *Path("state/weights").iterdir())
            finally:
                os.kill(worker["pid"], signal.SIGKILL)


def _rows(value):
    if not isinstance(value, list):
        return json.dumps(value)
    return "[\n" + ",\n".join(f"  {json.dumps(each)}" for each in value) + "\n ]"


def _until(predicate):
    deadline = time.monotonic() + 90
    while not (result := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's tag or commit")
    parser.add_argument("--source", type=Path, default=Path(), help="its files, with the cpu kernels built")
    parts = ["files", "flags", "programs", "state"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="flags needs files")
    given = parser.parse_args()
    source, target = given.source.resolve(), surface.RECORDS / given.name
    if target.exists():
        parser.error(f"{given.name} has a record already")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        surface.furnish(Path())
        recorder = Recorder(source, Path("record"))
        for part in given.parts:
            getattr(recorder, part)()
        shutil.copytree("record", target)


if __name__ == "__main__":
    main()
