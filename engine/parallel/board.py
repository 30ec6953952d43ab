"""Memory that the ranks of one host all map. It has no name, so it ends with its last rank, however that one ends."""

import fcntl
import logging
import mmap
import os

import torch

from engine.parallel.rendezvous import Rendezvous

log = logging.getLogger(__name__)

_RANK_BYTES = 256 << 10  # a piece stays in a core's cache between its two copies


class Board:
    """Each rank locks a byte of the file, which the kernel unlocks when that rank ends."""

    def __init__(self, descriptor: int, rank: int, ranks: int) -> None:
        self._descriptor, self._peers = descriptor, [each for each in range(ranks) if each != rank]
        os.posix_fallocate(descriptor, 0, ranks * _RANK_BYTES)
        self.rows = torch.frombuffer(mmap.mmap(descriptor, ranks * _RANK_BYTES), dtype=torch.float32).view(ranks, -1)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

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
    own, board = os.memfd_create("baton-ranks"), None
    path, inode = rendezvous.exchange("board", f"/proc/{os.getpid()}/fd/{own} {os.fstat(own).st_ino}")[0].split()
    try:
        if rendezvous.rank:
            os.close(own)
            if os.stat(path).st_ino != int(inode):
                raise OSError("rank 0 is in another PID namespace")
        board = Board(os.open(path, os.O_RDWR) if rendezvous.rank else own, rendezvous.rank, rendezvous.size)
    except OSError as error:
        log.warning("the ranks cannot share memory (%s), so they will exchange through sockets, which is slow", error)
    return board if all(rendezvous.exchange("mapped", "yes" if board else "")) else None
