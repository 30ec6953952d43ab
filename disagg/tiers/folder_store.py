"""A store in a folder that processes share: a file for each record, last used when it was last modified.

A ledger holds their total size. Whoever adds files holds its lock, and raises it first, so that a crash leaves it too
high and never too low. Each search for the oldest files counts them again.

A holder that shows no progress loses the lock: the ledger is deleted, and the next holder counts the files.
"""

import fcntl
import heapq
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from disagg.clock import WatchClock
from disagg.tiers.interface import Parts
from engine.machine.files import opened, try_lock

FOLDER, LEDGER = "baton-kv", "ledger"
_LEDGER_LINE = re.compile(rb"1 (\d{20})\n")  # its version, and the bytes
_SUBFOLDER, _RECORD = re.compile(r"[0-9a-f]{2}"), re.compile(r"[0-9a-f]{32}\.page(\.[0-9a-f]{16}\.partial)?")
_ABANDONED_NANOSECONDS = 600 * 10**9  # after which a partial file's writer is taken to be dead
_MOST_OLDEST = 1 << 16  # files that one search remembers
_POLL_SECONDS = 0.002
_FILES_PER_SIGN_OF_LIFE = 256


class FolderStore:
    """One thread may put and touch while another makes the other calls."""

    def __init__(self, folder: Path, capacity: int, patience: float = 5.0) -> None:
        """`patience` is the seconds for which the lock's holder may show no progress."""
        self.capacity, self._root, self._patience = capacity, str(folder / FOLDER), patience
        self._ledger = folder / FOLDER / LEDGER
        self._oldest: list[tuple[int, str]] = []  # times and paths, the oldest last
        self._last_use = 0

    def has(self, keys: Sequence[str]) -> list[bool]:
        self._enter()
        return [os.path.isfile(self._path(key)) for key in keys]

    def get(self, keys: Sequence[str], most: int) -> Iterator[bytes | None]:
        self._enter()
        for key in keys:
            try:
                with open(self._path(key), "rb", opener=_open_private) as file:
                    record = file.read(most)
            except FileNotFoundError:
                record = None
            yield record

    def put(self, records: Mapping[str, Parts]) -> None:
        self._enter()
        partials = {key: f"{self._path(key)}.{secrets.token_hex(8)}.partial" for key in records}
        try:
            for key, path in partials.items():
                self._write(path, records[key])
            with self._locked_ledger() as ledger:
                new = [key for key in records if not os.path.isfile(self._path(key))]
                self._make_room(ledger, sum(len(part) for key in new for part in records[key]))
                for key in new:
                    os.rename(partials[key], self._path(key))
                    del partials[key]
                has_lost_lock = not try_lock(ledger, self._ledger, fcntl.LOCK_EX)
            if has_lost_lock:  # the new ledger may not count these
                with self._locked_ledger() as ledger:
                    os.ftruncate(ledger, 0)
                    self._make_room(ledger, 0)
        finally:
            for path in partials.values():
                with suppress(OSError):
                    os.unlink(path)

    def touch(self, keys: Sequence[str]) -> list[bool]:
        self._enter()
        return [self._use(self._path(key)) for key in keys]

    def drop(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                os.unlink(self._path(key))

    def _path(self, key: str) -> str:
        return f"{self._root}/{key[:2]}/{key}.page"

    def _enter(self) -> None:
        """The folder may have been removed since the last call. A checksum is no signature, so it must be ours."""
        try:
            status = os.lstat(self._root)
        except FileNotFoundError:
            os.makedirs(self._root, 0o700, exist_ok=True)
            status = os.lstat(self._root)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{self._root} is not a folder of this user's")
        if status.st_mode & 0o077:
            os.chmod(self._root, 0o700)

    def _write(self, path: str, parts: Parts) -> None:
        """Nothing is synced: a file that a power cut has damaged fails its checksum."""
        if not os.path.isdir(subfolder := os.path.dirname(path)):
            with suppress(FileExistsError):
                os.mkdir(subfolder, 0o700)
        with open(path, "xb", opener=_open_private) as file:
            file.writelines(parts)
        self._use(path)

    def _use(self, path: str) -> bool:
        self._last_use = now = max(time.time_ns(), self._last_use + 1)  # the kernel's own times are too coarse
        try:
            os.utime(path, ns=(now, now), follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    @contextmanager
    def _locked_ledger(self) -> Iterator[int]:
        clock, seen, advanced_at = WatchClock(), None, 0.0
        while True:
            with opened(self._ledger, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode=0o600) as ledger:
                if try_lock(ledger, self._ledger, fcntl.LOCK_EX):
                    os.utime(ledger)
                    yield ledger
                    return
                status = os.fstat(ledger)
            if seen != (seen := (status.st_ino, status.st_mtime_ns)):
                advanced_at = clock()
            elif clock() - advanced_at > self._patience:
                self._ledger.unlink(missing_ok=True)
            time.sleep(_POLL_SECONDS)

    def _make_room(self, ledger: int, size: int) -> None:
        line = _LEDGER_LINE.match(os.pread(ledger, 64, 0))
        used = int(line[1]) if line else self._search(ledger)
        while used + size > self.capacity:
            if not self._oldest:
                used = self._search(ledger)
                continue
            os.utime(ledger)  # a sign of life: after the capacity was lowered, there may be minutes of this
            last_use, path = self._oldest.pop()
            with suppress(FileNotFoundError):
                if (status := os.lstat(path)).st_mtime_ns == last_use:
                    os.unlink(path)
                    used -= status.st_size
        os.pwrite(ledger, b"1 %020d\n" % max(0, used + size), 0)

    def _search(self, ledger: int) -> int:
        """Remember the oldest eighth of the records, and give the size of all."""
        records, used, abandoned = [], 0, time.time_ns() - _ABANDONED_NANOSECONDS
        for index, entry in enumerate(self._files()):
            if not index % _FILES_PER_SIGN_OF_LIFE:
                os.utime(ledger)
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                if entry.name.endswith(".page"):
                    records.append((status.st_mtime_ns, entry.path))
                    used += status.st_size
                elif status.st_mtime_ns < abandoned:
                    os.unlink(entry.path)
        self._oldest = heapq.nsmallest(min(_MOST_OLDEST, len(records) // 8 + 1), records)[::-1]
        return used

    def _files(self) -> Iterator[os.DirEntry[str]]:
        """Only those that a store has made."""
        for subfolder in list(os.scandir(self._root)):
            if _SUBFOLDER.fullmatch(subfolder.name) and subfolder.is_dir(follow_symlinks=False):
                for entry in list(os.scandir(subfolder)):
                    if _RECORD.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        yield entry


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o600)  # or a pipe in a record's place would hold the thread for ever
