"""The real `Fleet` on a simulated thread, which does one thing at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.sim.clock import Action, Resource
from baton.sim.layout import Layout, Link
from baton.sim.network import ROUTER, Message, Network
from baton.sim.rank import TOKENIZER
from disagg import wire
from disagg.routing.desired import Desired, StateStore
from disagg.routing.fleet import Fleet, Overloaded, Unavailable
from disagg.routing.membership import Membership
from disagg.routing.record import OnChange, Submission
from engine.errors import RequestError


@dataclass
class MemoryStore:
    """For a router whose restarts are simulated."""

    desired: Desired = field(default_factory=Desired)
    is_fresh: bool = False
    fault: OSError | None = None

    def save(self, desired: Desired) -> None:
        if self.fault:
            raise self.fault
        self.desired = desired


class SimulatedRouter:
    def __init__(self, network: Network, layout: Layout, store: StateStore) -> None:
        self.thread = Resource(clock := network.clock)
        self.is_up = True
        self._clock, self._network, self._costs = clock, network, layout.router
        prefills = sum(each.count for each in layout.workers if each.role == "prefill")
        self._per_message = layout.router.per_message + layout.router.per_message_and_prefill_worker * prefills
        self._started = clock.now
        settings = layout.settings
        membership = Membership(TOKENIZER, settings.model.context_length, settings.fleet.worker_timeout)
        self.fleet = Fleet(settings.admission, membership, self._send, store, lambda: 1 + int(clock.now * 1e9))
        network.join(ROUTER, Link(), self.deliver)
        self._tick()

    def submit(self, submission: Submission, on_change: OnChange, on_refusal: Callable[[Exception], object]) -> None:
        """It waits its turn."""

        def admit() -> None:
            try:
                self.fleet.submit(submission, on_change)
            except (Overloaded, Unavailable, RequestError) as error:
                on_refusal(error)

        costs, ranks = self._costs, len(self.fleet.membership.ready("decode", "null"))
        reading = costs.per_request + costs.per_prompt_token * len(submission.prompt)
        self._do(reading + costs.per_request_and_rank * ranks, admit)

    def deliver(self, sender: str, message: Message, frame: bytes, payload: memoryview) -> None:
        bursts = len(message.outputs) if isinstance(message, wire.Report) else 0
        seconds = self._per_message + self._costs.per_burst * bursts
        self._do(seconds, lambda: self.fleet.receive(sender, frame, self._clock.now - self._started))

    def _do(self, seconds: float, action: Action) -> None:
        self._clock.at(self.thread.take(seconds), lambda: self.is_up and action())

    def _send(self, rank: str, message: Message) -> bool:
        self.thread.take(self._per_message)
        return self._network.send(ROUTER, rank, message)

    def _tick(self) -> None:
        if self.is_up:
            self._clock.after(wire.HEARTBEAT_SECONDS, self._tick)
            self._do(0.0, lambda: self.fleet.tick(self._clock.now - self._started))
