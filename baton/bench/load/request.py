"""One request of a load, and the rule for when each is sent."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    """A run of random tokens. Of two pieces with one name, the shorter is the start of the longer."""

    name: int | str
    length: int


@dataclass(frozen=True, slots=True)
class Request:
    """A turn after the first holds only what is new: its prompt is the last prompt, the reply to it, and this."""

    conversation: int
    turn: int
    wait: float  # seconds from the start of the run, or for a later turn from the end of the one before
    pieces: tuple[Piece, ...]
    output_tokens: int

    @property
    def input_tokens(self) -> int:
        return sum(piece.length for piece in self.pieces)

    def tokens(self, ids: range, salt: int | str = 0) -> list[int]:
        """Drawn from `ids`, alike on every machine. Another salt gives other tokens that share in the same way."""
        seeds = ((f"{salt}/{name}".encode(errors="surrogatepass"), size) for name, size in self.pieces)
        noise = b"".join(hashlib.shake_128(seed).digest(4 * size) for seed, size in seeds)
        return (np.frombuffer(noise, "<u4") % len(ids) * ids.step + ids.start).tolist()


class Pacer:
    """Says what to send and when. A conversation keeps its place among the `concurrency` until its last turn ends."""

    def __init__(self, requests: Sequence[Request], concurrency: int | None) -> None:
        self._unopened = deque(sorted((each for each in requests if each.turn == 0), key=lambda each: each.wait))
        self._later = {(each.conversation, each.turn): each for each in requests if each.turn}
        self._places = min(concurrency or len(self._unopened), len(self._unopened))

    def opening(self) -> list[tuple[float, Request]]:
        """The requests that wait for no other, in order, each with its time. Call it once."""
        return [(each.wait, each) for each in (self._unopened.popleft() for _ in range(self._places))]

    def after(self, ended: Request, now: float) -> tuple[float, Request] | None:
        """What follows a request that has ended, whether or not it failed."""
        if following := self._later.get((ended.conversation, ended.turn + 1)):
            return now + following.wait, following
        if not self._unopened:
            return None
        following = self._unopened.popleft()
        return max(now, following.wait), following
