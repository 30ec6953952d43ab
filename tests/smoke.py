"""Serves one chat and one grammar with nothing but the runtime dependencies installed. CI runs it before the tests."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.request import ProxyHandler, Request, build_opener

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
DEADLINE_SECONDS = 900


def users_folder(folder):
    """One whose modules have the names of Baton's packages."""
    folder.mkdir()
    for name in ("server", "engine", "disagg"):
        (folder / f"{name}.py").write_text(f'raise SystemExit("the user\'s {name}.py was imported")')
    return folder


@contextmanager
def serving(command, **options):
    """Gives the server's `url`, and what it has `printed`: after the block, all of it."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(DEADLINE_SECONDS)
    server = SimpleNamespace(printed="")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as process:
        try:
            while not (ready := re.search(r"^Ready at (\S+)", server.printed, re.MULTILINE)):
                line = process.stdout.readline()
                assert line, f"the server ended:\n{server.printed}"
                server.printed += line
            server.url = ready[1]
            yield server
        finally:
            process.terminate()
        server.printed += process.stdout.read()
    signal.alarm(0)
    assert "reference device" not in server.printed, f"the kernels were not built:\n{server.printed}"


def ask(server, path, body=None):
    request = Request(server.url + path, body and json.dumps(body).encode())
    return json.load(build_opener(ProxyHandler({})).open(request))


def chat(server, **fields):
    return ask(server, "/v1/chat/completions", {"messages": QUESTION, **fields})["choices"][0]["message"]["content"]


def check_chat(server):
    """Gives the greedy answer."""
    assert chat(server, regex="Lyon|Nice") in ("Lyon", "Nice")
    answer = chat(server, temperature=0, max_tokens=20)
    assert "Paris" in answer
    return answer


if __name__ == "__main__":
    with serving(["make", "serve", f"MODEL={MODEL}", "FLAGS=--port 0"]) as started:
        check_chat(started)
    print(started.printed)
