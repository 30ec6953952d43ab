"""Responses in this router's memory."""

from server.limits import MAX_STORED_BYTES
from server.store.interface import Stored, Turn
from server.store.ledger import Ledger


class MemoryStore:
    def __init__(self, limit: int = MAX_STORED_BYTES) -> None:
        self._ledger = Ledger(limit)

    async def put(self, caller: bytes, stored: Stored) -> None:
        self._ledger.add(caller, stored)
        self._ledger.trim()

    async def response(self, caller: bytes, id: str) -> bytes | None:
        return stored.response if (stored := self._ledger.get(caller, id)) else None

    async def turn(self, caller: bytes, id: str) -> Turn | None:
        return stored.turn if (stored := self._ledger.get(caller, id)) else None

    async def outputs(self, caller: bytes, ids: list[str]) -> dict[str, list[bytes]]:
        return {id: stored.turn.output for id in ids if (stored := self._ledger.get(caller, id))}

    async def delete(self, caller: bytes, id: str) -> bool:
        return self._ledger.remove(caller, id)

    async def close(self) -> None:
        pass
