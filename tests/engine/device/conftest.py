from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch

from engine.device.cpu import CpuDevice
from engine.device.cpu.library import available_tiers
from engine.device.interface import Device
from engine.device.reference import ReferenceDevice


@pytest.fixture(autouse=True)
def _seeded() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def open_kind(tmp_path: Path) -> Iterator[Callable[..., Device]]:
    """Opens "reference" or a tier. Each has busy flags of its own, so that it really uses the threads it is given."""
    opened: list[Device] = []

    def open_one(kind: str, threads: int = 2, quantized: bool = False) -> Device:
        busy_flags = tmp_path / f"flags-{len(opened)}"
        opened.append(
            ReferenceDevice(quantized=quantized)
            if kind == "reference"
            else CpuDevice(threads, kind, busy_flags, quantized)
        )
        return opened[-1]

    yield open_one
    for device in opened:
        device.close()


@pytest.fixture(params=available_tiers())
def tier(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(params=["reference", *available_tiers()])
def kind(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def cpu(open_kind: Callable[..., Device], tier: str) -> Device:
    return open_kind(tier)


@pytest.fixture
def reference(open_kind: Callable[..., Device]) -> Device:
    return open_kind("reference")
