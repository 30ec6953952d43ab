"""A rank's KV connections: the sockets around its receiver and its sender. Its role puts at most one to work."""

import logging
from collections import Counter
from collections.abc import Mapping

from disagg import wire
from disagg.sockets.interface import Dialer, Listener, Sockets
from disagg.transfer import messages
from disagg.transfer.fabric import Fabric
from disagg.transfer.payloads import PageStore
from disagg.transfer.receiver import KvReceiver
from disagg.transfer.sender import KvSender
from engine.errors import LaunchError
from engine.schedule.scheduler import Scheduler
from engine.settings import FleetSettings, Role

log = logging.getLogger(__name__)


class KvLinks:
    """As a worker sees them. On its own, it is for a worker that has no pages to move."""

    endpoint: str | None = None
    role: Role = "null"

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self.observations: list[tuple[str, float]] = []

    @property
    def has_news(self) -> bool:
        """The last plan made something to send, which should not wait for the step in flight."""
        return False

    @property
    def backlog(self) -> int:
        """Pages that this rank has yet to compute for others."""
        return 0

    def set_role(self, role: Role, now: float) -> None:
        """At any time. Transfers under way end, and whoever waits for their pages gets them another way."""
        self.role = role

    def let_go_of_pools(self) -> None:
        """Their memory is about to be released."""

    def take_pools(self) -> None:
        """It is back."""

    def follow(self, backlogs: Mapping[str, int], now: float) -> None:
        """Take the endpoints of the prefill ranks in service, and the `backlog` of each."""

    def receive(self, now: float) -> None:
        """Take what has come in."""

    def advance(self, now: float, between_steps: bool) -> None:
        """Send what is due."""


class SocketLinks(KvLinks):
    """It listens in every role, so that a change of role cannot fail, and leaves its endpoint as it is."""

    def __init__(
        self,
        settings: FleetSettings,
        sockets: Sockets,
        listener: Listener,
        scheduler: Scheduler,
        store: PageStore,
        vocab_size: int,
        nominal_bytes: tuple[int, int] | None = None,
        fabric: Fabric | None = None,
    ) -> None:
        """A simulated KV page and rolling page stand for `nominal_bytes`, in which messages and credit are counted."""
        self._sockets, self._listener = sockets, listener
        self._dialers: dict[str, Dialer] = {}
        self._undialable: set[str] = set()
        self._listed: dict[str, int] = {}  # the other prefill ranks in service, with their backlogs
        threshold, timeout = settings.local_prefill_tokens, settings.worker_timeout
        self.receiver = KvReceiver(scheduler, store, self._send, threshold, timeout, nominal_bytes, fabric)
        self.counters, self.observations = self.receiver.counters, self.receiver.observations
        self.sender = KvSender(
            scheduler, store, self._listener.send, vocab_size, timeout, nominal_bytes, fabric, self.counters
        )
        self.endpoint, self.role = self._listener.endpoint, settings.disaggregation_mode
        self.sender.set_serving(self.role == "prefill")

    @property
    def has_news(self) -> bool:
        return self.role == "decode" and self.receiver.has_new_transfers

    @property
    def backlog(self) -> int:
        return self.sender.backlog

    def set_role(self, role: Role, now: float) -> None:
        if role != self.role:
            if self.role == "decode":
                self.receiver.stop(now)
            self.role = role
            self.sender.set_serving(role == "prefill")
            if role == "decode":  # otherwise the dialers stay until a heartbeat, so that their last messages get out
                self._dial(now)

    def let_go_of_pools(self) -> None:
        if offers := self.sender.offers:  # registered memory is pinned, and peers may read it
            offers.fabric.close()
            offers.release_all()

    def take_pools(self) -> None:
        if offers := self.sender.offers:
            offers.fabric.revoke()

    def follow(self, backlogs: Mapping[str, int], now: float) -> None:
        self._listed = {endpoint: backlog for endpoint, backlog in backlogs.items() if endpoint != self.endpoint}
        self._dial(now)

    def receive(self, now: float) -> None:
        for endpoint, dialer in self._dialers.items():
            for frame, payload in dialer.receive():
                if answer := wire.read(frame, messages.to_decode, self.counters):
                    self.receiver.receive(endpoint, answer, payload, now)
        for peer, frame in self._listener.receive():
            if message := wire.read(frame, messages.to_prefill, self.counters):
                self.sender.receive(peer, message, now)

    def advance(self, now: float, between_steps: bool) -> None:
        self.sender.supply(now)  # in any role, since offers outlast it
        if self.role == "decode":
            self.receiver.check(now)
            self.receiver.begin(now, between_steps)
        elif self.role == "prefill" and between_steps:
            self.sender.borrow(now)

    def _dial(self, now: float) -> None:
        wanted = self._listed if self.role == "decode" else {}
        for endpoint in sorted(self._dialers.keys() - wanted):
            self._dialers.pop(endpoint).close()
        self._undialable.intersection_update(wanted)
        for endpoint in sorted(wanted.keys() - self._dialers.keys() - self._undialable):
            try:
                self._dialers[endpoint] = self._sockets.dial(endpoint)
            except LaunchError as error:  # every decode worker is told of it, so all would end
                log.warning("doing without a prefill worker: %s", error)
                self._undialable.add(endpoint)
        if self.role == "decode":
            reachable = [each for each in wanted if each in self._dialers and not self._dialers[each].is_cut_off]
            self.receiver.set_endpoints(reachable, now, wanted)

    def _send(self, endpoint: str, message: wire.Message) -> bool:
        return self._dialers[endpoint].send(message)  # one that is lost shows as silence
