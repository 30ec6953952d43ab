"""The docs' two long waits. They pass while the other cases run."""

import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from threading import Thread

from tests.limits.bodies import BRIEF, answer, connection
from tests.limits.case import TEXT, WORKS, Case
from tests.limits.fleets import begin
from tests.server.mocked import HALTED, mock_worker

_DEADLINE = 240


@contextmanager
def begun_waits(rigs):
    """For each, the future of the seconds that it lasted at most, and of how it ended."""
    with rigs.bare() as (router, _):
        with mock_worker(rigs.tiny, router.endpoint, HALTED):
            router.wait_until(lambda: router.get("/ready").status_code == 200)
            held = begin(router, TEXT, BRIEF)
            router.wait_until(lambda: router.metric("baton_open_requests"))
            start = time.monotonic()
        with held, connection(router, b"HEAD /health HTTP/1.1\r\nhost: localhost\r\n\r\n") as idle:
            answer(idle)
            yield {"held": _end_of(held, start), "idle": _end_of(idle, start)}


def _end_of(client, start):
    def wait():
        with suppress(OSError):
            client.settimeout(_DEADLINE)
            text = answer(client)
            while text and "}" not in text:
                text += answer(client)
            future.set_result((time.monotonic() - start, text or "it is closed"))

    future = Future()
    Thread(target=wait, daemon=True).start()
    return future


def lasting(name):
    """Load can only lengthen it. A router notices a lost worker up to a heartbeat after it last saw it."""

    def trial(rigs, seconds):
        lasted, end = rigs.waits[name].result(_DEADLINE)
        return WORKS if lasted > 0.9 * seconds else f"it lasted {lasted} s", end

    return trial


CASES = [
    Case("open requests wait up to # for one", "no worker", "own", lasting("held"), "503 (?s:.*)ready for # seconds"),
    Case("An idle connection is closed after #", "idle", "own", lasting("idle"), "it is closed"),
]
