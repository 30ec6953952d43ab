"""A hybrid's speed on the cpu device, and what running its recurrence in token order costs.

python -m benchmarks.recurrence [--lengths 800 8000]

One engine in this process serves a random checkpoint of Qwen3.5-0.8B's shape, one request at a time. "Limit" is the
share of the best speed that the machine's bandwidth and arithmetic allow, measured right after each request. The
recurrence's time is that of its kernel, with the convolution. The chunked form is transformers' own in torch, without
the convolution, on the same cores. "Share" is the recurrence's part of the time outside attention, which a change in
the machine's speed hardly moves.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from benchmarks.limits import Ceiling, measure_machine
from benchmarks.random_model import QWEN3_5_0_8B, write_random_model
from benchmarks.rounds import header, row
from benchmarks.servers import parser_for
from engine.assemble import Engine, assemble
from engine.machine.cores import usable_cores
from engine.parts.recurrence import Recurrence
from engine.parts.spec import ModelSpec
from engine.request import Request, SamplingParams
from engine.settings import Settings

STEPS, CHUNK, ROUNDS = 32, 512, 3


@dataclass(frozen=True)
class Phase:
    tokens: int
    seconds: float
    kernels: Counter[str]  # nanoseconds
    limit: float

    def __str__(self) -> str:
        recurrence, attention = (self.kernels[name] / 1e9 for name in ("recur", "attend"))
        each = (f"{seconds / self.tokens * 1e3:.3f}" for seconds in (recurrence, attention, self.seconds - attention))
        speed = f"{self.tokens / self.seconds:.1f} | {self.limit:.0%}"
        return f"{speed} | {recurrence / (self.seconds - attention):.1%} | {' | '.join(each)}"


def serve(engine: Engine, length: int) -> tuple[Phase, Phase]:
    """A new prompt, and the steps after its first token."""
    prompt, stream = random.choices(range(engine.config.vocab_size), k=length), engine.executor.device.forward_stream
    stream.take_kernel_times()
    engine.scheduler.add(Request("only", prompt, length, SamplingParams(1 + STEPS, temperature=0)))
    while engine.loop.step():
        engine.scheduler.take_outputs()
    kernels, ceiling = stream.take_kernel_times(), Ceiling(measure_machine(), engine.config, "bf16")
    print(ceiling.machine, file=sys.stderr)
    least = ceiling.prefill_seconds(1, length), ceiling.decode_seconds(1, length, STEPS)
    samples = [index for index, (name, _, _) in enumerate(kernels) if name == "sample"]
    first, last = samples[-1 - STEPS] + 1, samples[-1] + 1
    phases = []
    for tokens, own, least_seconds in zip((length, STEPS), (kernels[:first], kernels[first:last]), least, strict=True):
        times = Counter[str]()
        for name, start, end in own:
            times[name] += end - start
        seconds = (own[-1][2] - own[0][1]) / 1e9
        phases.append(Phase(tokens, seconds, times, least_seconds / seconds))
    return phases[0], phases[1]


def chunked_seconds(config: ModelSpec) -> float:
    """For each token of a chunk, in all the recurrent layers."""
    parts = [part for part in config.parts if isinstance(part, Recurrence)]
    shape, times = (1, CHUNK, parts[0].heads), []
    query, key, value = (torch.randn(*shape, size) for size in (parts[0].key_dim, parts[0].key_dim, parts[0].value_dim))
    gates = {"g": -torch.rand(shape) / 16, "beta": torch.rand(shape), "use_qk_l2norm_in_kernel": True}
    torch.set_num_threads(usable_cores())
    for _ in range(5 * ROUNDS):
        started = time.perf_counter()
        torch_chunk_gated_delta_rule(query, key, value, **gates, output_final_state=True)
        times.append(time.perf_counter() - started)
    return min(times) * len(parts) / CHUNK


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=[800, 8000], help="the first takes the median of 3 rounds"
    )
    lengths = parser.parse_args().lengths
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), QWEN3_5_0_8B)
        sizes = {
            "max_total_tokens": 2 * (max(lengths) + STEPS),
            "max_running_requests": 1,
            "chunked_prefill_size": CHUNK,
        }
        engine = assemble(Settings.of(model_path=folder, device="cpu", **sizes))
    with closing(engine):
        print(f"The chunked form takes {chunked_seconds(engine.config) * 1e3:.3f} ms a token.")
        header(
            "Load", "Tokens/s", "Limit", "Share", "The recurrence's ms a token", "Attention's", "All but attention's"
        )
        for length in lengths:
            rounds = [serve(engine, length) for _ in range(ROUNDS if length == lengths[0] else 1)]
            for title, phases in zip(("Prefill of", "Decode after"), zip(*rounds, strict=True), strict=True):
                middle = sorted(phases, key=lambda phase: phase.limit)[len(phases) // 2]
                row(f"{title} {length:,}", middle)


if __name__ == "__main__":
    main()
