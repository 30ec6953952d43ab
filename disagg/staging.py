"""What a control call asks every rank to examine, while it goes on serving, before the call changes anything.

Messages and the stored state name it by its ticket, which each verdict repeats. Nothing else reads a ticket's text.
"""

import re
from dataclasses import dataclass
from typing import cast, get_args

from engine.machine.memory import MemoryTag

_ADAPTER = re.compile(r"([^/]+)/([1-9][0-9]{0,19})")
_MEMORY_CHECK = re.compile(rf"memory check:({'|'.join(get_args(MemoryTag))})?:([1-9][0-9]{{0,19}})")


@dataclass(frozen=True)
class StagedWeights:
    """A file to fetch and examine, but not yet to load."""

    file: str

    @property
    def ticket(self) -> str:
        return self.file


@dataclass(frozen=True)
class StagedAdapter:
    """Its file is named by its content, so only `attempt` keeps an earlier verdict on it from counting."""

    file: str
    attempt: int

    @property
    def ticket(self) -> str:
        return f"{self.file}/{self.attempt}"


@dataclass(frozen=True)
class MemoryCheck:
    """Asks whether that memory, or else what is released, can come back. Its verdict has no digest."""

    releasing: MemoryTag | None
    attempt: int
    file = None

    @property
    def ticket(self) -> str:
        return f"memory check:{self.releasing or ''}:{self.attempt}"


Staging = StagedWeights | StagedAdapter | MemoryCheck


def staging_of(ticket: str) -> Staging:
    """A kind that only a later release knows passes for a file. No host has that, so every rank refuses it."""
    if check := _MEMORY_CHECK.fullmatch(ticket):
        return MemoryCheck(cast(MemoryTag | None, check[1]), int(check[2]))
    if adapter := _ADAPTER.fullmatch(ticket):
        return StagedAdapter(adapter[1], int(adapter[2]))
    return StagedWeights(ticket)
