"""Starts the servers that a benchmark compares, and reads their counters."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATON = [sys.executable, "-P", "-m", "baton"]
LAUNCH_SECONDS = 1200
WORK_SECONDS = 600
ANSWER_SECONDS = STOP_SECONDS = 60
IDLE_SECONDS = 10  # for which an idle server is watched


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    seconds_to_ready: float

    def call(self, path: str, **body: object) -> httpx.Response:
        """A POST if there is a body."""
        method, seconds = ("POST", WORK_SECONDS) if body else ("GET", ANSWER_SECONDS)
        response = httpx.request(method, self.url + path, json=body or None, timeout=seconds, trust_env=False)
        return response.raise_for_status()

    def workers(self, **wanted: object) -> list[dict[str, Any]]:
        """The ranks in /server_info that have these values."""
        return [rank for rank in self.call("/server_info").json()["workers"] if wanted.items() <= rank.items()]

    def counter(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        page = self.call("/metrics").text
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def processes(self) -> list[psutil.Process]:
        return family_of(self.pid)

    def cores_in_use(self, seconds: float) -> float:
        return cores_in_use(seconds, self.pid)[0]

    def suspend(self) -> None:
        _for_each(family_of(self.pid), psutil.Process.suspend)

    def resume(self) -> None:
        _for_each(family_of(self.pid), psutil.Process.resume)


def family_of(pid: int) -> list[psutil.Process]:
    try:
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def cpu_seconds(pid: int) -> float:
    """Of a process and its descendants."""
    return sum(_for_each(family_of(pid), lambda process: sum(process.cpu_times()[:2])))


def cores_in_use(seconds: float, *pids: int) -> list[float]:
    before = list(map(cpu_seconds, pids))
    time.sleep(seconds)
    return [(cpu_seconds(pid) - start) / seconds for pid, start in zip(pids, before, strict=True)]


def _for_each(processes: list[psutil.Process], action: Callable[[psutil.Process], Any]) -> list[Any]:
    outcomes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            outcomes.append(action(process))
    return outcomes


def parser_for(description: str | None, model: str | None = MODEL) -> argparse.ArgumentParser:
    """No flag may be shortened, since those that it does not know may be meant for the server."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)
    if model:
        parser.add_argument("--model-path", "--model", default=model)
    return parser


def wait_for(condition: Callable[[], object], failure: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(failure)
        time.sleep(0.05)


def baton(model: str, *flags: str) -> list[str]:
    return [*BATON, "serve", "--model-path", model, *flags]


@contextmanager
def launched(
    command: Sequence[str], environment: Mapping[str, str] | None = None, log_file: Path | None = None
) -> Iterator[Callable[[], Server]]:
    """Starts a command that takes --port and answers /health. Gives a function that waits until it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()

    def ready() -> Server:
        with httpx.Client(trust_env=False) as http:
            while not _healthy(http, url):
                if process.poll() is not None or time.monotonic() - started > LAUNCH_SECONDS:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read()}")
                time.sleep(0.05)
        return Server(url, process.pid, time.monotonic() - started)

    with (
        log_file.open("w+", errors="replace") if log_file else tempfile.TemporaryFile("w+", errors="replace") as log,
        tempfile.TemporaryDirectory() as state,  # so that no run goes on from another, or from the user's server
    ):
        variables = {**os.environ, "BATON_STATE_STORE": Path(state).as_uri(), **(environment or {})}
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=variables)
        try:
            yield ready
        finally:
            family = family_of(process.pid) if process.poll() is None else []
            _for_each(family, psutil.Process.resume)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            _for_each(family, psutil.Process.kill)
            process.wait()


@contextmanager
def serving(command: Sequence[str]) -> Iterator[Server]:
    with launched(command) as ready:
        yield ready()


@contextmanager
def serving_all(*commands: Sequence[str]) -> Iterator[list[Server]]:
    """They start at the same time."""
    with ExitStack() as stack:
        starting = [stack.enter_context(launched(command)) for command in commands]
        yield [ready() for ready in starting]


def _healthy(http: httpx.Client, url: str) -> bool:
    with suppress(httpx.TransportError):
        return http.get(f"{url}/health").status_code == 200
    return False
