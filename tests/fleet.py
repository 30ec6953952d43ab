"""Starts real Baton processes for tests."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
from prometheus_client.parser import text_string_to_metric_families

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCH_SECONDS = 120
REPLY_SECONDS = 120

T = TypeVar("T")


class Command:
    """One `baton` command in a process group of its own, with its output kept. Its saved state ends with it."""

    stop_signal = signal.SIGTERM

    def __init__(self, *arguments: object, env: dict[str, str] | None = None) -> None:
        self._log = tempfile.NamedTemporaryFile(prefix="baton-test-", suffix=".log")  # noqa: SIM115
        self._folder = tempfile.TemporaryDirectory(prefix="baton-test-")
        own = {"XDG_STATE_HOME": self._folder.name, "BATON_WEIGHTS_DIR": f"{self._folder.name}/weights"}
        with open(self._log.name, "ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **own, **(env or {})},
                start_new_session=True,
            )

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
        """Poll until `predicate` gives something true, and return that."""
        deadline = time.monotonic() + seconds
        while not (result := predicate()):
            assert time.monotonic() < deadline, f"still false after {seconds} s. The log:\n{self.log()}"
            time.sleep(0.02)
        return result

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
    ) -> None:
        """`key` is sent with every request."""
        super().__init__(command, "--model-path", model, "--port", 0, *flags, env=env)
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
