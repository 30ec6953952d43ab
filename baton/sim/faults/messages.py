"""Messages that are lost, late or repeated, and partitions."""

from collections import Counter
from functools import partial
from typing import Literal

from baton.sim.faults.stage import TIMEOUT, Stage
from baton.sim.network import Message, joins_a_router
from disagg import wire

Noise = Literal["lost", "late", "repeated"]


class Messages:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._cluster, self._rng = stage, stage.cluster, stage.rng
        self._cuts: Counter[tuple[str, str]] = Counter()
        self._noises: list[tuple[Noise, bool]] = []  # and whether it spares the routers' connections

    def partition(self) -> None:
        """Neither end is told that messages were lost."""
        if rank := self._stage.victim():
            router = self._rng.choice(self._cluster.routers).address
            other = self._rng.choice([router, *(name for name in self._cluster.ranks if name != rank.name)][:3])
            self.cut(self._rng.sample([(rank.name, other), (other, rank.name)], self._rng.randint(1, 2)))

    def cut(self, ways: list[tuple[str, str]]) -> None:
        self._stage.note(f"nothing passes {ways}")
        self._cuts.update(ways)
        self._stage.later(self._stage.duration(), partial(self._cuts.subtract, ways))

    def noise(self, kind: Noise) -> None:
        self._noises.append(noise := (kind, self._rng.random() < 0.4))
        self._stage.later(self._rng.choice((0.03, 0.3)), partial(self._noises.remove, noise))

    def tamper(self, sender: str, receiver: str, message: Message) -> tuple[float, ...]:
        fate = "partitioned" if self._cuts.get((sender, receiver)) else None
        for kind, spares_router in self._noises:
            if not (spares_router and joins_a_router(sender, receiver)) and self._rng.random() < 0.15:
                fate = fate or kind
        if self._stage.log:
            self._stage.note(f"{sender} -> {receiver}{f' ({fate})' if fate else ''}: {_described(message)}")
        if not fate:
            return (0.0,)
        self._stage.blows += 1
        self._stage.seen[fate] += 1
        if fate in ("partitioned", "lost"):
            return ()
        delay = self._rng.choice((0.0, 0.03, 0.3, 1.5 * TIMEOUT)) * self._rng.random()
        self._stage.later(delay + 0.05, lambda: None)
        return (delay,) if fate == "late" else (0.0, delay)


def _described(message: Message) -> str:
    if isinstance(message, wire.Report):
        news = message.applied, message.outputs, message.others
        return f"Report(session={message.session}, number={message.number}, {', '.join(map(str, news))})"
    if isinstance(message, wire.Register):
        return f"Register(session={message.session}, {message.applied})"
    return repr(message)
