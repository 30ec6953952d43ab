"""Ordered connections with latency, and a queue for pages at each end of a link. Messages are really encoded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from baton.sim.clock import Clock, Resource
from baton.sim.fabric import Agents
from baton.sim.hooks import Hooks
from baton.sim.layout import Link
from disagg import wire
from disagg.transfer import messages

_ROUTER = "router"
_NO_PAYLOAD = memoryview(b"")

T = TypeVar("T")
Message = wire.Message | wire.Refused
Deliver = Callable[[str, Message, bytes, memoryview], object]  # takes the sender, and a message with its frames


def router_address(index: int) -> str:
    return f"{_ROUTER}-{index}"


def joins_a_router(sender: str, receiver: str) -> bool:
    return receiver.startswith(_ROUTER) or sender.startswith(_ROUTER)


class Node(NamedTuple):
    link: Link
    deliver: Deliver
    outward: Resource
    inward: Resource
    last_arrivals: dict[str, float]  # by sender


class Network:
    def __init__(self, clock: Clock, page_scale: float, hooks: Hooks) -> None:
        """Each byte of a simulated page stands for `page_scale` bytes."""
        self.nodes: dict[str, Node] = {}
        self.agents = Agents()
        self.routers: list[str] = []  # the addresses that their name has
        self.backlogs: dict[str, list[tuple[str, Message, bytes, memoryview]]] = {}  # for a router that does not read
        self.queued_since: dict[tuple[str, str], float] = {}  # by sender and router, on their present connection
        self.clock, self.hooks, self._page_scale = clock, hooks, page_scale

    def join(self, name: str, link: Link, deliver: Deliver) -> Node:
        self.nodes[name] = Node(link, deliver, Resource(self.clock), Resource(self.clock), {})
        return self.nodes[name]

    def put_by(self, router: str, sender: str, message: Message, frame: bytes, payload: memoryview) -> None:
        self.backlogs.setdefault(router, []).append((sender, message, frame, payload))
        self.queued_since.setdefault((sender, router), self.clock.now)

    def hang_up(self, sender: str, router: str) -> None:
        self.queued_since.pop((sender, router), None)
        if backlog := self.backlogs.get(router):
            backlog[:] = [each for each in backlog if each[0] != sender]

    def send(self, sender: str, receiver: str, message: Message, payload: memoryview | None = None) -> bool:
        """False if the receiver's socket is closed."""
        source, target = self.nodes[sender], self.nodes.get(receiver)
        if not target:
            return False
        frame, payload = wire.encode(message), payload or _NO_PAYLOAD
        delays = self.hooks.tamper(sender, receiver, message)
        deliver = partial(target.deliver, sender, message, frame, payload)
        if joins_a_router(sender, receiver):  # a connection of its own, which pages cannot hold up
            link = (target if sender.startswith(_ROUTER) else source).link
            self._arrive(sender, target, deliver, delays, self.clock.now + link.latency + len(frame) / link.bandwidth)
            return True
        size = len(frame) + self._page_scale * len(message.data if isinstance(message, messages.Lent) else payload)
        sending = size / source.link.bandwidth
        sent, latency = source.outward.take(sending), max(source.link.latency, target.link.latency)

        def reach() -> None:
            """Its first byte is there, and the rest comes as fast as both ends allow."""
            received = target.inward.take(size / target.link.bandwidth)
            self._arrive(sender, target, deliver, delays, max(received, sent + latency))

        self.clock.at(sent - sending + latency, reach)
        return True

    def _arrive(
        self, sender: str, target: Node, deliver: Callable[[], object], delays: Sequence[float], time: float
    ) -> None:
        if delays:
            time = target.last_arrivals[sender] = max(time + delays[0], target.last_arrivals.get(sender, 0.0))
            self.clock.at(time, deliver)
            for delay in delays[1:]:
                self.clock.at(time + delay, deliver)


class Sockets:
    """A rank's dialers and its listener."""

    def __init__(self, network: Network, name: str, on_message: Callable[[], object]) -> None:
        self.network, self.name = network, name
        self.unread = 0
        self.dialers: dict[str, Dialer] = {}
        self.listener: Listener | None = None
        self._on_message = on_message

    def routers(self) -> list[str]:
        return self.network.routers

    def dial(self, peer: str) -> "Dialer":
        self.dialers[peer] = Dialer(self, peer)
        return self.dialers[peer]

    def listen(self) -> "Listener":
        self.listener = Listener(self)
        return self.listener

    def deliver(self, sender: str, message: Message, frame: bytes, payload: memoryview) -> None:
        if dialer := self.dialers.get(sender):
            dialer.inbox.append((frame, payload))
        elif self.listener and not sender.startswith(_ROUTER):
            self.listener.inbox.append((sender, frame))
        else:
            return
        self.unread += 1
        self._on_message()

    def drain(self, inbox: deque[T]) -> Iterator[T]:
        while inbox:
            self.unread -= 1
            yield inbox.popleft()


class Dialer:
    is_cut_off = False

    def __init__(self, sockets: Sockets, peer: str) -> None:
        self.inbox: deque[tuple[bytes, memoryview]] = deque()
        self._sockets, self._peer = sockets, peer

    def receive(self) -> Iterable[tuple[bytes, memoryview]]:
        return self._sockets.drain(self.inbox) if self.inbox else ()

    def send(self, message: wire.Message) -> bool:
        self._sockets.network.send(self._sockets.name, self._peer, message)
        return True  # a dialer queues for a peer that has gone

    def redial(self) -> None:
        self._sockets.unread -= len(self.inbox)
        self.inbox.clear()
        self._sockets.network.hang_up(self._sockets.name, self._peer)

    def leave(self, farewell: wire.Message) -> None:
        self.send(farewell)

    def close(self) -> None:
        self.redial()
        del self._sockets.dialers[self._peer]


class Listener:
    def __init__(self, sockets: Sockets) -> None:
        self.inbox: deque[tuple[str, bytes]] = deque()
        self.endpoint, self._sockets = sockets.name, sockets

    def receive(self) -> Iterator[tuple[str, bytes]]:
        return self._sockets.drain(self.inbox)

    def send(self, peer: str, message: wire.Message, payload: memoryview | None = None) -> bool:
        return self._sockets.network.send(self.endpoint, peer, message, payload)
