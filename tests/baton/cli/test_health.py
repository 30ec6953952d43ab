"""`baton health` tells a worker that advances from one that is loading or wedged. No router is needed for that."""

import os
import socket
import tempfile
from contextlib import contextmanager

import pytest

from baton.launch.placeholder import Placeholder
from disagg.workers.health import complaint
from tests.deployment import baton
from tests.disagg.planted import planted
from tests.fleet import LAUNCH_SECONDS, Command


@contextmanager
def lone_worker(model, folder, *flags, env=None):
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        flags += ("--model-path", model, "--router", f"ipc://{sockets}/router", "--health-dir", folder)
        with Command("worker", *flags, env=env) as worker:
            worker.wait_until(lambda: "is loading" in (complaint(folder) or ""), LAUNCH_SECONDS)
            worker.wait_until(lambda: not complaint(folder), LAUNCH_SECONDS)
            yield worker


@pytest.mark.slow
def test_a_wedged_worker_fails_its_check_and_then_exits(tiny, tmp_path):
    (turnstile := tmp_path / "turnstile").write_text('{"null": 1}')
    env = planted("turnstile") | {"TEST_TURNSTILE": str(turnstile), "BATON_DISAGGREGATION_MODE": "null"}
    with lone_worker(tiny, tmp_path, "--worker-timeout", 1, env=env) as worker:
        worker.wait_until(lambda: baton("health", "--health-dir", tmp_path).returncode == 0)
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "pipe").replace(turnstile)  # the next plan waits for ever to read it
        worker.wait_until(lambda: "makes no progress" in baton("health", "--health-dir", tmp_path).stderr)
        assert worker.process.wait(60) == 1 and "exiting, to be restarted" in worker.log()


def test_every_rank_of_this_run_counts_and_none_of_the_last(tiny, tmp_path):
    (tmp_path / "earlier.0.health").touch()
    (tmp_path / "unrelated").touch()
    with lone_worker(tiny, tmp_path, "--tp-size", 2):
        assert len(list(tmp_path.glob("null-*.health"))) == 2 and len(list(tmp_path.iterdir())) == 3


def test_a_check_says_what_is_wrong(tiny, tmp_path):
    def reason(*arguments):
        result = baton(*arguments)
        assert result.returncode == 1 and result.stderr.count("\n") == 1
        return result.stderr

    assert "no worker has started" in reason("health", "--health-dir", tmp_path / "missing")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        assert "refused" in reason("health", "--url", url)
        port.listen()
        starting = Placeholder(port)
        assert "503" in reason("health", "--url", url)
        starting.hand_over()
    flags = ("--model-path", tiny, "--router", f"ipc://{tmp_path}/private/router")
    assert "cannot use --health-dir" in reason("worker", *flags, "--health-dir", tiny / "config.json")
