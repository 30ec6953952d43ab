"""Installs the last commit in each way that users do, and serves from it: `make test-install`.

pip installs the wheel, the sdist and a git URL in turn, first without the extras and then with them. Only Baton is
removed in between, because the dependencies are the same each time and take gigabytes.
"""

import os
import subprocess
import sys
import tempfile
import threading
import tomllib
import venv
from contextlib import contextmanager
from pathlib import Path

from tests.checkpoints import tiny_model
from tests.deployment import ROOT
from tests.disagg.tiers.valkey import Valkey
from tests.server.monitoring.test_traces import Collector
from tests.smoke import DEADLINE_SECONDS, MODEL, QUESTION, ask, chat, check_chat, serving, users_folder

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = sorted(PROJECT["optional-dependencies"].keys() - {"dev"})
INTERPRETED = {"TRITON_INTERPRET": "1"}
LIBRARY = f"""
from baton import LLM
with LLM({MODEL!r}) as llm:
    print(llm.chat({QUESTION}, temperature=0, max_tokens=20).text)
"""
TRAINER = """
import sys
from baton.trl import patch_trl
patch_trl()
from trl import GRPOTrainer
from trl.generation.vllm_generation import VLLMClient
print(len(VLLMClient(base_url=sys.argv[1]).generate([[1, 2, 3]], max_tokens=3, temperature=0)["completion_ids"][0]))
"""


class User:
    """Has a new environment, and works in a folder outside the checkout."""

    def __init__(self, scratch):
        venv.create(scratch / "venv", with_pip=True, symlinks=True)
        self.python, self.baton = scratch / "venv/bin/python", scratch / "venv/bin/baton"
        self._folder = users_folder(scratch / "project")
        # With a cache, pip compiles each source once.
        own = {"XDG_STATE_HOME": str(scratch / "state"), "PIP_CACHE_DIR": str(scratch / "cache")}
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | own

    def run(self, *command, fails=False, **variables):
        options = {"cwd": self._folder, "env": self._env | variables, "timeout": 2 * DEADLINE_SECONDS}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert bool(done.returncode) == fails and "was imported" not in done.stderr, (command, done.stderr)
        return (done.stderr if fails else done.stdout).strip()

    def pip(self, *arguments):
        return self.run(self.python, "-m", "pip", *arguments)

    @contextmanager
    def installed(self, requirement, pip_flags):
        self.pip("install", "--no-compile", *pip_flags, requirement)
        yield
        self.pip("uninstall", "--yes", PROJECT["name"])
        assert "No module named 'baton" in self.run(self.python, "-c", "import baton.cli", fails=True)
        print(f"served from {requirement}", flush=True)

    def serve(self, model, *flags):
        return self.baton, "serve", "--model-path", model, "--port", "0", *flags

    @contextmanager
    def serving(self, model, *flags, **variables):
        with serving(self.serve(model, *flags), cwd=self._folder, env=self._env | variables) as server:
            yield server
        assert "was imported" not in server.printed, server.printed


def build(scratch):
    """The wheel, the sdist and a git URL."""
    subprocess.run(["git", "clone", "--quiet", ROOT, scratch / "clone"], check=True, timeout=DEADLINE_SECONDS)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=scratch / "clone", text=True).strip()
    (home := scratch / "builder").mkdir()
    (builder := User(home)).pip("install", "build")
    builder.run(builder.python, "-m", "build", "--outdir", scratch, scratch / "clone")
    (wheel,), (sdist,) = scratch.glob("*.whl"), scratch.glob("*.tar.gz")
    return wheel.as_uri(), sdist.as_uri(), f"git+file://localhost{scratch}/clone@{commit}"  # pip 23 wants a host


def check_without_extras(user, tiny, valkey, collector):
    with user.serving(MODEL) as server:
        answer = check_chat(server)
    assert user.run(user.python, "-c", LIBRARY) == answer
    user.pip("uninstall", "--yes", "triton")  # on x86-64, xgrammar brings it
    wishes = {
        "cuda": user.serve(tiny, "--device", "cuda"),
        "nixl": user.serve(tiny, "--disaggregation-transfer-backend", "nixl"),
        "otel": user.serve(tiny, "--otlp-traces-endpoint", collector.url),
        "redis": user.serve(tiny, "--kv-store", valkey.url),
        "trl": (user.python, "-c", "import baton.trl"),
    }
    assert list(wishes) == EXTRAS
    for extra, command in wishes.items():
        printed = user.run(*command, fails=True, **INTERPRETED)
        assert f"pip install 'baton-serve[{extra}]'" in printed.splitlines()[-1], printed
        assert extra == "trl" or "Traceback" not in printed, printed


def check_with_extras(user, tiny, valkey, collector):
    valkey.client.flushall()
    collector.bodies.clear()
    flags = "--kv-store", valkey.url, "--otlp-traces-endpoint", collector.url, "--local-prefill-tokens", "0"
    with user.serving(MODEL, *flags, "--disaggregation-transfer-backend", "nixl") as server:
        answer = check_chat(server)
        assert user.run(user.python, "-c", TRAINER, server.url).splitlines()[-1] == "3"
        assert any(each["counters"].get("kv_direct_bytes") for each in ask(server, "/server_info")["workers"])
    assert collector.spans() and valkey.client.keys()
    assert user.run(user.python, "-c", LIBRARY) == answer
    with user.serving(tiny, "--device", "cuda", "--prefill-workers", "0", **INTERPRETED) as server:
        assert chat(server, messages=[{"role": "user", "content": "a"}], regex="b") == "b"


@contextmanager
def services(folder):
    valkey = Valkey(folder)
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever).start()
        try:
            yield valkey, collector
        finally:
            collector.shutdown()
            valkey.kill()


def main(scratch, pip_flags):
    with services(scratch) as running:
        sources, user, tiny = build(scratch), User(scratch), tiny_model(scratch / "tiny", num_hidden_layers=1)
        for extras, check in (("", check_without_extras), (f"[{','.join(EXTRAS)}]", check_with_extras)):
            for source in sources:
                with user.installed(f"{PROJECT['name']}{extras} @ {source}", pip_flags):
                    check(user, tiny, *running)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="baton-installs-") as folder:
        main(Path(folder), sys.argv[1:])
