"""What the prefix cache wants of the tiers below it, host memory and a store. They come for it between plans."""

from dataclasses import dataclass, field
from typing import NamedTuple

from engine.schedule.sequence import BlockTable


class PageKey(NamedTuple):
    name: bytes
    rolling: bool = False


@dataclass
class TierRequests:
    can_look_up: bool = True  # some tier answers
    # By its first missing page, each block table that waits to hear what they have. Others that miss it wait too.
    lookups: dict[int, BlockTable] = field(default_factory=dict)
    sealed: list[PageKey] = field(default_factory=list)  # to be saved
    used: list[PageKey] = field(default_factory=list)  # to be evicted last, and the last of them last of all
    flushes: int = 0

    def end_lookup(self, table: BlockTable) -> None:
        for page in [page for page, each in self.lookups.items() if each is table]:
            del self.lookups[page]
