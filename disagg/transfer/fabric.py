"""A way for a rank to read pages straight out of another's pool, with the links saying only where they are."""

from typing import NamedTuple, Protocol

from disagg.transfer.messages import Offer


class PoolPages(NamedTuple):
    """Pages by their numbers in this rank's two pools."""

    kv: list[int]
    rolling: list[int]


class Unreadable(Exception):
    """The pages did not arrive, or not as they were offered."""


class Fabric(Protocol):
    ranks: int  # that each hold a part of a page

    def offer(self, pages: PoolPages) -> Offer:
        """Of sealed pages, which the caller holds until they have been read or it has called `revoke`."""

    def read(self, peer: str, offer: Offer, pages: PoolPages) -> None:
        """Fill pages that no uncommitted step has used, with as many of the offer's first.

        Raises Unreadable. Either way, nothing writes to them later.
        """

    def revoke(self) -> None:
        """Void every offer so far, so that a reader who comes late takes no other page for the one it was offered."""

    def close(self) -> None:
        """Like `revoke`, and let go of the pools' memory. Until the next `revoke`, it takes only `forget`."""

    def forget(self, peer: str) -> None:
        """It has left the fleet."""
