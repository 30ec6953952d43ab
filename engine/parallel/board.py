"""Memory that the ranks of one host all map. It has no name, so it ends with its last rank, however that one ends."""

import ctypes
import fcntl
import logging
import mmap
import os
from collections.abc import Callable
from functools import partial

import torch

from engine.parallel.rendezvous import Rendezvous

log = logging.getLogger(__name__)

_RANK_BYTES = 256 << 10  # a piece stays in a core's cache between its two copies
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


class Board:
    """Each rank locks a byte of the file, which the kernel unlocks when that rank ends."""

    def __init__(self, descriptor: int, rank: int, ranks: int) -> None:
        self._descriptor, self._peers = descriptor, [each for each in range(ranks) if each != rank]
        os.posix_fallocate(descriptor, 0, ranks * _RANK_BYTES)
        self.rows = torch.frombuffer(mmap.mmap(descriptor, ranks * _RANK_BYTES), dtype=torch.float32).view(ranks, -1)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self.place = f"/proc/{os.getpid()}/fd/{descriptor} {os.fstat(descriptor).st_ino}"  # for the others to open

    def has_lost_a_rank(self) -> bool:
        for peer in self._peers:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
            except (BlockingIOError, PermissionError):
                continue
            return True
        return False


def share_board(rendezvous: Rendezvous) -> Board | None:
    """None on every rank, unless all of them can map it. Raises LaunchError if another rank cannot start."""
    if rendezvous.spans_hosts:
        return None
    board = None if rendezvous.rank else _mapped(_new_file, rendezvous)
    place = rendezvous.exchange("board", board.place if board else "")[0]
    if rendezvous.rank and place:
        board = _mapped(partial(_open_file, *place.split()), rendezvous)
    return board if all(rendezvous.exchange("mapped", "yes" if board else "")) else None


def _mapped(open_file: Callable[[], int], rendezvous: Rendezvous) -> Board | None:
    try:
        return Board(open_file(), rendezvous.rank, rendezvous.size)
    except OSError as error:
        log.warning("the ranks cannot share memory (%s), so they will exchange through sockets, which is slow", error)
        return None


def _new_file() -> int:
    """A Python that was built for an old C library, as conda's is, lacks `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(b"baton-ranks", _MFD_CLOEXEC)) < 0:
        raise OSError(f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return int(descriptor)


def _open_file(path: str, inode: str) -> int:
    if os.stat(path).st_ino != int(inode):
        raise OSError("rank 0 is in another PID namespace")
    return os.open(path, os.O_RDWR)
