"""A real router in front of a mock worker, whose pace a test sets."""

import tempfile
import threading
from contextlib import contextmanager

from baton.sim.mock_worker import MockWorker
from engine.settings import Settings
from tests.fleet import Fleet

HALTED = 1e6  # seconds a step: the worker accepts requests and gives no token


@contextmanager
def mocked_fleet(model, *flags, step_seconds=0.001):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        endpoint = f"ipc://{folder}/router"
        with (
            Fleet(model, "--worker-endpoint", endpoint, *flags, command="router") as fleet,
            mock_worker(model, endpoint, step_seconds) as worker,
        ):
            fleet.wait_until(lambda: fleet.get("/ready").status_code == 200)
            yield fleet, worker


@contextmanager
def mock_worker(model, endpoint, step_seconds=0.001):
    worker = MockWorker(Settings.of(model_path=str(model), router=endpoint), step_seconds)
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield worker
    finally:
        worker.stop()
        thread.join(30)
