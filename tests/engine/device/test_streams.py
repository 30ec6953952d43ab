"""Streams, events and graphs behave alike on both devices."""

import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

from tests.engine.device.support import DEADLINE, count_of, finish


@pytest.fixture(params=["reference", "portable"])
def device(request, open_kind):
    return open_kind(request.param)


def block(stream):
    """Holds the stream until the result is set."""
    gate = threading.Event()
    stream.call(lambda: gate.wait(DEADLINE))
    return gate


def test_work_runs_in_order_beside_the_host(device):
    stream, seen, target = device.copy_stream, [], torch.zeros(2, 3)
    gate = block(stream)
    for value in (1.0, 2.0):
        stream.copy(target, torch.full((6,), value))
        stream.call(lambda: seen.append(float(target.sum())))
    done = stream.record()
    assert not done.wait(0) and not done.wait(0.01) and not seen
    gate.set()
    assert done.wait(DEADLINE) and done.wait(0) and seen == [6, 12]


def test_a_stream_waits_for_an_event_of_another(device):
    order, gate = [], block(device.schedule_stream)
    device.schedule_stream.call(lambda: order.append("write"))
    device.forward_stream.wait(device.schedule_stream.record())
    device.forward_stream.call(lambda: order.append("read"))
    done = device.forward_stream.record()
    assert device.copy_stream.record().wait(DEADLINE)
    assert not done.wait(0.02)
    gate.set()
    assert done.wait(DEADLINE) and order == ["write", "read"]


def test_no_wakeup_is_lost_between_streams(device):
    streams = device.forward_stream, device.schedule_stream, device.copy_stream
    cells, event = torch.zeros(3001, dtype=torch.int32), streams[0].record()
    cells[0] = 5
    for step in range(3000):
        stream = streams[step % 3]
        stream.wait(event)
        stream.copy(cells[step + 1], cells[step])
        event = stream.record()
        assert step % 7 or event.wait(DEADLINE)
    assert event.wait(DEADLINE) and cells[-1] == 5


def test_events_hold_the_time_at_which_they_were_reached(device):
    stream, before = device.forward_stream, time.monotonic()
    start = stream.record()
    stream.call(lambda: time.sleep(0.02))
    end = stream.record()
    assert end.wait(DEADLINE)
    assert 0.02 <= end.seconds_since(start) <= time.monotonic() - before


def test_a_failed_call_is_raised_by_the_next_wait(device):
    device.forward_stream.call(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="work on a stream failed") as raised:
        finish(device)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_one_graph_serves_every_count(device):
    x, out, count = torch.ones(30, 4), torch.zeros(30, 2), count_of(30)
    replay = device.capture(lambda: device.linear(out, x, device.pack(torch.ones(2, 4)), count, add=True))
    gc.collect()  # only the graph holds the matrix
    finish(device)
    assert not out.any()
    for live in (30, 0, 3, 14):
        device.forward_stream.copy(count, count_of(live))
        replay()
    finish(device)
    assert out[:, 0].tolist() == [12] * 3 + [8] * 11 + [4] * 16


def test_a_replay_can_be_captured_and_progress_counts_its_kernels(device):
    x, out, weight = torch.ones(1, 1), torch.zeros(1, 1), device.pack(torch.ones(1, 1))
    inner = device.capture(lambda: device.linear(out, x, weight, count_of(1), add=True))
    outer = device.capture(lambda: [inner() for _ in range(50)])
    before = device.progress()
    device.capture(lambda: None)()
    outer()
    finish(device)
    assert out.item() == 50 and device.progress() >= before + 50


def test_a_failed_capture_leaves_launches_working(device):
    with pytest.raises(ZeroDivisionError):
        device.capture(lambda: 1 / 0)
    out = torch.zeros(1, 1)
    device.gather(out, torch.ones(1, 1), None, count_of(1))
    finish(device)
    assert out.item() == 1


def test_finished_work_is_let_go(device):
    stream, alive = device.forward_stream, []
    for _ in range(100):
        tensor, function, event = torch.zeros(1), lambda: None, stream.record()
        stream.copy(tensor, torch.ones(1))
        stream.call(function)
        stream.wait(event)
        alive += map(weakref.ref, (tensor, function, event))
    del tensor, function, event
    finish(device), finish(device)
    assert not any(each() is not None for each in alive)


def test_close_finishes_queued_work(device):
    seen = []
    device.copy_stream.call(lambda: time.sleep(0.02))
    device.forward_stream.wait(device.copy_stream.record())
    device.forward_stream.call(lambda: seen.append(1))
    done = device.forward_stream.record()
    device.close()
    assert seen and done.wait(0)


def test_the_cpu_device_refuses_a_mismatched_copy_and_work_after_close(open_kind):
    device = open_kind("portable")
    for source in (torch.zeros(5), torch.zeros(4).int(), torch.zeros(8)[::2]):
        with pytest.raises(ValueError, match="contiguous tensors of one dtype and size"):
            device.copy_stream.copy(torch.zeros(4), source)
    device.close()
    with pytest.raises(RuntimeError, match="closed"):
        device.forward_stream.record()


def test_a_process_can_exit_with_work_in_flight():
    program = """
import time, torch
from engine.device.cpu import CpuDevice
device = CpuDevice()
device.forward_stream.call(lambda: time.sleep(0.1))
device.linear(torch.zeros(99, 999), torch.ones(99, 999), device.pack(torch.ones(999, 999)), torch.tensor([99]).int())
device.forward_stream.call(lambda: print("finished"))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=DEADLINE)
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr
