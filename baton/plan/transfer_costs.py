"""Times the KV transfer: copies of pages, and the real sockets with both of their ends in this process."""

import secrets
import timeit
from collections.abc import Callable
from contextlib import closing

from baton.plan.cost import Transfer
from disagg.sockets.folder import socket_folder
from disagg.sockets.transport import Dialer, Listener, Sockets
from disagg.transfer import messages
from disagg.transfer.sender import MESSAGE_BYTES
from engine.assemble import Engine
from engine.errors import LaunchError
from engine.settings import FleetSettings

_ROUNDS = 20
_MESSAGES = 4
_PATIENCE_MILLISECONDS = 30_000


def time_transfer(engine: Engine) -> Transfer:
    executor = engine.executor
    limits, rolling = engine.limits, executor.rolling_page_bytes > executor.page_bytes  # the larger kind
    size, total = (
        (executor.rolling_page_bytes, limits.rolling_pages) if rolling else (executor.page_bytes, limits.pages)
    )
    pages = range(min(total, max(1, MESSAGE_BYTES // size)))

    def copy_out_and_in() -> None:
        executor.write_pages(pages, executor.read_pages(pages, rolling), rolling)
        executor.wait_until_idle()

    out_and_in = _best_seconds(copy_out_and_in)
    with socket_folder() as folder:
        local, latency = _time_link(f"ipc://{folder}/kv")
    encrypted, _ = _time_link("tcp://127.0.0.1:*")
    return Transfer(2 * len(pages) * size / out_and_in, local, encrypted, latency)


def _time_link(endpoint: str) -> tuple[float, float]:
    """Bytes a second, and the seconds that an empty message takes."""
    settings = FleetSettings(cluster_key=secrets.token_hex(16))
    with closing(Sockets(settings)) as sending, closing(Sockets(settings)) as receiving:
        sender = Listener(sending, endpoint)
        receiver = Dialer(receiving, sender.endpoint, "receiver")

        def fetch(count: int, payload: memoryview) -> None:
            receiver.send(messages.Credit(0, count))
            _await(sender, 1)
            for first in range(count):
                sender.send("receiver", messages.Pages(0, first), payload)
            _await(receiver, count)

        round_trip = _best_seconds(lambda: fetch(1, memoryview(b"")))
        payload = memoryview(secrets.token_bytes(MESSAGE_BYTES))
        return _MESSAGES * MESSAGE_BYTES / _best_seconds(lambda: fetch(_MESSAGES, payload)), round_trip / 2


def _await(end: Listener | Dialer, count: int) -> None:
    while count > 0:
        if not end.socket.poll(_PATIENCE_MILLISECONDS):
            raise LaunchError("a KV link within this host does not answer")
        count -= len(list(end.receive()))


def _best_seconds(action: Callable[[], object]) -> float:
    return min(timeit.repeat(action, number=1, repeat=_ROUNDS))
