"""Starts real Baton processes for tests."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton.cli import main
from disagg.workers.topology import ENGINE_MODULES
from tests.processes import Forked, alive, wait_until

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCH_SECONDS = 120
REPLY_SECONDS = 120

T = TypeVar("T")


def run_command(log: str, env: dict[str, str], arguments: list[str]) -> int:
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(env)
    try:
        return main(arguments)
    except SystemExit as end:
        return end.code
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()


class Command:
    """One `baton` command in a process group of its own, with its output kept. Its saved state ends with it.

    It is forked from the server that all tests share, and so are its children, which spares every import. With `cold`,
    or a variable that is not Baton's own and so may be read at import, it starts from nothing, as it does for users.
    """

    stop_signal = signal.SIGTERM

    def __init__(self, *arguments: object, env: dict[str, str] | None = None, cold: bool = False) -> None:
        self._log = tempfile.NamedTemporaryFile(prefix="baton-test-", suffix=".log")  # noqa: SIM115
        self._folder = tempfile.TemporaryDirectory(prefix="baton-test-")
        own = {"XDG_STATE_HOME": self._folder.name, "BATON_WEIGHTS_DIR": f"{self._folder.name}/weights"}
        words, env = list(map(str, arguments)), own | (env or {})
        if cold or not all(name.startswith(("BATON_", "XDG_")) for name in env):
            with open(self._log.name, "ab") as output:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "baton", *words],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=os.environ | env,
                    start_new_session=True,
                )
        else:
            preload = ["baton.cli.serve", "baton.cli.worker", "baton.launch.frontend", *ENGINE_MODULES]
            self.process = Forked("baton", f"{__name__}:run_command", self._log.name, env, words, preload=preload)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        print(self.log())  # pytest shows it if the test failed
        self._log.close()
        self._folder.cleanup()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def wait_until(self, predicate: Callable[[], T], seconds: float = 30) -> T:
        return wait_until(predicate, seconds, lambda: f"The log:\n{self.log()}")

    def processes(self) -> list[psutil.Process]:
        """Its own, and all that it has started, whoever forked them: those that write to its log."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/fd/2") == self._log.name and alive(process):
                    found.append(psutil.Process(process.pid))
        return found

    def stop(self) -> None:
        if self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Fleet(Command):
    """`with Fleet(model, *flags) as fleet:` gives a healthy `baton serve` on a free port."""

    url: str
    stop_signal = signal.SIGINT  # a SIGTERM would wait for open streams
    launch_seconds = LAUNCH_SECONDS

    def __init__(
        self,
        model: str | Path,
        *flags: object,
        env: dict[str, str] | None = None,
        command: str = "serve",
        key: str = "",
        cold: bool = False,
    ) -> None:
        """`key` is sent with every request."""
        super().__init__(command, "--model-path", model, "--port", 0, *flags, env=env, cold=cold)
        self.http = httpx.Client(
            timeout=REPLY_SECONDS, trust_env=False, headers={"Authorization": f"Bearer {key}"} if key else {}
        )

    def __enter__(self) -> Self:
        try:
            self.wait_until(self._healthy, self.launch_seconds)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.http.close()
        super().__exit__(*exception)

    def _healthy(self) -> bool:
        assert self.process.poll() is None, f"baton exited with {self.process.returncode}:\n{self.log()}"
        if not (found := re.search(r"Ready at (http://\S+)\s", self.log())):
            return False
        self.url = found[1]
        return self.get("/health").status_code == 200

    def get(self, path: str) -> httpx.Response:
        return self.http.get(self.url + path)

    def post(self, path: str, json: Any = None) -> httpx.Response:
        return self.http.post(self.url + path, json=json)

    def generate(self, **body: Any) -> Any:
        """The JSON that /generate answers. Anything but a 200 fails the test."""
        response = self.post("/generate", body)
        assert response.status_code == 200, response.text
        return response.json()

    def workers(self) -> list[dict[str, Any]]:
        return self.get("/server_info").json()["workers"]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples called `name` that have these labels; 0 if there are none."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
