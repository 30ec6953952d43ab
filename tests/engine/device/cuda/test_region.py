"""Regions, against a driver that keeps the rules of cuda.h and has no GPU behind it."""

import ctypes
from itertools import pairwise

import pytest

from engine.device.cuda import region
from engine.errors import LaunchError

GRANULE, START = 2 << 20, 1 << 46


class Driver:
    def __init__(self, room):
        self.room, self.handles, self.mapped, self.usable = room, {}, {}, set()

    def __getattr__(self, function):
        def call(*arguments):
            assert all(abs(each) < 2**31 for each in arguments if isinstance(each, int)), "ctypes would cut it short"
            return self._answer(function, *(getattr(each, "_obj", each) for each in arguments)) or 0

        return call

    def _answer(self, function, first, second=None, third=None, fourth=None, fifth=None):
        match function:
            case "cuMemGetAllocationGranularity":
                assert ctypes.sizeof(second) == 32
                first.value = GRANULE
            case "cuMemAddressReserve":
                first.value = START
            case "cuMemCreate" if second.value + sum(self.mapped.values()) > self.room:
                return 2
            case "cuMemCreate":
                assert second.value % GRANULE == 0
                first.value, self.handles[7] = 7, second.value
            case "cuMemMap":
                assert (first.value, second.value) == (START + sum(self.mapped.values()), self.handles[fourth.value])
                self.mapped[first.value] = second.value
            case "cuMemRelease":
                del self.handles[first.value]
            case "cuMemSetAccess":
                self.usable.add(first.value)
            case "cuMemUnmap":
                assert self.mapped.pop(first.value) == second.value
                self.usable.remove(first.value)
        return None


def test_a_region_keeps_its_addresses_and_gives_all_its_memory_back(monkeypatch):
    monkeypatch.setattr(region, "_bytes_at", lambda address, size, gpu: range(address, address + size))
    driver = Driver(6 << 30)
    ours = region.Region(driver, 0, 8 << 30)
    taken = [ours.take(size) for size in (100, 5 << 30, *[1_000_001] * 100)]
    assert all(each.start % 512 == 0 and each.start >= last.stop for last, each in pairwise(taken))
    assert START + sum(driver.mapped.values()) >= taken[-1].stop and len(driver.mapped) < 8
    ours.release()
    assert not (driver.mapped or driver.handles)
    driver.room = 1 << 30
    with pytest.raises(LaunchError, match="have the trainer free its own"):
        ours.resume()
    driver.room = 6 << 30
    assert ours.resume() == range(START, taken[-1].stop) and driver.usable == {START}
