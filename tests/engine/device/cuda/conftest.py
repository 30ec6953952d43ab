from contextlib import closing
from importlib.util import find_spec

import pytest
import torch
from torch import Tensor

from engine.device import open_device
from engine.device.low_rank import LowRank, Segment
from engine.device.reference import ReferenceDevice
from engine.settings import ComputeSettings
from tests.engine.device.cuda.target import DTYPES
from tests.engine.device.support import finish

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]  # it is published for Linux alone


class FromHost:
    """The cuda device for tests that make their buffers on the host: each kernel's are copied in and out again."""

    def __init__(self, device):
        self.device, self.dtype, self.forward_stream = device, device.dtype, device.forward_stream
        self.pack, self.expect, self.input_dtype = device.pack, device.expect, device.input_dtype
        self.lay_out_factors = device.lay_out_factors

    def __getattr__(self, kernel):
        def launch(*args, **kwargs):
            mirrors = {}
            getattr(self.device, kernel)(*self._moved(args, mirrors), **self._moved(kwargs, mirrors))
            for host, mirror in mirrors.values():
                self.forward_stream.copy(host, mirror)
            finish(self.device)

        return launch

    def _moved(self, value, mirrors):
        if isinstance(value, Tensor) and value.is_cpu:
            storage = value.untyped_storage()
            if storage.data_ptr() not in mirrors:
                host = torch.empty(0, dtype=value.dtype).set_(storage)
                mirrors[storage.data_ptr()] = host, self.device.zeros(host.shape, host.dtype)
                self.forward_stream.copy(mirrors[storage.data_ptr()][1], host)
            return mirrors[storage.data_ptr()][1].as_strided(value.shape, value.stride(), value.storage_offset())
        if isinstance(value, tuple) and not isinstance(value, Segment):
            return tuple(self._moved(each, mirrors) for each in value)
        if isinstance(value, dict):
            return {key: self._moved(each, mirrors) for key, each in value.items()}
        if type(value).__module__ == "engine.device.buffers" or isinstance(value, LowRank):
            copy = object.__new__(type(value))
            vars(copy).update(self._moved(vars(value), mirrors))
            return copy
        return value


def _open(dtype):
    return closing(open_device(ComputeSettings(device="cuda", dtype=dtype)))


@pytest.fixture(params=DTYPES)
def cuda(request):
    with _open(request.param) as device:
        yield FromHost(device)


@pytest.fixture
def any_cuda():
    """For kernels that touch neither weights nor pages, and so are the same in every dtype."""
    with _open(DTYPES[0]) as device:
        yield FromHost(device)


@pytest.fixture
def twin(cuda):
    """The reference device, in the dtype of `cuda`."""
    with closing(ReferenceDevice(cuda.dtype)) as device:
        yield device


@pytest.fixture
def any_twin(any_cuda):
    with closing(ReferenceDevice(any_cuda.dtype)) as device:
        yield device
