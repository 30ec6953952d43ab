"""How a rank divides its memory. A host's engine is real, and a GPU's has real shapes and runs no kernel."""

import random
from bisect import bisect_left
from itertools import count

from benchmarks.random_model import DEEPSEEK_V32, LLAMA_8B
from engine.errors import LaunchError
from engine.limits import GIB
from engine.lora.file import AdapterError
from engine.request import SamplingParams
from engine.settings import Settings
from engine.weights.checkpoint import Checkpoint
from tests.adapters import opened, plain_adapter, with_adapters
from tests.checkpoints import tiny_family
from tests.engine.device.cuda.hollow import Hollow, hollow_executor, sized
from tests.engines import generate, running
from tests.limits.case import WORKS, Case
from tests.limits.scheduling import ENGINE_MEBIBYTES, bound, gpu_defaults

_HOST = 16 << 20  # so small that the tiny model's requests could fill it, and its adapters their slots
_WINDOW = 512


def _on_host(rigs, memory=_HOST, **settings):
    return running(rigs.tiny, max_total_tokens=None, host_memory=memory / GIB, **settings)


def _pool_bytes(rigs, memory=_HOST):
    with _on_host(rigs, memory) as engine:
        return engine.executor.space.kv.pages.nbytes


def host_fraction(rigs, limit):
    """The pool's part of any further memory."""
    small, large = _pool_bytes(rigs), _pool_bytes(rigs, 2 * _HOST)
    assert small + 2 * Checkpoint(rigs.tiny).numbers < limit * _HOST
    return round((large - small) / _HOST, 3)


def gpu_fraction(*_):
    sized(runtime := Hollow(), LLAMA_8B, 80 * GIB, mem_fraction_static=gpu_defaults().cache.mem_fraction_static)
    return round(runtime.reserved / (80 * GIB), 4)


def _slots(words, whole, **settings):
    """Adapters grow until one is refused. The last that loads must serve, and nearly fill its slot."""

    def trial(rigs, limit):
        room = limit * whole(rigs)
        with _on_host(rigs, max_lora_rank=1024, **settings) as engine:
            for rank in count(16, 16):
                try:
                    id = opened(engine, plain_adapter(rigs.tiny, rigs.folder / "growing", rank=rank))
                except AdapterError as error:
                    refusal = str(error)
                    break
            generate(engine, with_adapters([([5], SamplingParams(2))], [id]))
            factors = engine.executor.slots.memory.factors
        assert factors[0].count_nonzero() > factors.shape[1] / 2
        return WORKS if 0.999 < factors.nbytes / room < 1.001 else f"slots take {factors.nbytes} of {room}", refusal

    return Case(words, "a small host", "own", trial, "memory allows .* lower --max-loras-per-batch", ENGINE_MEBIBYTES)


def _left_free(_):
    return _HOST * (1 - Settings().cache.mem_fraction_static)


def shortest_gpu_pool(_, limit):
    """With the least memory that launches, and with a byte less."""

    def launch(memory):
        try:
            tokens = sized(Hollow(), LLAMA_8B, memory, page_size=1, mem_fraction_static=0.5)[2].pages
        except LaunchError as error:
            return str(error)
        return WORKS if tokens >= limit else f"it has launched with {tokens}"

    least = bisect_left(range(64 * GIB), True, key=lambda memory: launch(memory) == WORKS)
    return launch(least), launch(least - 1)


def latent_scratch(_, limit):
    """All that kernels have taken for their partial sums and the ranks of positions, outgrown buffers too."""
    shape = DEEPSEEK_V32 | {"num_hidden_layers": 2, "vocab_size": 1024, "max_position_embeddings": 1 << 17}
    buffers = hollow_executor(Hollow(), shape, max_total_tokens=1 << 18).device.scratch._buffers
    taken = sum(
        each.nbytes for (name, _), own in buffers.items() if name in ("attention parts", "ranks") for each in own
    )
    return -(-taken >> 20) << 20


def _stops(words, family, unit=1, **config):
    """Branches at the second stop and just before it. The pool is too small to keep all that a window passes."""

    def measure(rigs, limit):
        prompt = random.Random(0).choices(range(256), k=3 * (period := limit * unit))
        model = tiny_family(rigs.folder / "stops", family, max_position_embeddings=4 * period, **config)

        def reused(shared):
            with running(model, max_rolling_pages=period // 16, max_total_tokens=4 * period) as engine:
                generate(engine, [(prompt, SamplingParams(1))])
                return generate(engine, [([*prompt[:shared], 257], SamplingParams(1))])[0].stats.cached_tokens

        return (reused(2 * period) - reused(2 * period - 1)) / unit

    return bound(words, family, measure)


CASES = [
    bound("On a GPU the default is 0.9. Default: `#`", "--mem-fraction-static", host_fraction),
    bound("`--mem-fraction-static` (# on a GPU)", "sizes", gpu_fraction),
    _slots("# of what the KV pool would get", _pool_bytes, enable_lora=True),
    _slots("# of the memory that `--mem-fraction-static` leaves free", _left_free),
    Case("would hold fewer than # tokens stops", "sizes", "own", shortest_gpu_pool, "needs #.* This fits: --mem-"),
    bound("up to # of scratch for latent attention", "untouched buffers", latent_scratch, 8192),
    _stops("cached only every # tokens", "qwen3.5"),
    _stops("cached only every # tokens", "gemma3"),
    _stops("or every # window", "gemma3", _WINDOW, sliding_window=_WINDOW),
]
