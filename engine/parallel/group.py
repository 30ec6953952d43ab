"""The ranks that meet in collectives. Every collective carries tensors, and fails once no rank makes progress."""

import logging
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo

from engine import loop
from engine.device.interface import Device
from engine.errors import LaunchError
from engine.loop import Vote
from engine.parallel.board import share_board
from engine.parallel.rendezvous import POLL_SECONDS, Rendezvous

log = logging.getLogger(__name__)

_Gloo: Any = ProcessGroupGloo  # its stubs lack the collectives
_TO_CONNECT = timedelta(minutes=2)
_PIECE_BYTES = 8 << 20  # of a broadcast; a slow link must carry one well within the deadline
_FOR_EVER = timedelta(days=7)  # torch's timeouts count elapsed time, which a slow but healthy rank may need


class GroupFailure(Exception):
    """Another rank is dead, or did not come in time. No rank of the group can go on."""


class RankGroup:
    """The host's collectives run beside the previous step's, so each of the two has a process group of its own."""

    poll_seconds = POLL_SECONDS

    def __init__(self, rendezvous: Rendezvous, deadline: float, on_wait: Callable[[int], object]) -> None:
        """`on_wait` gets the group's progress at each poll of a collective that the host waits for."""
        self.rendezvous, self.rank, self.size = rendezvous, rendezvous.rank, rendezvous.size
        self.votes = self._pieces = 0
        self.failure: GroupFailure | None = None
        self._deadline, self._on_wait = deadline, on_wait
        self._too_late = f"missed the deadline of {deadline:g} s"
        self.progress = self.rendezvous.progress
        self._scratch = torch.empty(0)  # kept, since aligned blocks of ever new sizes fragment the heap
        self._board = share_board(rendezvous)
        self.board = self._board.rows if self._board else None
        self.trace: Callable[[int], None] | None = None
        if log.isEnabledFor(logging.DEBUG):
            self.trace = partial(self._log, "forward", "all_gather")
        self._is_board_stalled = self._stall_test(deadline / POLL_SECONDS)

    def connect(self, device: Device, own_progress: Callable[[], int], traits: dict[str, object]) -> tuple[int, ...]:
        """Call it once the weights are loaded, and before any collective. Gives every rank's process id.

        Raises LaunchError unless all ranks have the same `traits`.
        """
        rendezvous, store = self.rendezvous, self.rendezvous.store
        for name, mine in traits.items():
            if len(values := set(rendezvous.exchange(name, str(mine)))) > 1:
                raise LaunchError(f"the ranks differ in their {name}: {' and '.join(sorted(values))}")
        pids = tuple(map(int, rendezvous.exchange("pid", str(os.getpid()))))
        rendezvous.watch_progress(lambda: own_progress() + self._pieces)
        # One device for both groups: each has a thread that wakes a hundred times a second, even when idle.
        options = _Gloo._Options()
        options._devices, options._timeout = [_Gloo.create_device(hostname=rendezvous.own_address)], _TO_CONNECT
        self._host, self._forward = (
            _Gloo(PrefixStore(lane, store), self.rank, self.size, options) for lane in ("host", "forward")
        )
        for group in (self._host, self._forward):
            group._set_default_timeout(_FOR_EVER)
        device.connect(PrefixStore("device", store), self.rank, self.size)
        return pids

    # On the forward stream

    def all_gather(self, parts: Sequence[Tensor]) -> None:
        """Each rank has filled the part of its own number. Afterwards all have all."""
        most = max(part.numel() for part in parts)
        if not most:
            return
        if len(self._scratch) < self.size * most:
            self._scratch = torch.empty(2 * self.size * most)
        everyone, mine = self._scratch[: self.size * most].view(self.size, most), parts[self.rank]
        everyone[self.rank, : mine.numel()].view(mine.shape).copy_(mine)
        gather = partial(self._forward.allgather, list(everyone), everyone[self.rank])
        self._collective("forward", "all_gather", most, gather)
        for rank, part in enumerate(parts):
            if rank != self.rank:
                part.copy_(everyone[rank, : part.numel()].view(part.shape))

    def check_on_others(self) -> None:
        if self._board and self._board.has_lost_a_rank():
            self._fail("has gone", "forward all_gather")
        if self.failure or self._is_board_stalled():
            self._fail(self._too_late, "forward all_gather")

    # On the host

    def vote(self, mine: Vote) -> list[Vote]:
        self.votes += 1
        everyone = torch.empty(self.size, len(mine), dtype=torch.int64)
        gather = partial(self._host.allgather, list(everyone), torch.tensor(mine, dtype=torch.int64))
        self._collective("host", "vote", len(mine), gather)
        rows = everyone.tolist()
        return [Vote(tokens, bool(guard), bool(busy), offer, bool(lora)) for tokens, guard, busy, offer, lora in rows]

    def exchange(self, mine: bytes) -> list[bytes]:
        """Every rank's, on every rank. All are of one size."""
        own = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        self._collective("host", "exchange", len(mine), partial(self._host.allgather, everyone, own))
        return [each.numpy().tobytes() for each in everyone]

    def broadcast(self, data: bytes | memoryview = b"", root: int = 0) -> bytearray:
        """The `root`'s `data`, on every rank. An adapter or a tensor goes in pieces, which count as progress."""
        size = torch.tensor([len(data)])
        self._collective("host", "broadcast", 1, partial(self._host.broadcast, size, root))
        body = bytearray(data or int(size))
        for start in range(0, len(body), _PIECE_BYTES):
            if start:
                self._pieces += 1
                self._on_wait(self.progress())
            piece = torch.frombuffer(body, dtype=torch.uint8)[start : start + _PIECE_BYTES]
            self._collective("host", "broadcast", len(piece), partial(self._host.broadcast, piece, root))
        return body

    def gather(self, mine: Tensor) -> list[Tensor]:
        """Every rank's tensor, on rank 0."""
        everyone = [torch.empty_like(mine) for _ in range(self.size) if self.rank == 0]
        self._collective("host", "gather", mine.numel(), partial(self._host.gather, everyone, mine, 0))
        return everyone

    def scatter(self, mine: Tensor, everyone: list[Tensor] | None = None) -> None:
        """Fill `mine` with this rank's entry of rank 0's list."""
        self._collective("host", "scatter", mine.numel(), partial(self._host.scatter, mine, everyone or [], 0))

    def _log(self, lane: str, name: str, size: int) -> None:
        log.debug("rank %d: %s %s of %d", self.rank, lane, name, size)

    def _collective(self, lane: str, name: str, size: int, start: Callable[[], Any]) -> None:
        if self.failure:  # or each collective still queued would wait out a deadline of its own
            raise self.failure
        self._log(lane, name, size)
        try:
            if self._completes(start(), lane):
                return
            why = self._too_late
        except RuntimeError:
            why = "has gone"
        self._fail(why, f"{lane} {name}")

    def _fail(self, why: str, collective: str) -> NoReturn:
        self.failure = self.failure or GroupFailure(f"another rank {why} in a {collective}")
        raise self.failure

    def _completes(self, work: Any, lane: str) -> bool:
        is_stalled = self._stall_test(self._deadline / POLL_SECONDS)
        while not self.failure:
            try:
                return work.wait(timedelta(seconds=POLL_SECONDS))
            except RuntimeError:  # the poll timed out, or the collective failed
                if work.is_completed():
                    return work.wait()
            if lane == "host":
                self._on_wait(self.progress())
            if is_stalled():
                break
        return False

    def watchdog(self) -> Callable[[], None]:
        """For a wait on the device, whose own collectives may have no deadline. Ours, which say more, come first."""
        seconds = 2 * self._deadline
        is_stalled = self._stall_test(seconds / loop.POLL_SECONDS)

        def check() -> None:
            if is_stalled():
                self.failure = self.failure or GroupFailure(f"no rank's device has advanced for {seconds:g} s")
                raise self.failure

        return check

    def _stall_test(self, most_polls: float) -> Callable[[], bool]:
        """Polls are counted, not seconds, so that this rank's own stall is not blamed on another."""
        progress, fruitless_polls = None, 0

        def is_stalled() -> bool:
            nonlocal progress, fruitless_polls
            latest = self.progress()
            progress, fruitless_polls = latest, fruitless_polls + 1 if latest == progress else 0
            return fruitless_polls > most_polls

        return is_stalled
