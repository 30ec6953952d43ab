"""What is kept of a response, and what a store does."""

from dataclasses import dataclass
from typing import Protocol

MOST_AT_ONCE = 32  # responses whose outputs are asked for in one call

_BYTES_PER_PIECE = 256  # what Python spends on keeping one


class StoreError(Exception):
    """The store cannot do it now."""


@dataclass(eq=False, slots=True)
class Turn:
    """What one response added to a conversation, as the JSON of each item. Later turns share it."""

    id: str  # of the response
    before: "Turn | None"
    input: list[bytes]
    output: list[bytes]
    size: int = 0  # in its store. By default, in memory.
    holders: int = 0  # its own response and the next turns, while those are kept

    def __post_init__(self) -> None:
        self.size = self.size or sum(len(item) + _BYTES_PER_PIECE for item in (b"", *self.input, *self.output))

    def line(self) -> list["Turn"]:
        """Itself, and then each earlier one."""
        turns = [self]
        while before := turns[-1].before:
            turns.append(before)
        return turns

    def conversation(self) -> list[bytes]:
        return [item for turn in reversed(self.line()) for item in (*turn.input, *turn.output)]


@dataclass(slots=True)
class Stored:
    response: bytes
    turn: Turn
    size: int = 0  # without the turn's

    def __post_init__(self) -> None:
        self.size = self.size or len(self.response) + _BYTES_PER_PIECE


class Store(Protocol):
    """A response is found only by the caller that made it. Each method may raise StoreError."""

    async def put(self, caller: bytes, stored: Stored) -> None:
        """It replaces one of the same id, since a resumed stream may end twice."""

    async def response(self, caller: bytes, id: str) -> bytes | None: ...

    async def turn(self, caller: bytes, id: str) -> Turn | None:
        """With the earlier ones."""

    async def outputs(self, caller: bytes, ids: list[str]) -> dict[str, list[bytes]]:
        """Of those responses that are there."""

    async def delete(self, caller: bytes, id: str) -> bool: ...

    async def close(self) -> None: ...
