"""How workers divide the host's cores."""

import os
import struct
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from engine.device.cpu import CpuDevice
from engine.device.cpu.busy_flags import FLAG_SLOTS, busy_flags_path, open_busy_flags
from tests.engine.device.support import DEADLINE, count_of, finish


@pytest.fixture
def busy_flags(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.device.cpu.usable_cores", lambda: 5)
    return tmp_path / "flags"


def launch_work(device):
    device.linear(torch.zeros(1, 320), torch.ones(1, 8), device.pack(torch.ones(320, 8)), count_of(1))


def eventually(holds):
    deadline = time.monotonic() + DEADLINE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def share_of(device):
    launch_work(device)
    finish(device)
    return device.threads_in_use()


def flags(busy_flags):
    return [flag for (flag,) in struct.iter_unpack("q", busy_flags.read_bytes()) if flag]


def test_an_idle_workers_cores_go_to_a_busy_one(busy_flags):
    with closing(CpuDevice(busy_flags=busy_flags)) as first, closing(CpuDevice(busy_flags=busy_flags)) as second:
        assert share_of(first) == 5

        def shares_while_both_are_busy():
            eventually(lambda: not flags(busy_flags))
            started, gate = threading.Event(), threading.Event()
            launch_work(first)
            first.forward_stream.call(lambda: (started.set(), gate.wait(DEADLINE)))
            assert started.wait(DEADLINE)
            share = share_of(second)
            gate.set()
            return share

        eventually(lambda: shares_while_both_are_busy() == 2)  # the odd core stays with the earlier worker
        eventually(lambda: not flags(busy_flags))
        assert share_of(second) == 5


@pytest.mark.parametrize("others, share", [(1, 2), (2, 1), (FLAG_SLOTS, 1)])
def test_the_flags_of_killed_workers_expire(busy_flags, others, share):
    with closing(CpuDevice(busy_flags=busy_flags)) as device, closing(open_busy_flags(busy_flags)) as shared:

        def share_beside_others():
            shared[: 8 * others] = struct.pack("q", time.monotonic_ns() + 200_000_000) * others
            return share_of(device)

        eventually(lambda: share_beside_others() == share)
        eventually(lambda: share_of(device) == 5)


def test_garbage_on_the_board_is_ignored_and_threads_is_a_cap(busy_flags):
    with closing(open_busy_flags(busy_flags)) as shared:
        shared[:] = b"\x7f" * len(shared)
    with closing(CpuDevice(threads=3, busy_flags=busy_flags)) as device:
        assert share_of(device) == 3


@pytest.mark.parametrize("problem", ["link", "public", "no folder"])
def test_a_board_that_is_not_private_is_left_alone(busy_flags, problem, caplog):
    other = busy_flags.with_name("other")
    other.touch(0o600)
    if problem == "link":
        busy_flags.symlink_to(other)
    elif problem == "public":
        other.chmod(0o666)
    path = {"link": busy_flags, "public": other, "no folder": busy_flags / "flags"}[problem]
    with closing(CpuDevice(busy_flags=path)) as device:
        assert share_of(device) == 5
    assert other.read_bytes() == b"" and "--threads" in caplog.text


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads thread states from /proc")
def test_idle_threads_sleep_and_end_on_close(busy_flags):
    before = set(os.listdir("/proc/self/task"))
    with closing(CpuDevice(busy_flags=busy_flags)) as device:
        share_of(device)
        threads = set(os.listdir("/proc/self/task")) - before
        assert len(threads) == 4 + 3

        def stay_asleep():
            earlier = states()
            time.sleep(0.05)
            return earlier == states() and all("sleeping" in lines[0] for lines in earlier)

        def states():
            texts = (Path(f"/proc/self/task/{thread}/status").read_text() for thread in threads)
            return [[line for line in text.splitlines() if "State" in line or "ctxt" in line] for text in texts]

        eventually(stay_asleep)
    eventually(lambda: not threads & set(os.listdir("/proc/self/task")))


def test_workers_pinned_apart_use_different_boards(monkeypatch):
    paths = []
    for allowed in ({0, 1}, {2, 3}, {1, 0}):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, allowed=allowed: allowed, raising=False)
        paths.append(busy_flags_path())
    assert paths[0] == paths[2] != paths[1]


def test_a_device_shares_its_cores_only_while_another_is_busy(busy_flags):
    with closing(CpuDevice(busy_flags=busy_flags)) as first, closing(CpuDevice(busy_flags=busy_flags)) as second:
        assert not second.shares_cores()
        seen = []

        def look_while_the_first_is_busy():
            launch_work(first)
            first.forward_stream.call(lambda: seen.append((first.shares_cores(), second.shares_cores())))
            finish(first)
            return seen[-1][1]

        eventually(look_while_the_first_is_busy)
        assert not any(own for own, _ in seen)
        eventually(lambda: not second.shares_cores())
