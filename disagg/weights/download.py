"""Gets a staged file onto a rank's host and examines it, without ever holding up the rank's loop."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from disagg import wire
from disagg.staging import MemoryCheck, Staging
from disagg.weights.store import Staged, WeightStore
from engine.machine.memory import MemoryTag

CHUNK_BYTES = 2 << 20  # they share a connection with tokens
_CHUNKS_ON_THEIR_WAY = 8
_RETRY_SECONDS = 2.0

Examine = Callable[[Path, Callable[[int], object]], str]  # gives a digest, and calls back after each tensor
CheckMemory = Callable[[MemoryTag | None, Callable[[int], object]], None]


def read_chunk(store: WeightStore, request: wire.ReadWeights) -> wire.WeightBytes | None:
    """None if this host cannot give it."""
    with suppress(OSError, OverflowError):
        if staged := store.open(request.file):
            try:
                data = os.pread(staged.descriptor, CHUNK_BYTES, request.offset)
                return wire.WeightBytes(request.file, request.offset, staged.size, data, request.asker)
            finally:
                staged.release()
    return None


class Download:
    """Of all the ranks on a host, one fetches the file and the others wait for it. A memory check needs no file."""

    def __init__(
        self,
        staging: Staging,
        store: WeightStore,
        send: Callable[[wire.ReadWeights], object],
        examine: Examine,
        timeout: float,
        check_memory: CheckMemory = lambda tag, on_read: None,
    ) -> None:
        self.staging = staging
        self.result: wire.Prepared | None = None
        self._store, self._send, self._examine, self._timeout = store, send, examine, timeout
        self._check_memory, self._is_examining = check_memory, False
        self._staged: Staged | None = None
        self._part: Staged | None = None
        self._asked = self._tensors_read = 0
        self._progress: tuple[int, int] | None = None
        self._advanced_at = self._asked_at = 0.0

    @property
    def path(self) -> Path:
        assert self._staged
        return self._staged.path

    def advance(self, now: float) -> None:
        if self.result:
            return
        try:
            if not self._is_examining:
                self._obtain(now)
            progress = self._store.downloaded(file) if (file := self.staging.file) else 0, self._tensors_read
        except OSError as error:
            self._fail(f"cannot keep the weights in {self._store.folder}: {error}")
            return
        if progress != self._progress:
            self._progress, self._advanced_at = progress, now
        elif now - self._advanced_at > self._timeout:
            what = "reading the weights made no progress" if self._is_examining else "no process sent the weights"
            self._fail(f"{what} for {self._timeout:g} s")

    def receive(self, chunk: wire.WeightBytes) -> None:
        if not (part := self._part) or (chunk.file, chunk.offset) != (self.staging.file, part.size):
            return
        try:
            with open(part.descriptor, "ab", closefd=False) as file:
                file.write(chunk.data)
            if part.size >= chunk.file_size:
                part.publish()
                self._part = None
                self._start_examining(part)
        except OSError as error:
            self._fail(f"cannot keep the weights in {self._store.folder}: {error}")

    def close(self) -> None:
        for each in (self._part, self._staged):
            if each:
                each.release()
        self._part = self._staged = None

    def _obtain(self, now: float) -> None:
        if not (file := self.staging.file):
            self._start_examining(None)
            return
        if not self._part and (staged := self._store.open(file)):
            self._start_examining(staged)
            return
        if not self._part:
            self._part = self._store.begin_download(file)
            if self._part and (staged := self._store.open(file)):  # another rank finished just now
                self.close()
                self._start_examining(staged)
        if part := self._part:
            if now - max(self._advanced_at, self._asked_at) > _RETRY_SECONDS:  # whoever had it may have died
                self._asked = part.size
            while self._asked < part.size + _CHUNKS_ON_THEIR_WAY * CHUNK_BYTES:
                self._send(wire.ReadWeights(file, self._asked))
                self._asked, self._asked_at = self._asked + CHUNK_BYTES, now

    def _start_examining(self, staged: Staged | None) -> None:
        def on_read(numbers: int) -> None:
            self._tensors_read += 1

        def examine() -> None:
            try:
                if isinstance(self.staging, MemoryCheck):
                    self._check_memory(self.staging.releasing, on_read)
                result = wire.Prepared(self.staging.ticket, self._examine(staged.path, on_read) if staged else "")
            except Exception as error:  # whatever is wrong with a file must cost the update, not the worker
                result = wire.Prepared(self.staging.ticket, error=str(error) or type(error).__name__)
            self.result = self.result or result

        self._staged, self._is_examining = staged, True
        threading.Thread(target=examine, daemon=True).start()

    def _fail(self, why: str) -> None:
        self.result = self.result or wire.Prepared(self.staging.ticket, error=why)
