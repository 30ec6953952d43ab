"""A worker's KV connections: the sockets around a receiver or a sender. A colocated worker has none."""

from collections import Counter

from disagg import wire
from disagg.sockets.interface import Dialer, Listener, Sockets
from disagg.transfer import messages
from disagg.transfer.payloads import PageStore
from disagg.transfer.receiver import KvReceiver
from disagg.transfer.sender import KvSender
from engine.schedule.scheduler import Scheduler
from engine.settings import FleetSettings


class KvLinks:
    endpoint: str | None = None

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self.observations: list[tuple[str, float]] = []

    @property
    def has_news(self) -> bool:
        """The last plan made something to send, which should not wait for the step in flight."""
        return False

    def follow(self, heartbeat: wire.Heartbeat, now: float) -> None:
        pass

    def receive(self, now: float) -> None:
        """Take what has come in."""

    def advance(self, now: float, between_steps: bool) -> None:
        """Send what is due."""


class DecodeLinks(KvLinks):
    def __init__(
        self,
        sockets: Sockets,
        settings: FleetSettings,
        scheduler: Scheduler,
        store: PageStore,
        nominal_bytes: tuple[int, int] | None,
    ) -> None:
        self._sockets = sockets
        self._dialers: dict[str, Dialer] = {}
        threshold, timeout = settings.local_prefill_tokens, settings.worker_timeout
        self.receiver = KvReceiver(scheduler, store, self._send, threshold, timeout, nominal_bytes)
        self.counters, self.observations = self.receiver.counters, self.receiver.observations

    @property
    def has_news(self) -> bool:
        return self.receiver.has_new_transfers

    def follow(self, heartbeat: wire.Heartbeat, now: float) -> None:
        for endpoint in sorted(self._dialers.keys() - heartbeat.prefill_endpoints):
            self._dialers.pop(endpoint).close()
        for endpoint in sorted(heartbeat.prefill_endpoints - self._dialers.keys()):
            self._dialers[endpoint] = self._sockets.dial(endpoint)
        reachable = [each for each in heartbeat.prefill_endpoints if not self._dialers[each].is_cut_off]
        self.receiver.set_endpoints(reachable, now)

    def receive(self, now: float) -> None:
        for endpoint, dialer in self._dialers.items():
            for frame, payload in dialer.receive():
                if message := wire.read(frame, messages.to_decode, self.counters):
                    self.receiver.receive(endpoint, message, payload, now)

    def advance(self, now: float, between_steps: bool) -> None:
        self.receiver.check(now)
        self.receiver.begin(now, between_steps)

    def _send(self, endpoint: str, message: wire.Message) -> bool:
        return self._dialers[endpoint].send(message)  # one that is lost shows as silence


class PrefillLinks(KvLinks):
    def __init__(self, listener: Listener, sender: KvSender) -> None:
        super().__init__()
        self._listener, self._sender = listener, sender
        self.endpoint = listener.endpoint

    def receive(self, now: float) -> None:
        for peer, frame in self._listener.receive():
            if message := wire.read(frame, messages.to_prefill, self.counters):
                self._sender.receive(peer, message, now)

    def advance(self, now: float, between_steps: bool) -> None:
        self._sender.supply(now)
        if between_steps:
            self._sender.borrow(now)


def open_links(
    settings: FleetSettings,
    sockets: Sockets,
    scheduler: Scheduler,
    store: PageStore,
    vocab_size: int,
    nominal_bytes: tuple[int, int] | None = None,
) -> KvLinks:
    """A simulated KV page and rolling page stand for `nominal_bytes`, and messages and credit are counted in those."""
    if settings.disaggregation_mode == "decode":
        return DecodeLinks(sockets, settings, scheduler, store, nominal_bytes)
    if settings.disaggregation_mode == "prefill":
        listener = sockets.listen()
        sender = KvSender(scheduler, store, listener.send, vocab_size, settings.worker_timeout, nominal_bytes)
        return PrefillLinks(listener, sender)
    return KvLinks()
