"""Keeps each round of the event loop short, however many streams one step of a worker wakes."""

import asyncio
from collections import deque

STREAMS_PER_ROUND = 64  # about 2 ms of work


class Turns:
    """Streams past a round's share wait in order. They lose little: each then takes all its new tokens at once."""

    def __init__(self) -> None:
        self._taken = 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, streams: int) -> None:
        if self._taken >= STREAMS_PER_ROUND:
            self._waiting.append((streams, turn := asyncio.get_running_loop().create_future()))
            await turn
            return
        if not self._taken:
            asyncio.get_running_loop().call_soon(self._next_round)
        self._taken += streams

    def _next_round(self) -> None:
        self._taken = 0
        while self._waiting and self._taken < STREAMS_PER_ROUND:
            streams, turn = self._waiting.popleft()
            self._taken += streams
            if not turn.cancelled():
                turn.set_result(None)
        if self._taken:
            asyncio.get_running_loop().call_soon(self._next_round)
