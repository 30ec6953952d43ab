"""Engines of real models' shapes that take no memory: their buffers are never touched, and no kernel runs."""

from functools import partial
from types import SimpleNamespace

import torch

from engine.cache.workspace import Workspace
from engine.device.cuda import CudaDevice
from engine.device.cuda.interpreter import Interpreter
from engine.execute.executor import DeviceExecutor
from engine.families.config import parse_config
from engine.layers.decoder import Decoder
from engine.limits import GPU_DEFAULTS
from engine.lora.adapters import Adapters
from engine.lora.deltas import Deltas
from engine.lora.slots import Slots
from engine.parts.cache_layout import cache_layout
from engine.settings import Settings
from engine.sizing import size_rank
from engine.spec.drafter import DrafterSource
from engine.weights.checkpoint import Checkpoint
from engine.weights.loader import Loader
from engine.weights.sharding import Sharding, Split

# Processors, and shared memory for a program.
GPUS = {80: (108, 163 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10)}


class Hollow(Interpreter):
    def __init__(self, capability=90):
        super().__init__()
        self.close()
        self.capability, (self.processors, self.most_shared_memory) = capability, GPUS[capability]
        self.shared_memory = self.most_shared_memory - (3 << 10)
        self.allocated = self.reserved = 0
        self.graphs = []
        done = SimpleNamespace(wait=lambda timeout=None: True)
        idle = SimpleNamespace(copy=_nothing, prepare_copies=lambda pairs: _nothing, record=lambda: done)
        self.streams = idle, idle, idle

    def reserve(self, size):
        self.reserved = size

    def zeros(self, shape, dtype):
        tensor = super().zeros(shape, dtype)
        self.allocated += tensor.nbytes
        return tensor

    def fill(self, target, source):
        pass

    def run(self, launches):
        self.load(launches)

    def graph(self, launches):
        self.graphs.append(launches)
        return super().graph(launches)


def _nothing(*arguments):
    pass


def sized(runtime, shape, memory=80 << 30, sharers=1, source=None, **settings):
    """The settings, loader and limits of a worker's first rank, with a GPU's defaults."""
    settings, config = Settings.of(**GPU_DEFAULTS | settings), parse_config(shape, shape["architectures"][0])
    device, split, source = (
        CudaDevice(runtime, torch.bfloat16),
        Split(0, settings.parallel.group_size),
        source or DrafterSource(),
    )
    device.own_memory = memory, sharers
    peers = SimpleNamespace(rank=0) if split.ranks > 1 else None
    sharding = Sharding(peers, attention=Split() if settings.parallel.pools_tokens else split, mlp=split)
    zero = torch.zeros((), dtype=torch.bfloat16)
    checkpoint = Checkpoint([(name, size, partial(zero.expand, size)) for name, size in config.shapes.items()])
    checkpoint.keeps_digests = False
    loader = Loader(device, checkpoint, config, sharding)
    return settings, loader, size_rank(settings, loader, source, cache_layout(config, sharding.attention.ranks), None)


def hollow_executor(runtime, shape, source=None, **settings):
    source = source or DrafterSource()
    settings, loader, limits = sized(runtime, shape, source=source, **{"max_total_tokens": 8192} | settings)
    layout = cache_layout(loader.config, loader.sharding.attention.ranks)
    space, adapters = Workspace(loader.device, limits, layout), Adapters(loader, limits, None)
    target = Decoder(space, loader.decoder(), is_target=True, deltas=Deltas(Slots(space, loader, adapters)))
    executor = DeviceExecutor(target, source.load(target), settings.compute, settings.speculation)
    loader.device.connect(None, 0, settings.parallel.group_size)
    return executor
