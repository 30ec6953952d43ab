"""A pretend GPU, so that engine/device/cuda/gpu.py and the code around it can run without one.

It has the signatures of torch's classes and three of a GPU's rules: the host cannot touch device memory, only pinned
memory is copied to or from it, and a capture runs nothing. It says nothing about what real CUDA does.
"""

import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import torch
import triton

from engine.device.cuda import gpu
from engine.device.cuda.interpreter import Interpreter
from engine.device.cuda.runtime import KernelLaunch


class Pinned(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if OnGpu in types:
            return OnGpu.__torch_function__(function, types, args, kwargs)
        return super().__torch_function__(function, types, args, kwargs)


class OnGpu(torch.Tensor):
    is_cpu = False
    reachable = False  # inside a stream
    copies = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in ("numpy", "tolist", "item", "__int__", "__index__", "__bool__"), "the host read the GPU"
        assert cls.reachable or not name.endswith(("copy_", "setitem__")), "the GPU was written outside a stream"
        if name == "copy_" and (kwargs or {}).get("non_blocking"):
            assert all(isinstance(each, OnGpu | Pinned) for each in args), "a copy would have blocked the host"
            cls.copies += 1
        if name.startswith("index_"):
            assert cls.reachable and all(isinstance(each, OnGpu) for each in args if torch.is_tensor(each))
        result = super().__torch_function__(function, (cls,), args, kwargs)
        return args[0] if name == "copy_" else result


def pretend_gpu(monkeypatch, memory):
    """Gives the list of the graphs that get replayed."""
    interpreter, captures, replays = Interpreter(), [], []
    interpreter.close()
    compiled = MagicMock()
    real = SimpleNamespace(**{name: getattr(torch.cuda, name) for name in ("Event", "Stream", "CUDAGraph")})
    launch_kernel, zeros, empty = KernelLaunch.__call__, torch.zeros, torch.empty

    def new_event(enable_timing):
        event, made = create_autospec(real.Event, instance=True), time.monotonic()
        event.made, event.query.side_effect = made, lambda: event.query.call_count > 1 or event.synchronize.called
        event.elapsed_time.side_effect = lambda end: 1000 * (end.made - made)
        return event

    def new_graph():
        graph, kernels = create_autospec(real.CUDAGraph, instance=True), []
        graph.capture_begin.side_effect = lambda **options: captures.append(kernels)
        graph.capture_end.side_effect = captures.pop
        graph.replay.side_effect = lambda: (replays.append(graph), [kernel() for kernel in kernels])
        return graph

    def launch(kernel):
        assert OnGpu.reachable, "a kernel was launched outside a stream"
        flat = [each for argument in kernel.arguments for each in (argument if type(argument) is tuple else [argument])]
        assert all(isinstance(each, OnGpu) for each in flat if torch.is_tensor(each)), "a kernel got host memory"
        if captures:
            captures[-1].append(kernel)
        else:
            with torch._C.DisableTorchFunctionSubclass():
                interpreter.interpret(lambda: launch_kernel(kernel))

    @contextmanager
    def stream(native):
        OnGpu.reachable = True
        yield
        OnGpu.reachable = False

    properties = SimpleNamespace(name="pretend", major=9, minor=0, total_memory=memory, multi_processor_count=4)
    cuda = SimpleNamespace(Event=new_event, CUDAGraph=new_graph, stream=stream, set_device=lambda index: None)
    cuda.Stream = lambda place: create_autospec(real.Stream, instance=True)
    cuda.get_device_properties, cuda.device = lambda index: properties, nullcontext
    pretend = SimpleNamespace(**{**vars(torch), "cuda": cuda})
    pretend.zeros = lambda shape, dtype, device: zeros(shape, dtype=dtype).as_subclass(OnGpu)
    pretend.empty = lambda shape, dtype, pin_memory=False, device=None: empty(shape, dtype=dtype).as_subclass(
        Pinned if pin_memory else OnGpu
    )
    utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 99 << 10})
    monkeypatch.setattr(gpu, "torch", pretend)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=utils))
    monkeypatch.setattr(KernelLaunch, "__call__", launch)
    monkeypatch.setattr(KernelLaunch, "compile", lambda kernel: compiled)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.delenv("TRITON_INTERPRET")
    return replays
