"""Ranks on one host exchange through shared memory. Here each is a thread, with a device and a group of its own."""

import os
import subprocess
import sys
from itertools import pairwise

import pytest
import torch

from engine.parallel.board import Board, _libc, _new_file
from engine.parallel.group import GroupFailure
from tests.engine.parallel.support import ranks


@pytest.fixture
def all_alive(monkeypatch):
    """Threads share their locks."""
    monkeypatch.setattr(Board, "has_lost_a_rank", lambda self: False)


@pytest.mark.parametrize("by_rows", [False, True], ids=["columns", "rows"])
@pytest.mark.parametrize("edges", [(0, 2, 5), (0, 333, 333, 701), (0, 0, 0)], ids=str)
def test_every_rank_gets_every_bit_and_nothing_else_is_written(all_alive, by_rows, edges):
    """The larger parts take several pieces, of which the last ends inside a row. Rounds follow without a pause."""
    live, rounds = 450, 5
    wholes = torch.randint(-(2**31), 2**31, (rounds, 710, 710), dtype=torch.int32)  # NaNs of every kind too
    parts = [(slice(a, b), slice(0, live)) if by_rows else (slice(0, live), slice(a, b)) for a, b in pairwise(edges)]
    expected = torch.zeros_like(wholes)
    for part in parts:
        expected[:, *part] = wholes[:, *part]
    with ranks(len(parts)) as members:
        results = [torch.zeros_like(wholes) for _ in members]
        for (group, device), part, result in zip(members, parts, results, strict=True):
            result[:, *part] = wholes[:, *part]
            for x in result.view(torch.float32):
                if by_rows:
                    strided = torch.tensor(edges, dtype=torch.int32).repeat_interleave(2)[::2]
                    device.all_gather_rows(group, x[:, :live], strided)
                else:
                    device.all_gather_columns(group, x, edges, torch.tensor([live], dtype=torch.int32))
        assert all(device.forward_stream.record().wait(60) for _, device in members)
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize(("lost", "reason"), [(False, "missed the deadline of 0.25 s"), (True, "has gone")])
def test_a_rank_that_never_comes_fails_one_wait_and_ends_the_rest(monkeypatch, lost, reason):
    checks = []
    monkeypatch.setattr(Board, "has_lost_a_rank", lambda self: checks.append(self) or lost)
    with ranks(2, deadline=0.25) as ((group, device), _):
        for _ in range(50):
            device.all_gather_columns(group, torch.zeros(1, 4), (0, 2, 4), torch.ones(1, dtype=torch.int32))
        with pytest.raises(RuntimeError) as raised:
            device.forward_stream.record().wait(60)
    assert isinstance(raised.value.__cause__, GroupFailure) and reason in str(group.failure)
    assert len(checks) == (1 if lost else 3)


def test_a_killed_rank_is_noticed_before_it_is_reaped():
    descriptor = _new_file()
    board = Board(descriptor, 0, 2)
    code = f"import fcntl; fcntl.lockf({descriptor}, fcntl.LOCK_EX, 1, 1); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], pass_fds=[descriptor], **pipes) as peer:
        peer.stdout.readline()
        assert not board.has_lost_a_rank()
        peer.kill()
        os.waitid(os.P_PID, peer.pid, os.WEXITED | os.WNOWAIT)
        assert board.has_lost_a_rank()
    os.close(descriptor)


def test_ranks_on_several_hosts_have_none():
    with ranks(2, spans_hosts=True) as members:
        assert [group.board for group, _ in members] == [None, None]


def test_no_rank_uses_it_if_one_cannot(monkeypatch, caplog):
    make = Board.__init__

    def refuse_rank_one(self, descriptor, rank, count):
        if rank == 1:
            raise PermissionError("planted")
        make(self, descriptor, rank, count)

    monkeypatch.setattr(Board, "__init__", refuse_rank_one)
    with ranks(3) as members:
        assert [group.board for group, _ in members] == [None] * 3
    assert "cannot share memory (planted)" in caplog.text


def test_ranks_share_it_under_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with ranks(2) as ((first, _), (second, _)):
        first.board[0, -1] = 7
        assert second.board[0, -1] == 7


def test_ranks_start_without_it_if_the_kernel_refuses_the_file(monkeypatch, caplog):
    monkeypatch.setattr(_libc, "memfd_create", lambda name, flags: -1)
    with ranks(2) as members:
        assert [group.board for group, _ in members] == [None] * 2
    assert caplog.text.count("cannot share memory (memfd_create") == 1
