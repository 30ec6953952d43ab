"""Immutable files in shared memory, for all of one user's workers on a host.

A file has no entry in any folder, so the kernel frees it with its last holder, however that one ends. Holders lend it
to each other once it is complete, and nobody waits long for another, so a process that dies or freezes harms no other.
"""

import errno
import fcntl
import os
import resource
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.machine.descriptors import Borrower, Lender
from engine.machine.files import opened, try_lock

_SPARE_BYTES = 16 << 20  # left for whatever else needs shared memory
_SPARE_DESCRIPTORS = 1024  # the low numbers, left for sockets; a model with experts has thousands of matrices
_PATIENCE_SECONDS = 1.0


class SharedFiles:
    def __init__(self, parent: Path = Path("/dev/shm")) -> None:
        self.folder = parent / f"baton-packed-{os.getuid()}"
        self._held: dict[str, int] = {}
        self._holds: Counter[str] = Counter()
        self._lock = threading.Lock()  # against the lender's thread
        self._lender: Lender | None = None
        self._borrower = Borrower(_PATIENCE_SECONDS)

    def hold(self, name: str) -> int | None:
        """A descriptor to read from until `release`, or None if no worker has the file. Raises OSError."""
        if name not in self._held:
            with self._own_folder() as folder:
                if (borrowed := self._borrower.borrow(folder, name)) is None:
                    return None
            try:
                self._keep(name, borrowed)
            finally:
                os.close(borrowed)
        self._holds[name] += 1
        return self._held[name]

    def publish(self, name: str, descriptor: int) -> int:
        """Like `hold`, for a file from `create` that is complete. If another worker was faster, it gives that one's."""
        with self.turn(f"{name}.publish"):
            if (held := self.hold(name)) is not None:
                return held
            self._keep(name, descriptor)
            self._holds[name] += 1
            return self._held[name]

    def release(self, name: str) -> None:
        self._holds[name] -= 1
        if not self._holds[name]:
            with self._lock:
                descriptor = self._held.pop(name)
            del self._holds[name]
            os.close(descriptor)
        if not self._held and self._lender:
            with suppress(OSError):
                (self.folder / self._lender.name).unlink()
            self._lender.close()
            self._borrower.close()
            self._lender = None

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Wait a little for whoever is creating the file. That only saves work: several may create it at once."""
        with self._own_folder() as folder, opened(f"{name}.turn", os.O_CREAT, folder) as lock:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.001)
            try:
                yield
            finally:
                (self.folder / f"{name}.turn").unlink(missing_ok=True)

    @contextmanager
    def create(self, size: int) -> Iterator[int]:
        """A sparse file to fill and publish. Raises OSError."""
        with self._own_folder() as folder:
            if size > self.room():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with opened(".", os.O_TMPFILE | os.O_EXCL | os.O_RDWR, folder) as descriptor:
                os.ftruncate(descriptor, size)
                yield descriptor

    def has(self, name: str) -> bool:
        with suppress(OSError):
            if self.hold(name) is not None:
                self.release(name)
                return True
        return False

    def sweep(self) -> None:
        """Delete the empty locks that killed processes left behind."""
        with suppress(OSError), self._own_folder() as folder:
            for name in os.listdir(folder):
                with suppress(OSError), opened(name, folder=folder) as descriptor:
                    if try_lock(descriptor, self.folder / name, fcntl.LOCK_EX):
                        os.unlink(name, dir_fd=folder)

    def room(self) -> int:
        """Bytes that new files may take."""
        with suppress(OSError), self._own_folder():
            return max(0, shutil.disk_usage(self.folder).free - _SPARE_BYTES)
        return 0

    def _keep(self, name: str, descriptor: int) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
        with opened(f"/proc/self/fd/{descriptor}") as read_only:
            kept = fcntl.fcntl(read_only, fcntl.F_DUPFD_CLOEXEC, min(_SPARE_DESCRIPTORS, most // 2))
        try:
            with self._own_folder() as folder:
                self._lender = self._lender or Lender(folder, self._lend)
        except OSError:
            os.close(kept)
            raise
        self._held[name] = kept

    @contextmanager
    def _lend(self, name: str) -> Iterator[int | None]:
        with self._lock:
            yield self._held.get(name)

    @contextmanager
    def _own_folder(self) -> Iterator[int]:
        with suppress(FileExistsError):
            self.folder.mkdir(mode=0o700)
        with opened(self.folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as folder:
            status = os.fstat(folder)
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                raise PermissionError("it is not a private folder of this user")
            yield folder
