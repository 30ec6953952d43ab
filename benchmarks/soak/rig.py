"""Starts a fleet, plain engines, and the clients between them."""

import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from benchmarks.soak.checkpoints import Models
from benchmarks.soak.clients import Clients, Load
from benchmarks.soak.fleet import Fleet, Node, connect, wait
from benchmarks.soak.history import History
from benchmarks.soak.reference import Reference
from benchmarks.soak.stepper import Stepper
from benchmarks.soak.traffic import CONTEXT_LENGTH

T = TypeVar("T")

_EVERY_SERVER = ["--context-length", str(CONTEXT_LENGTH), "--incremental-streaming-output"]
_EVERY_SERVER += ["--tool-call-parser", "hermes", "--reasoning-parser", "none"]
_PLAIN = ["--prefill-workers", "0", "--max-total-tokens", "32768", "--worker-timeout", "120", "--threads", "1"]
_PLAIN += ["--max-running-requests", "48", "--disable-weight-sharing"]  # so that every file in /dev/shm is the fleet's
_HELD = "pages_in_use", "rolling_pages_in_use", "running", "queued", "backlog"
_COUNTERS = {
    "KV bytes transferred": "kv_transfer_bytes",
    "KV bytes lent to prefill": "kv_lent_bytes",
    "tokens restored from host memory": "kv_host_restored_tokens",
    "tokens restored from the store": "kv_store_restored_tokens",
    "failed calls to the store": "kv_store_failures",
    "failovers": "failovers_total",
    "hang-ups before a reply": "http_responses_total",
    "drafts": "spec_draft_tokens",
    "accepted drafts": "spec_accepted_tokens",
    "guard syncs": "guard_syncs",
    "steps": "steps",
}


@dataclass(frozen=True)
class Rig:
    fleet: Fleet
    clients: Clients
    history: History
    models: Models

    def totals(self) -> Counter[str]:
        counters = self.fleet.counters()
        return self.clients.totals() + Counter({name: counters[key] for name, key in _COUNTERS.items()})

    def wait(self, condition: Callable[[], T], what: str) -> T:
        return wait(condition, lambda: f"{what}; the ranks are {self.fleet.ranks()}", self.raise_any_fault)

    def raise_any_fault(self) -> None:
        self.fleet.check()
        self.clients.raise_any_fault()

    def wait_for_work(self) -> None:
        def has_work() -> bool:
            self.clients.rush()
            return any(rank["running"] for rank in self.fleet.ranks(role="decode"))

        self.wait(has_work, "a request to run")

    def let_clients_work(self, seconds: float = 0) -> None:
        """For this long, and until a reply has been checked."""
        before, deadline = self.clients.totals()["exact replies"], time.monotonic() + seconds
        self.wait(lambda: time.monotonic() > deadline and self.clients.totals()["exact replies"] > before, "a reply")

    def rest(self) -> None:
        """Every request ends, and every page comes back. The clients begin no more until they are rushed."""
        fleet = self.fleet
        self.clients.hold(True)
        self.wait(lambda: self.clients.are_idle, "the open requests to end")
        self.wait(lambda: not any(fleet.metrics(each)["open_requests"] for each in fleet.routers), "idle routers")
        self.wait(lambda: not any(rank[name] for rank in fleet.ranks() for name in _HELD), "every page to come back")
        fleet.check_log()


def node(name: str, folder: Path, models: Models, command: str, *flags: object, checkpoint: int = 0) -> Node:
    quantization = ["--quantization", models.quantization] if models.quantization else []
    model = "--model-path", models.checkpoints[checkpoint]
    return Node(name, folder, command, *model, *_EVERY_SERVER, *quantization, *flags)


@contextmanager
def rigged(fleet: Fleet, models: Models, load: Load) -> Iterator[Rig]:
    adapters = [f"{name}={folder}" for name, folder in models.adapters.items()]
    flags, folder = [*_PLAIN, *(["--lora-paths", *adapters] if adapters else [])], fleet.nodes[0].log.parent
    plain = [
        node(f"plain-{at}", folder, models, "serve", *flags, checkpoint=at) for at in range(len(models.checkpoints))
    ]
    with ExitStack() as stack:
        stack.enter_context(fleet.http)
        for program in filter(None, [fleet.store, *fleet.nodes, *plain]):
            stack.callback(program.signal, signal.SIGKILL)
            program.start()
        reference = Reference([stack.enter_context(connect(each.url)) for each in plain], Stepper(models, stack))
        urls, history = [each.url for each in fleet.routers], History(load.adapters)
        rig = Rig(fleet, Clients(fleet.http, urls, history, reference, load), history, models)
        for each in plain:
            wait(partial(fleet.answers, each, "/ready"), each.log.read_text, each.check)
        rig.wait(lambda: fleet.is_whole, "the launch")
        stack.enter_context(rig.clients.running())
        yield rig
