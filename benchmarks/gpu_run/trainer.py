"""The tests' trainer, on a GPU of its own if there is one, in a process that makes one update."""

import faulthandler
import os
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import distributed
from torch._C._distributed_c10d import HashStore

from benchmarks.gpu_run.stage import Stage
from engine.process.child import Child, stop
from tests.disagg.weights.trainer import SECONDS, Trainer, split

_GROUP, _BUCKETS = "trainer", 3
_GPU = "cuda:1"  # the router joins on --base-gpu-id, which is 0, and NCCL refuses two ranks on one GPU


def choose_backend(stage: Stage) -> str:
    if not stage.rehearses and torch.cuda.device_count() >= 2:
        return "nccl"
    stage.add("not run", {"back end": "nccl", "why": "it needs two GPUs, so the trainer broadcasts through gloo"})
    return "gloo"


def broadcast(url: str, tensors: Path, backend: str, load_format: str | None) -> None:
    """Only a kill ends a collective that hangs, so the trainer is a process."""
    child = Child("trainer", f"{__name__}:update", url, str(tensors), backend, load_format)
    try:
        assert child.has_ended(within=SECONDS), f"the trainer hung for {SECONDS} s; the log shows where"
        assert child.news.get("code") == 0, f"{child.traceback}the trainer failed: {child.cause}"
    finally:
        stop([child])


def update(url: str, path: str, backend: str, load_format: str | None) -> None:
    faulthandler.dump_traceback_later(SECONDS - 10)
    if backend == "nccl":
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as slime and miles do, and the ranks must agree on it
        torch.cuda.set_device(_GPU)
    tensors, trainer = load_file(path, _GPU if backend == "nccl" else "cpu"), Trainer(url)
    distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)  # the training world
    trainer.join(_GROUP, backend=backend)
    trainer.post("/begin_weight_update")
    for names in split(list(tensors), _BUCKETS):
        status, reply = trainer.broadcast({name: tensors[name] for name in names}, _GROUP, load_format=load_format)
        assert status == 200 and reply["success"], reply
    trainer.post("/end_weight_update")
    trainer.leave(_GROUP)
