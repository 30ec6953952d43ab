"""Files that a kill or a power cut leaves either as they were or whole."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """`write` fills the file that it is given, which then takes the place of `path`."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        write(partial)
        _sync(partial)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Or a power cut could undo a new name, and keep the deletions that follow it."""
    with suppress(OSError):  # some file systems cannot
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
