"""A child of the router that is one rank of a trainer's process group, and writes what is broadcast to a file.

It is a process because the router has no torch, and because only a kill ends a collective that hangs.
"""

import math
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.distributed_c10d import _new_process_group_helper

from disagg.weights.orders import Join, Probe, Receive, Report

_FOR_EVER = timedelta(days=7)  # the router keeps the deadlines


class Receiver:
    def __init__(self, join: Join, gpu: int, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress
        self._device = torch.device("cpu")
        if join.backend == "nccl":
            if not (distributed.is_nccl_available() and torch.cuda.is_available()):
                raise RuntimeError("the router's host has no GPU with NCCL; use the backend gloo, or update from disk")
            os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # both ends must agree, and trainers follow SGLang's
            self._device = torch.device("cuda", gpu if torch.cuda.device_count() > 1 else 0)
            torch.cuda.set_device(self._device)
        self._store = TCPStore(join.address, join.port, join.world_size, False, _FOR_EVER)
        # Trainers make a second world with this helper, which decides the keys that the ranks meet under.
        store, name = PrefixStore(join.name, self._store), join.name
        make: Any = _new_process_group_helper
        backend = distributed.Backend(join.backend)
        self._group, _ = make(join.world_size, join.rank, [], backend, store, group_name=name, timeout=_FOR_EVER)

    def probe(self) -> Report:
        self._store.num_keys()  # a thread of the trainer's process answers
        return Report()

    def receive(self, order: Receive) -> Report:
        """Takes every broadcast even if it can keep none, since the trainer waits until all are taken."""
        dtypes = [getattr(torch, tensor.dtype, None) for tensor in order.tensors]
        for tensor, dtype in zip(order.tensors, dtypes, strict=True):
            if not isinstance(dtype, torch.dtype):
                return Report(error=f"torch has no dtype {tensor.dtype[:40]}")
        error = ""
        for tensor, data in zip(order.tensors, self._broadcasts(order, dtypes), strict=True):
            if order.path and tensor.name in order.offsets and not error:
                try:
                    with open(order.path, "r+b") as file:
                        file.seek(order.offsets[tensor.name])
                        file.write(data.numpy().data)
                except OSError as problem:
                    error = f"cannot stage {tensor.name}: {problem}"
            self._on_progress()
        torch.cuda.empty_cache()  # the GPU is a worker's too
        return Report(error=error)

    def _broadcasts(self, order: Receive, dtypes: list[Any]) -> Iterator[Tensor]:
        """Each tensor's bytes on the host, valid until the next is asked for."""
        sizes = [math.prod(tensor.shape) * dtype.itemsize for tensor, dtype in zip(order.tensors, dtypes, strict=True)]
        room = sum(sizes) if order.flattened else max(sizes, default=0)
        buffer = torch.empty(room, dtype=torch.uint8, device=self._device)
        if order.flattened and sizes:
            self._group.broadcast(buffer, 0).wait()
            yield from buffer.cpu().split(sizes)
            return
        for size, dtype in zip(sizes, dtypes, strict=True):
            self._group.broadcast(buffer[:size].view(dtype), 0).wait()
            yield buffer[:size].cpu()


def serve(gpu: int, router: socket.socket) -> None:
    def say(report: Report) -> None:
        router.sendall(msgspec.json.encode(report) + b"\n")

    torch.set_num_threads(1)
    if "NCCL_DEBUG" not in os.environ:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo's greetings
    lines = router.makefile("rb")
    try:
        say(Report(done=False))  # torch is imported, so from here on it is the trainer that takes the time
        receiver = Receiver(msgspec.json.decode(next(lines), type=Join), gpu, lambda: say(Report(done=False)))
        say(Report())
        for line in lines:
            order = msgspec.json.decode(line, type=Receive | Probe)
            say(receiver.probe() if isinstance(order, Probe) else receiver.receive(order))
    except Exception as error:  # torch's errors have no common base
        say(Report(error=str(error).partition("\n")[0][:400] or type(error).__name__, fatal=True))
    os._exit(1)  # a broken group's destructor may hang
