"""Devices: kernels, streams, events and graphs behind one interface."""

import logging
import os
from importlib.util import find_spec

import torch

from engine.device.cpu import CpuDevice
from engine.device.cpu.library import NotBuiltError
from engine.device.interface import Device
from engine.device.reference import ReferenceDevice
from engine.errors import LaunchError
from engine.machine.shared_files import SharedFiles
from engine.settings import ComputeSettings, ParallelSettings

log = logging.getLogger(__name__)

_ONE_RANK = ParallelSettings()


def open_device(settings: ComputeSettings, parallel: ParallelSettings = _ONE_RANK) -> Device:
    device = _open(settings, parallel)
    device.quantization = None if device.quantized else settings.quantization
    log.debug("computing on %s", device.description)
    return device


def _open(settings: ComputeSettings, parallel: ParallelSettings) -> Device:
    # torch's own pool would spin beside ours, and its sums change with its size.
    torch.set_num_threads(1)
    dtype = torch.bfloat16 if settings.dtype == "auto" else getattr(torch, settings.dtype)
    quantized = settings.quantization == "int8"
    if settings.device == "reference":
        return ReferenceDevice(dtype, quantized)
    if settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available()):
        return _open_cuda(settings, parallel, dtype)
    if dtype != torch.bfloat16:
        problem = f"the cpu device has no {settings.dtype}: use --dtype bfloat16 or --device reference"
    else:
        try:
            files = None if settings.disable_weight_sharing else SharedFiles()
            return CpuDevice(settings.threads, quantized=quantized, files=files)
        except NotBuiltError as error:
            problem = str(error)
    if settings.device == "cpu":
        raise LaunchError(problem)
    log.warning("using the slow reference device, because %s", problem)
    return ReferenceDevice(dtype, quantized)


def _open_cuda(settings: ComputeSettings, parallel: ParallelSettings, dtype: torch.dtype) -> Device:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or torch.cuda.is_available()):
        why = "it sees none; check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "it is a CPU build"
        raise LaunchError(f"--device cuda needs an NVIDIA GPU that torch can use, but {why}")
    if not find_spec("triton"):
        raise LaunchError("the cuda device needs triton: pip install 'baton-serve[cuda]', or use --device cpu")
    from engine.device.cuda import open_cuda  # only now, since importing triton takes time

    return open_cuda(settings, parallel, dtype, interpreted)
