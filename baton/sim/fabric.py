"""Reads between simulated pools, which take no time. A page that changes while it is on offer is a violation."""

import zlib
from collections.abc import Callable
from itertools import count

from baton.sim.models import Model, Violation
from disagg.transfer.fabric import PoolPages, Unreadable
from disagg.transfer.messages import Offer


class Agents:
    """Those of one fleet that have not been revoked."""

    def __init__(self) -> None:
        self.models: dict[bytes, Model] = {}
        self.numbers = count()


class SimulatedFabric:
    ranks = 1

    def __init__(self, agents: Agents, model: Model, fails: Callable[[], bool]) -> None:
        """`fails` says whether a read breaks off, and leaves rubbish in its pages."""
        self._agents, self._model, self._fails, self._name = agents, model, fails, b""
        self.revoke()

    def offer(self, pages: PoolPages) -> Offer:
        if self._name not in self._agents.models:
            raise Violation("pages were offered from a pool that is not registered")
        checksums = [zlib.crc32(self._model.read_pages([page], rolling)) for page, rolling in _each(pages)]
        sizes = self._model.page_bytes, self._model.rolling_page_bytes
        return Offer(self._name, None, sizes, pages.kv + pages.rolling, checksums)

    def read(self, peer: str, offer: Offer, pages: PoolPages) -> None:
        if not (source := self._agents.models.get(offer.agent)):
            raise Unreadable("its offer was revoked")
        fails = self._fails()
        for (page, rolling), address, checksum in zip(_each(pages), offer.addresses, offer.checksums, strict=False):
            data = source.read_pages([address], rolling)
            if zlib.crc32(data) != checksum:
                raise Violation(f"{peer} reused a page that was on offer")
            self._model.write_pages([page], memoryview(b"\x55" * len(data)) if fails else data, rolling)
        if fails:
            raise Unreadable("the read broke off")

    def close(self) -> None:
        self._agents.models.pop(self._name, None)

    def revoke(self) -> None:
        self.close()
        self._name = b"%d" % next(self._agents.numbers)
        self._agents.models[self._name] = self._model

    def forget(self, peer: str) -> None:
        pass


def _each(pages: PoolPages) -> list[tuple[int, bool]]:
    return [(page, False) for page in pages.kv] + [(page, True) for page in pages.rolling]
