"""Graphs: kernels read their sizes from device memory, so one recording serves every batch."""

from collections.abc import Callable

from engine.device.interface import Device

Launch = Callable[[], object]


def replayable(device: Device, launch: Launch, graphs: bool) -> Launch:
    """`launch` as a graph, or as it is if graphs are off."""
    return device.capture(launch) if graphs else launch
