"""Files that a kill or a power cut leaves either as they were or whole, and locks on those that processes share."""

import ctypes
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Stamp = tuple[int, int, int]

_SYNC_FILE_RANGE_WRITE = 2
_libc = ctypes.CDLL(None)


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """`write` fills the file that it is given, which then takes the place of `path`."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        write(partial)
        with opened(partial) as descriptor:
            os.fsync(descriptor)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Or a power cut could undo a new name, and keep the deletions that follow it."""
    with suppress(OSError), opened(folder) as descriptor:  # some file systems cannot
        os.fsync(descriptor)


def stamp_of(file: Path | int) -> Stamp:
    """Changes when the file does, or another takes its name."""
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def start_writeback(descriptor: int) -> None:
    """The disk begins on what has been written, so that a later fsync has less to wait for. That reports any error."""
    _libc.sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY, folder: int | None = None, mode: int = 0o400) -> Iterator[int]:
    """A descriptor, which may be a folder's."""
    descriptor = os.open(path, flags, mode, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, path: Path, kind: int) -> bool:
    """False if another process is in the way, or has removed or renamed the file since it was opened."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
