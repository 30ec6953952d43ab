"""Whether time and memory grow faster than the arithmetic does, from a usual load to one of ten times the size.

python -m benchmarks.scale

Other flags go to `baton serve`. Each load gets a new fleet, since a KV pool keeps the memory that it has touched.
"""

import random
import time
from dataclasses import dataclass

from benchmarks.memory import fleet_memory, kv_bytes, sampled_memory
from benchmarks.rounds import header, row
from benchmarks.servers import Server, baton, parser_for, serving
from benchmarks.streams import GREEDY, stream_all
from engine.families.config import load_config
from engine.parts.spec import ModelSpec
from engine.weights.files import model_folder


@dataclass(frozen=True)
class Load:
    streams: int
    prompt: int
    output: int

    def __str__(self) -> str:
        return f"{self.streams} x ({self.prompt} in, {self.output} out)"

    def flops(self, config: ModelSpec) -> float:
        """The last token of a reply is never an input."""
        tokens, weights = self.prompt + self.output - 1, [each for part in config.parts for each in part.weights()]
        matrices = sum(each.numbers * each.use for each in weights if each.is_matrix)
        attention = sum(part.cache.products for part in config.parts) * tokens * (tokens + 1) / 2
        head = self.output * config.hidden_size * config.vocab_size
        return 2 * self.streams * (tokens * matrices + attention + head)

    @property
    def kv_tokens(self) -> int:
        """Both workers hold the prompt."""
        return self.streams * (2 * self.prompt + self.output)


PAIRS = [(Load(1, 800, 1), Load(1, 8000, 1)), (Load(16, 64, 32), Load(160, 64, 32))]
FIGURES = "GFLOP", "Seconds", "Host CPU, s", "KV, MB", "Added memory, MB"
WARM_UP = Load(1, 600, 2)  # touches the activation buffers, whose size no load changes


def run(server: Server, load: Load, vocab_size: int) -> None:
    prompts = [[random.randrange(100, vocab_size) for _ in range(load.prompt)] for _ in range(load.streams)]
    stream_all(server, [GREEDY | {"prompt": each, "max_tokens": load.output} for each in prompts])


def host_seconds(server: Server) -> float:
    """CPU time of the router's and the workers' loops, which are their main threads."""
    threads = [(process.pid, thread) for process in server.processes() for thread in process.threads()]
    return sum(thread.user_time + thread.system_time for pid, thread in threads if thread.id == pid)


def measure(model: str, flags: list[str], config: ModelSpec, load: Load, rounds: int) -> list[float]:
    """The time is the best round's. Memory is what the first adds at its peak."""
    with serving(baton(model, *flags)) as server:
        run(server, WARM_UP, config.vocab_size)
        before, host_before, times, peaks = fleet_memory(), host_seconds(server), [], []
        for _ in range(rounds):
            with sampled_memory(every=0.5) as samples:
                started = time.perf_counter()
                run(server, load, config.vocab_size)
                times.append(time.perf_counter() - started)
            peaks.append(max([*samples, fleet_memory()]))
        host = (host_seconds(server) - host_before) / rounds
    return [
        load.flops(config) / 1e9,
        min(times),
        host,
        kv_bytes(model, load.kv_tokens) / 1e6,
        (peaks[0] - before) / 1e6,
    ]


def main() -> None:
    options, flags = parser_for(__doc__).parse_known_args()
    config = load_config(model_folder(options.model_path))
    header("Load", *FIGURES)
    for usual, large in PAIRS:
        rows = []
        for load, rounds in ((usual, 3), (large, 1)):
            rows.append(measure(options.model_path, flags, config, load, rounds))
            row(load, *(f"{figure:.2f}" for figure in rows[-1]))
        row("Growth", *(f"{after / before:.1f}×" for before, after in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
