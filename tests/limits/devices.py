"""The limits on what a device runs: which GPUs, which models, how small a number, and for how long in the GPU run."""

from contextlib import closing
from unittest.mock import Mock, patch

import psutil
import pytest
import torch

from benchmarks.gpu_run import __main__ as gpu_run
from engine.device.cpu import CpuDevice
from engine.device.cpu.library import available_tiers
from engine.device.cuda import gpu
from engine.errors import LaunchError
from engine.request import SamplingParams
from tests.benchmarks.test_gpu_run import run
from tests.checkpoints import tiny_family
from tests.engine.device.cuda.pretend import pretend_gpu
from tests.engine.device.support import count_of, finish
from tests.engines import replies_of
from tests.limits.case import WORKS, Case, around
from tests.limits.scheduling import ENGINE_MEBIBYTES


def capability(_, number):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TRITON_INTERPRET", "1")  # which a pretend GPU removes
        pretend_gpu(monkeypatch, 64 << 20)
        properties = gpu.torch.cuda.get_device_properties(0)
        properties.major, properties.minor = divmod(round(10 * number), 10)
        try:
            return WORKS if (name := gpu.Gpu(0).name).startswith(f"sm{10 * number:g}/") else name
        except LaunchError as error:
            return str(error)


def least_factor(tier, small):
    """The power of two, and the bf16 before it, with either sign. The other factor brings the product near 1."""

    def attempt(device, value):
        factors = {"weights": torch.full((2, 1), 2.0**55), "activations": torch.full((2, 1), 2.0**55)}
        factors[small] = torch.tensor([[value], [-value]])
        weights, x = (torch.nn.functional.pad(each, (0, 31)) for each in factors.values())
        device.linear(out := torch.ones(2, 2), x, device.pack(weights), count_of(2))
        finish(device)
        return WORKS if torch.equal(out, x @ weights.T) else f"it gives {out.abs().unique().tolist()}"

    def trial(rigs, exponent):
        with closing(CpuDevice(1, tier, rigs.folder / "busy flags")) as device:
            return attempt(device, 2.0**exponent), attempt(device, 2.0**exponent * (1 - 2**-8))

    return Case("A factor below 2^# counts as 0", f"{small}, {tier}", "own", trial, r"gives \[0.0\]", ENGINE_MEBIBYTES)


def attention_layers(rigs, count):
    kinds = ["attention"] * count + ["mamba"] * (3 - count)
    model = tiny_family(rigs.folder / f"{count} with attention", "granite 4 h", layer_types=kinds)
    try:
        (reply,) = replies_of(model, [([5], SamplingParams(3))])
    except LaunchError as error:
        return str(error)
    return WORKS if len(reply.ids) == 3 else str(reply.finish)


def stage(rigs, seconds):
    """The run has no flag for time. Its stage's process is a mock, which would end after so long."""

    def wait(timeout):
        if timeout < seconds:
            raise psutil.TimeoutExpired(timeout)
        return 0

    process, out = Mock(wait=wait, children=lambda recursive: []), rigs.folder / f"stage of {seconds} s"
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        patch.multiple(psutil, Popen=Mock(return_value=process), wait_procs=lambda family, _: (family, [])),
        patch.object(gpu_run, "unpack"),
    ):
        failed = run(monkeypatch, out, "--stages", "kernels")
    if not failed:
        return WORKS
    process.terminate.assert_called_once()
    return gpu_run.read(out / "report.json")["stages"]["kernels"]["status"]


CASES = [
    Case("compute capability # or later", "a pretend GPU", "own", around(capability, -0.5), "below .* #"),
    *(least_factor(tier, small) for tier in available_tiers() for small in ("weights", "activations")),
    Case(
        "at least # layer of attention",
        "a hybrid",
        "own",
        around(attention_layers, -1),
        "no layer with attention",
        ENGINE_MEBIBYTES,
    ),
    Case("Each stage has a log and #", "a mock of its process", "own", around(stage, 0.01), "^timed out$"),
]
