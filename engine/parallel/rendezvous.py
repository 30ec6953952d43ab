"""Where a group's ranks find each other, on one host or several, and watch each other's progress."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import count

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed import DistError

from engine.errors import LaunchError
from engine.parallel.address import RendezvousAddress

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
_START_POLL_SECONDS = 0.02
_POLLS_BEFORE_LOG = 250
_STORE_TIMEOUT = timedelta(minutes=5)  # for an answer from a rank that is still importing torch


class Rendezvous:
    def __init__(self, address: RendezvousAddress, rank: int, size: int) -> None:
        """Waits for the store for as long as it takes, so that nodes can start in any order."""
        self.spans_hosts = address.spans_hosts
        self.rank, self.size = rank, size
        self._progress = 0
        waits = False
        while not self._join(address):
            if not waits:
                log.info("waiting for node 0 at %s:%d", address.host, address.port)
            waits = True
            time.sleep(POLL_SECONDS)

    def exchange(self, topic: str, mine: str) -> list[str]:
        """What each rank says. One that is killed meanwhile is seen by its parent, or when it comes back."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        try:
            self.store.set(keys[self.rank], mine)
            for poll in count():
                if self.store.check(keys):
                    break
                if self.store.check(["failed"]):
                    raise LaunchError(self.store.get("failed").decode())
                if poll == _POLLS_BEFORE_LOG and self.spans_hosts:
                    log.info(
                        "waiting for ranks %s", [rank for rank, key in enumerate(keys) if not self.store.check([key])]
                    )
                time.sleep(_START_POLL_SECONDS)
            return [value.decode() for value in self.store.multi_get(keys)]
        except DistError:
            raise LaunchError("rank 0 ended while this one was starting") from None

    def give_up(self, why: str) -> None:
        """End the waits of the other ranks."""
        with suppress(DistError):
            self.store.compare_set("failed", "", f"rank {self.rank} could not start: {why}")

    def watch_progress(self, own: Callable[[], int]) -> None:
        """From a thread, since this rank's loop may be the one that waits, and the store's rank the one that hangs."""

        def publish() -> None:
            published = 0
            with suppress(DistError):
                while True:
                    latest = own()
                    self._progress, published = self.store.add("progress", latest - published), latest
                    time.sleep(POLL_SECONDS)

        threading.Thread(target=publish, daemon=True).start()

    def progress(self) -> int:
        """How much the whole group has got done, so that a rank can tell a slow peer from a wedged one."""
        return self._progress

    def _join(self, address: RendezvousAddress) -> bool:
        hosts = address.listener is not None
        try:
            # Unlike the store's own attempts, this can be interrupted. It also shows which address faces the others.
            with socket.create_connection((address.host, address.port), timeout=5) as probe:
                self.own_address: str = probe.getsockname()[0]
            store = TCPStore(
                address.host, address.port, None, hosts, _STORE_TIMEOUT, False, master_listen_fd=address.listener
            )
            self.store: Store = PrefixStore(address.prefix, store)
            if self.store.add(f"joined/{self.rank}", 1) == 1:
                return True
            self.give_up("it was restarted")  # this is the store of the group's last life, which has yet to end
        except (OSError, DistError) as error:
            if hosts:
                raise LaunchError(f"cannot meet the other ranks at {address.host}:{address.port}: {error}") from None
        return False
