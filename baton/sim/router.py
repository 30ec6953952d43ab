"""The real `Fleet` on a simulated thread, which does one thing at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from baton.sim.clock import Action, Resource
from baton.sim.layout import Layout, Link
from baton.sim.network import Message, Network
from baton.sim.rank import TOKENIZER
from baton.sim.state_store import SharedStore, StoreClient
from disagg import wire
from disagg.clock import WatchClock
from disagg.routing.desired import Desired, Unshared
from disagg.routing.fleet import Fleet, Overloaded, Unavailable
from disagg.routing.membership import Membership
from disagg.routing.record import OnChange, Submission
from engine.errors import RequestError

_PROMPT_TOKENS_PER_PAGE_NAME = 4  # that cost a router as much to take in


@dataclass
class MemoryStore(Unshared):
    """For a router that is alone."""

    desired: Desired = field(default_factory=Desired)
    is_fresh: bool = False
    fault: OSError | None = None

    def save(self, desired: Desired) -> None:
        if self.fault:
            raise self.fault
        self.desired = desired


class SimulatedRouter:
    """One process. Whatever is sent to it while it is frozen, or not yet started, waits in the network's backlog."""

    def __init__(
        self, network: Network, layout: Layout, address: str, name: str, store: MemoryStore | SharedStore
    ) -> None:
        self.thread = Resource(clock := network.clock)
        self.address, self.is_up, self.is_frozen = address, True, False
        self._clock, self._network, self._costs = clock, network, layout.router
        prefills = sum(each.count for each in layout.workers if each.role == "prefill")
        self._per_message = layout.router.per_message + layout.router.per_message_and_prefill_worker * prefills
        self._per_page = _PROMPT_TOKENS_PER_PAGE_NAME * layout.router.per_prompt_token
        self._now = WatchClock(lambda: clock.now)
        self._put_off: list[Action] = []  # while it is frozen
        settings = layout.settings
        membership = Membership(TOKENIZER, settings.model.context_length, settings.fleet.worker_timeout)
        self.client: StoreClient | None = None
        if isinstance(store, SharedStore):
            self.client = StoreClient(store, address, name, self.do, lambda: self.fleet.wake())
        state = self.client or store
        assert not isinstance(state, SharedStore)
        self.fleet: Fleet = Fleet(settings.admission, membership, self._send, state, self._stamp, name=name)
        network.join(address, Link(), self.deliver)
        self.thaw()
        self._tick()

    @property
    def is_running(self) -> bool:
        return self.is_up and not self.is_frozen

    def submit(self, submission: Submission, on_change: OnChange, on_refusal: Callable[[Exception], object]) -> None:
        """It waits its turn."""

        def admit() -> None:
            try:
                self.fleet.submit(submission, on_change)
            except (Overloaded, Unavailable, RequestError) as error:
                on_refusal(error)

        costs, ranks = self._costs, len(self.fleet.membership.ready("decode", "null"))
        reading = costs.per_request + costs.per_prompt_token * len(submission.prompt)
        self.do(admit, reading + costs.per_request_and_rank * ranks)

    def deliver(self, sender: str, message: Message, frame: bytes, payload: memoryview) -> None:
        if self.is_frozen:
            self._network.put_by(self.address, sender, message, frame, payload)
            return
        seconds = self._per_message
        if isinstance(message, wire.Report):
            seconds += self._costs.per_burst * len(message.outputs) + self._per_page * sum(map(len, message.cached))
        self.do(lambda: self.fleet.receive(sender, frame, self._now()), seconds)

    def do(self, action: Action, seconds: float = 0.0) -> None:
        """On its thread, after what is already waiting."""
        self._clock.at(self.thread.take(seconds), partial(self._run, action))

    def kill(self) -> None:
        """What is on its way to it is lost."""
        self.is_up = self.is_frozen = False
        node = self._network.nodes[self.address]
        self._network.nodes[self.address] = node._replace(deliver=partial(self._network.put_by, self.address))

    def thaw(self) -> None:
        if self.is_up:
            self.is_frozen, put_off, self._put_off = False, self._put_off, []
            for action in put_off:
                action()
            for message in self._network.backlogs.pop(self.address, ()):
                self.deliver(*message)

    def _run(self, action: Action) -> None:
        if self.is_frozen:
            self._put_off.append(action)
        elif self.is_up:
            action()

    def _stamp(self) -> int:
        return 1 + int(self._clock.now * 1e9)

    def _send(self, rank: str, message: Message) -> bool:
        self.thread.take(self._per_message)
        return self._network.send(self.address, rank, message)

    def _tick(self) -> None:
        if self.is_up:
            self._clock.after(wire.HEARTBEAT_SECONDS, self._tick)
            if not self.is_frozen:
                self.do(lambda: self.fleet.tick(self._now()))
