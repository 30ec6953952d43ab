"""GPU addresses whose memory can be given back and taken again, so that recorded graphs stay valid.

torch cannot do that, so this calls the driver's virtual memory management.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from engine.errors import LaunchError

_PINNED, _ON_DEVICE, _READ_WRITE, _OUT_OF_MEMORY, _HAS_RDMA = 1, 1, 3, 2, 110  # from cuda.h
_ALIGNMENT = 512  # as torch's own tensors have
_GROWTH = 32 << 20  # at least, since experts are many and small


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", c_int * 2),
        ("windows_only", c_void_p),
        ("compression", ctypes.c_ubyte),
        ("for_rdma", ctypes.c_ubyte),
        ("unused", ctypes.c_ubyte * 6),
    )


class Region:
    """Tensors are cut from its start, and last as long as the process. The GPU's context must be current."""

    def __init__(self, driver: Any, gpu: int, most: int) -> None:
        """`driver` is libcuda. Raises LaunchError, as its methods do."""
        self._driver, self._gpu = driver, gpu
        device, has_rdma, granule, start = c_int(), c_int(), c_size_t(), c_uint64()
        self._call("cuDeviceGet", byref(device), gpu)
        self._call("cuDeviceGetAttribute", byref(has_rdma), _HAS_RDMA, device)
        self._properties = _Properties(type=_PINNED, location=(_ON_DEVICE, gpu), for_rdma=has_rdma.value)
        self._call("cuMemGetAllocationGranularity", byref(granule), byref(self._properties), 0)
        self._granule = granule.value
        size = c_size_t(_rounded(most + _GROWTH, self._granule))
        self._call("cuMemAddressReserve", byref(start), size, c_size_t(0), c_uint64(0), c_uint64(0))
        self._start, self._used = start.value, 0
        self._mappings: list[int] = []  # their sizes; each follows the one before

    def take(self, size: int) -> Tensor:
        """Bytes that hold anything."""
        offset = _rounded(self._used, _ALIGNMENT)
        if (lacking := offset + size - sum(self._mappings)) > 0:
            self._map(max(lacking, _GROWTH))
        self._used = offset + size
        return _bytes_at(self._start + offset, size, self._gpu)

    def release(self) -> None:
        """No queued work may touch it."""
        while self._mappings:
            size = self._mappings.pop()
            self._call("cuMemUnmap", c_uint64(self._start + sum(self._mappings)), c_size_t(size))

    def resume(self) -> Tensor:
        """After `release`. Gives all the bytes that were taken, which hold anything."""
        self._map(self._used)
        return _bytes_at(self._start, self._used, self._gpu)

    def _map(self, wanted: int) -> None:
        address, handle = c_uint64(self._start + sum(self._mappings)), c_uint64()
        size = c_size_t(_rounded(wanted, self._granule))
        self._call("cuMemCreate", byref(handle), size, byref(self._properties), c_uint64(0))
        try:
            self._call("cuMemMap", address, size, c_size_t(0), handle, c_uint64(0))
        finally:
            self._call("cuMemRelease", handle)  # so the memory goes with its mapping
        self._mappings.append(size.value)
        access = (c_int * 3)(_ON_DEVICE, self._gpu, _READ_WRITE)  # CUmemAccessDesc
        self._call("cuMemSetAccess", address, size, byref(access), c_size_t(1))

    def _call(self, function: str, *arguments: object) -> None:
        if (code := getattr(self._driver, function)(*arguments)) == _OUT_OF_MEMORY:
            advice = "have the trainer free its own first, or lower --mem-fraction-static"
            raise LaunchError(f"GPU {self._gpu} is out of memory: {advice}")
        if code:
            raise LaunchError(f"--enable-memory-saver cannot be used: {function} gave CUDA error {code}")


def _bytes_at(address: int, size: int, gpu: int) -> Tensor:
    array = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=torch.device("cuda", gpu))


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
