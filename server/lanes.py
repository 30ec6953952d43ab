"""Threads for work that is too long for the event loop, shared so that short work never waits for long."""

import asyncio
import heapq
import itertools
import threading
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Of the lanes. Work cannot be interrupted, so each has a thread. The last takes all the rest, which bounds its memory.
_BOUNDS = (1 << 14, 1 << 16, 1 << 18)


class Lanes:
    def __init__(self) -> None:
        self._lanes = [_Lane() for _ in range(len(_BOUNDS) + 1)]

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is in characters or tokens."""
        return await asyncio.wrap_future(self._lanes[bisect(_BOUNDS, size)].submit(size, work))


class _Lane:
    """Fair queueing: work runs in the order in which it would end if all of it shared the thread evenly.

    So short work passes a crowd of longer work, and a stream of short work cannot hold long work back for ever.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "text")
        self._lock = threading.Lock()
        self._waiting: list[tuple[float, int, int, Callable[[], Any], Future[Any]]] = []  # a heap
        self._share = 0.0  # of the work done so far, for one that had always been waiting
        self._arrivals = itertools.count()

    def submit(self, size: int, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            heapq.heappush(self._waiting, (self._share + size, next(self._arrivals), size, work, future))
        self._thread.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            _, _, size, work, future = heapq.heappop(self._waiting)
            self._share += size / (len(self._waiting) + 1)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in the tokenizer is no Exception
                future.set_exception(error)
