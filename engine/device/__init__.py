"""Devices: kernels, streams, events and graphs behind one interface."""

import logging

import torch

from engine.device.cpu import CpuDevice
from engine.device.cpu.library import NotBuiltError
from engine.device.interface import Device
from engine.device.reference import ReferenceDevice
from engine.errors import LaunchError
from engine.settings import Settings

log = logging.getLogger(__name__)


def open_device(settings: Settings) -> Device:
    # torch's own pool would spin beside ours, and its sums change with its size.
    torch.set_num_threads(1)
    dtype = torch.bfloat16 if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if settings.device == "reference":
        return ReferenceDevice(dtype)
    if dtype != torch.bfloat16:
        problem = f"the cpu device has no {settings.dtype}: use --dtype bfloat16 or --device reference"
    else:
        try:
            return CpuDevice(settings.threads)
        except NotBuiltError as error:
            problem = str(error)
    if settings.device == "cpu":
        raise LaunchError(problem)
    log.warning("using the slow reference device, because %s", problem)
    return ReferenceDevice(dtype)
