"""A thread for a tier's jobs. Unlike a `ThreadPoolExecutor`'s, one that a store has frozen lets its process end."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_FAREWELL_SECONDS = 2.0  # for the writes that are queued when a worker stops


class JobThread:
    """Its `Lane` bounds the queue."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self._jobs.put((future := Future[T](), job))
        return future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_FAREWELL_SECONDS)

    def _run(self) -> None:
        while entry := self._jobs.get():
            _settle(*entry)
            del entry  # or its pages would stay until the next job


def _settle(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
