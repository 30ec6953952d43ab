"""The receiver's nccl branch, with torch.cuda and the process group mocked. It says nothing about real NCCL."""

import os
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec, patch

import pytest
import torch

from disagg.weights import receiver
from disagg.weights.orders import Incoming, Join, Receive, Report

JOIN, CUMEM = Join("trainer", "127.0.0.1", 1, 1, 2, "nccl"), "NCCL_CUMEM_ENABLE"  # no socket is opened


@pytest.fixture
def host():
    """It has two GPUs. Its calls are in one list, and `cumem` is what NCCL would have read."""
    host = Mock(**{"cuda.device_count.return_value": 2})
    host.empty.side_effect = lambda size, dtype, device: torch.empty(size, dtype=dtype)
    host.group.broadcast.side_effect = lambda tensor, root: Mock(wait=lambda: tensor.view(torch.uint8).fill_(7))

    def make(*_, **__):
        host.cumem = os.environ.get(CUMEM)
        return host.group, None

    with (
        patch.dict(os.environ),
        patch.object(torch.distributed, "is_nccl_available", return_value=True),
        patch.multiple(
            receiver,
            torch=SimpleNamespace(**vars(torch) | {"cuda": host.cuda, "empty": host.empty}),
            TCPStore=Mock(),
            PrefixStore=Mock(),
            _new_process_group_helper=create_autospec(receiver._new_process_group_helper, side_effect=make),
        ),
    ):
        os.environ.pop(CUMEM, None)
        yield host


def test_cumem_is_off_by_default(host):
    receiver.Receiver(JOIN, 0, Mock())
    assert host.cumem == "0"


def test_cumem_keeps_a_value_that_is_set(host):
    os.environ[CUMEM] = "1"
    receiver.Receiver(JOIN, 0, Mock())
    assert host.cumem == "1"


@pytest.mark.parametrize(("visible", "used"), [(1, 0), (2, 1)])
def test_the_gpu_asked_for_is_used_unless_only_one_is_visible(host, visible, used):
    host.cuda.device_count.return_value = visible
    receiver.Receiver(JOIN, 1, Mock()).receive(Receive([], False, None, {}))
    host.cuda.set_device.assert_called_once_with(torch.device("cuda", used))
    assert host.empty.call_args.kwargs["device"] == torch.device("cuda", used)


@pytest.mark.parametrize(("flattened", "broadcasts"), [(False, 2), (True, 1)])
def test_the_cache_is_emptied_after_a_bucket(host, tmp_path, flattened, broadcasts):
    (path := tmp_path / "staged").touch()
    tensors = [Incoming("a", "bfloat16", (2, 3)), Incoming("b", "float32", (2,))]
    joined = receiver.Receiver(JOIN, 0, Mock())
    host.reset_mock()
    assert joined.receive(Receive(tensors, flattened, str(path), {"a": 0, "b": 12})) == Report()
    assert [name for name, *_ in host.mock_calls] == ["empty", *["group.broadcast"] * broadcasts, "cuda.empty_cache"]
    assert path.read_bytes() == b"\7" * 20
