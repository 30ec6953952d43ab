"""The waits that only a real connection shows. They pass while the other cases run."""

import re
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from threading import Thread

import msgspec

from server.routes.format import COMMENT
from tests.limits.bodies import BRIEF, chat, connection, head, response
from tests.limits.case import MESSAGES, RESPONSES, TEXT, WORKS, Case, send
from tests.limits.fleets import begin
from tests.server.mocked import HALTED, mock_worker

_DEADLINE = 240


@contextmanager
def begun_waits(rigs):
    """For each, the future of the seconds that it lasted at most, and of how it ended."""
    with rigs.bare(patience=("--worker-timeout", 600)) as (router, _), ExitStack() as clients:

        def wait_for(end, data):
            start = time.monotonic()
            return _end_of(clients.enter_context(connection(router, data)), start, end)

        with mock_worker(rigs.tiny, router.endpoint) as worker:
            router.wait_until(lambda: router.get("/ready").status_code == 200)
            resumed = BRIEF | {"stream": True}
            last = re.findall("^id: (.*)", send(router, TEXT, resumed).text, re.M)[0]
            worker.step_seconds = HALTED
            held = clients.enter_context(begin(router, TEXT, BRIEF))
            waits = {
                "ping": wait_for(b"event: ping", _post(MESSAGES, chat())),
                "comment": wait_for(COMMENT, _post(RESPONSES, response())),
                "replay": wait_for(COMMENT, _post(TEXT, resumed, f"last-event-id: {last}\r\n")),
            }
            router.wait_until(lambda: router.metric("baton_open_requests") == 4)
            waits["replay"].result(_DEADLINE)  # so the worker has taken them
            start = time.monotonic()
        waits["held"] = _end_of(held, start, b"}")
        waits["idle"] = wait_for(None, b"HEAD /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        waits["stalled"] = wait_for(b"}", head(TEXT, 2) + b"{")
        yield waits


def _post(path, body, header=""):
    data = msgspec.json.encode(body)
    return head(path, len(data))[:-2] + header.encode() + b"\r\n" + data


def _end_of(client, start, end):
    """Until those bytes come, or it is closed."""

    def wait():
        with suppress(OSError):
            client.settimeout(_DEADLINE)
            text = b""
            while not (end and end in text) and (more := client.recv(1 << 16)):
                text += more
            future.set_result((time.monotonic() - start, text.decode() if more else "it is closed"))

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
    Case("without reading its reply. Default: `#`", "half a body", "own", lasting("stalled"), "408 (?s:.*)within # s"),
    Case("a `ping` every # seconds", "no token", "own", lasting("ping"), "event: ping"),
    Case("a comment line every # seconds", "no token", "own", lasting("comment"), ": keep-alive"),
    Case("a comment line # second", "a replay", "own", lasting("replay"), ": keep-alive"),
]
