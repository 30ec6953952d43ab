"""A host's staged copies of updated weights: one immutable safetensors file each, shared by all its processes.

Whoever needs a file holds a shared lock on it, and a file that nobody holds is deleted. So a crash leaks nothing for
long, and fleets can share the folder. A router marks the file that it will need after a restart, with ID.OWNER.kept.
"""

import fcntl
import os
import re
import secrets
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from engine.machine.files import sync_folder, try_lock

_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(safetensors|part)")


class Staged:
    """An open file of the store, and the lock on it."""

    def __init__(self, id: str, path: Path, descriptor: int) -> None:
        self.id, self.path = id, path
        self._descriptor: int | None = descriptor

    @property
    def descriptor(self) -> int:
        assert self._descriptor is not None, "it has been released"
        return self._descriptor

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def publish(self) -> None:
        """A download is complete."""
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)
        self.path = self.path.rename(self.path.with_suffix(".safetensors"))

    def release(self) -> None:
        """Delete it, unless others hold it or it is kept. Harmless to repeat."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None:
            return
        if try_lock(descriptor, self.path, fcntl.LOCK_EX) and not any(self.path.parent.glob(f"{self.id}.*.kept")):
            self.path.unlink(missing_ok=True)
            threading.Thread(target=os.close, args=(descriptor,), daemon=True).start()  # freeing gigabytes is slow
        else:
            os.close(descriptor)


class WeightStore:
    """Its methods raise OSError."""

    def __init__(self, folder: str | None) -> None:
        self._is_default = folder is None
        temporary = os.environ.get("TMPDIR") or "/var/tmp"  # unlike /tmp, it outlives a reboot
        self.folder = Path(folder or f"{temporary}/baton-weights-{os.getuid()}").expanduser().absolute()

    def create(self) -> Staged:
        """An empty file, under an id that nobody else knows yet."""
        self._prepare()
        while not (staged := self._open(secrets.token_hex(16), "safetensors", os.O_CREAT, fcntl.LOCK_SH)):
            pass  # another process was sweeping
        return staged

    def open(self, id: str) -> Staged | None:
        """None if this host lacks it."""
        try:
            self._check_owner()
            return self._open(id, "safetensors", 0, fcntl.LOCK_SH)
        except FileNotFoundError:
            return None

    def has(self, id: str) -> bool:
        return os.path.isfile(self.folder / f"{id}.safetensors")

    def keep(self, id: str, owner: str) -> None:
        """It stays while nobody holds it."""
        self._make_folder()
        self._path(id, "safetensors").with_name(f"{id}.{owner}.kept").touch(0o600)
        sync_folder(self.folder)

    def sync(self, id: str) -> None:
        with self._path(id, "safetensors").open("rb") as file:
            os.fsync(file.fileno())

    def keep_only(self, ids: Collection[str | None], owner: str) -> None:
        """Take back the owner's other marks, and delete what nobody needs."""
        self._check_owner()
        for mark in self.folder.glob(f"*.{owner}.kept"):
            if mark.name.partition(".")[0] not in ids:
                mark.unlink(missing_ok=True)
        self._sweep()

    def begin_download(self, id: str) -> Staged | None:
        """An empty file to fill and publish. None if another process on this host is at it."""
        self._prepare()
        if part := self._open(id, "part", os.O_CREAT, fcntl.LOCK_EX):
            os.ftruncate(part.descriptor, 0)
        return part

    def downloaded(self, id: str) -> int:
        """Bytes that whoever is downloading it has got so far."""
        with suppress(FileNotFoundError):
            return (self.folder / f"{id}.part").stat().st_size
        return 0

    def _prepare(self) -> None:
        self._make_folder()
        self._sweep()

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_owner()

    def _sweep(self) -> None:
        for name in filter(_FILE_NAME.fullmatch, os.listdir(self.folder)):
            id, _, kind = name.partition(".")
            with suppress(FileNotFoundError):
                if abandoned := self._open(id, kind, 0, fcntl.LOCK_EX):
                    abandoned.release()

    def _check_owner(self) -> None:
        if self._is_default and self.folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{self.folder} belongs to another user; choose a --weights-dir")

    def _path(self, id: str, kind: str) -> Path:
        if not _FILE_NAME.fullmatch(name := f"{id}.{kind}"):
            raise OSError(f"{id[:40]!r} is not the id of staged weights")
        return self.folder / name

    def _open(self, id: str, kind: str, flags: int, lock: int) -> Staged | None:
        path = self._path(id, kind)
        descriptor = os.open(path, os.O_RDWR | flags, 0o600)
        if try_lock(descriptor, path, lock):
            return Staged(id, path, descriptor)
        os.close(descriptor)
        return None
