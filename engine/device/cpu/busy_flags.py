"""The shared file in which a host's workers say that they are using its cores."""

import hashlib
import logging
import mmap
import os
import stat
from pathlib import Path

from engine.machine.cores import allowed_cores

log = logging.getLogger(__name__)

FLAG_SLOTS = 256
_FILE_BYTES = FLAG_SLOTS * 8


def busy_flags_path() -> Path:
    """One file per user and set of cores: workers that are pinned apart have nothing to share."""
    cores = hashlib.sha256(repr(allowed_cores()).encode()).hexdigest()[:8]
    return Path("/dev/shm") / f"baton-cores-{os.getuid()}-{cores}"


def open_busy_flags(path: Path) -> mmap.mmap:
    """The busy flags that native/runtime/busy_flags.h reads and writes. They are private if they cannot be shared."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            status = os.fstat(descriptor)
            is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077 and status.st_nlink == 1
            if not (stat.S_ISREG(status.st_mode) and is_private):
                raise PermissionError("it is not a private file of this user")
            if status.st_size < _FILE_BYTES:
                os.write(descriptor, bytes(_FILE_BYTES))  # on a full disk this fails; a mapped write would crash
            return mmap.mmap(descriptor, _FILE_BYTES)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        log.warning("cannot use %s (%s), so workers will compete for cores: divide them with --threads", path, error)
        return mmap.mmap(-1, _FILE_BYTES)
