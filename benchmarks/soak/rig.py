"""Starts a fleet, a plain engine for each checkpoint, and the clients between them."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.servers import baton, launched
from benchmarks.soak.clients import Clients
from benchmarks.soak.fleet import Fleet, connect
from benchmarks.soak.history import History
from benchmarks.soak.reference import Reference
from benchmarks.soak.traffic import CONTEXT_LENGTH

_EVERY_SERVER = ["--context-length", str(CONTEXT_LENGTH), "--incremental-streaming-output"]
_EVERY_SERVER += ["--tool-call-parser", "hermes", "--reasoning-parser", "none"]
_PLAIN = ["--prefill-workers", "0", "--max-total-tokens", "32768", "--worker-timeout", "120"]
_PLAIN += ["--disable-weight-sharing"]  # so that every file in /dev/shm is the fleet's
_HELD = "pages_in_use", "rolling_pages_in_use", "running", "queued"
_COUNTERS = {
    "KV bytes transferred": "kv_transfer_bytes",
    "KV bytes lent to prefill": "kv_lent_bytes",
    "failovers": "failovers",
    "rebootstraps": "rebootstraps",
    "accepted drafts": "spec_accepted_tokens",
    "guard syncs on live ranks": "guard_syncs",
    "tokens": "generated_tokens",
}


@dataclass(frozen=True)
class Rig:
    fleet: Fleet
    clients: Clients
    history: History

    def totals(self) -> Counter[str]:
        count = self.fleet.server.counter
        counted = {name: int(count(f"baton_{series}_total")) for name, series in _COUNTERS.items()}
        counted["hang-ups before a reply"] = int(count("baton_http_responses_total", status="0"))
        return self.clients.totals() + Counter(counted)

    def let_clients_work(self, seconds: float = 0) -> None:
        """For this long, and until a reply has been checked."""
        before, deadline = self.clients.totals()["exact replies"], time.monotonic() + seconds
        self.fleet.wait(
            lambda: time.monotonic() > deadline and self.clients.totals()["exact replies"] > before, "a reply"
        )

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """Every request ends, and every page comes back."""
        fleet = self.fleet
        self.clients.hold(True)
        fleet.wait(lambda: self.clients.are_idle, "the open requests to end")
        fleet.wait(lambda: not fleet.server.counter("baton_open_requests"), "the router to let its requests go")
        fleet.wait(
            lambda: not any(rank[name] for rank in fleet.ranks() for name in _HELD),
            "every page to come back",
        )
        fleet.check_log()
        yield
        self.clients.hold(False)


@contextmanager
def rigged(
    checkpoints: Sequence[Path], flags: Sequence[str], log: Path, clients: int, new_tokens: int, seed: int
) -> Iterator[Rig]:
    """The fleet starts on the first checkpoint, with these flags."""
    with ExitStack() as stack:
        launches = [launched(baton(str(checkpoints[0]), *_EVERY_SERVER, *flags), log_file=log)]
        launches += [launched(baton(str(each), *_EVERY_SERVER, *_PLAIN)) for each in checkpoints]
        servers = [ready() for ready in [stack.enter_context(each) for each in launches]]
        http, *engines = (stack.enter_context(connect(server)) for server in servers)
        history = History()
        crowd = Clients(http, history, Reference(engines), new_tokens)
        stack.enter_context(crowd.running(clients, seed))
        yield Rig(Fleet(servers[0], http, log, crowd.raise_any_fault), crowd, history)
