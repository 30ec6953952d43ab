"""What a KV store saves and what it costs. Other flags go to `baton serve`.

first-token  the time to a long prompt's first token: computed, and then from the store by a server that has restarted
decode       tokens/s with and without a store that takes every page, in alternating rounds

python -m benchmarks.kv_store first-token --model HuggingFaceTB/SmolLM2-1.7B-Instruct
python -m benchmarks.kv_store decode
"""

import os
import random
import secrets
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean, median, stdev

from benchmarks.rounds import header, row, take_turns
from benchmarks.servers import Server, baton, parser_for, serving, serving_all, wait_for
from benchmarks.streams import GREEDY, stream_all
from engine.machine.files import opened

TOKENS = {1: 64, 16: 32}  # in each reply, by the number of streams
_WRITTEN = "baton_kv_store_written_bytes_total"


def first_token(command: list[str], tokens: int, folder: Path | None) -> None:
    body = {
        "input_ids": random.Random(0).choices(range(100, 250), k=tokens + 1),
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "return_logprob": True,
        "cache_salt": secrets.token_hex(),
    }
    first: list[tuple[float, object]] = []

    def measure(server: Server, source: str) -> None:
        began = time.perf_counter()
        info = server.call("/generate", **body).json()["meta_info"]
        seconds = time.perf_counter() - began
        first.append((seconds, info["output_token_logprobs"]))
        if first[0][1] != first[-1][1]:
            raise SystemExit("the stored pages changed the reply")
        row(source, info["cached_tokens"], f"{seconds:.2f}", f"{first[0][0] / seconds:.1f}")

    header("Pages", "Tokens reused", "Seconds", "Times sooner")
    with serving(command) as server:
        measure(server, "Computed")
        _wait_for_writes(server)
    with serving(command) as server:
        measure(server, "From the store, after a restart")
        for path in folder.rglob("*.page") if folder else ():
            with opened(path) as descriptor:
                os.fsync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        if folder:
            server.call("/flush_cache")
            measure(server, "From the store, with its files out of the page cache")


def _wait_for_writes(server: Server) -> None:
    def has_settled() -> bool:
        before = server.counter(_WRITTEN)
        time.sleep(1)
        return server.counter(_WRITTEN) == before > 0

    wait_for(has_settled, "nothing was written to the store")


def decode(with_store: list[str], without: list[str], rounds: int) -> None:
    with serving_all(with_store, without) as (stored, plain):
        header("Streams", "Tokens/s with a store", "without", "Slower by (± standard error)", "MB written")
        for streams in TOKENS:
            written = stored.counter(_WRITTEN)
            on, off = take_turns((stored, plain), partial(_speed, streams), rounds, warm_up=True).values()
            losses = [100 * (1 - mine / theirs) for mine, theirs in zip(on, off, strict=True)]
            loss = f"{mean(losses):.1f}% ± {stdev(losses) / rounds**0.5:.1f}"
            megabytes = round((stored.counter(_WRITTEN) - written) / 1e6)
            row(streams, f"{median(on):.1f}", f"{median(off):.1f}", loss, megabytes)


def _speed(streams: int, server: Server, _: int) -> float:
    """Each stream is timed from its first token. It has its own salt, so none of its pages is in the store yet."""
    fixed = GREEDY | {"prompt": "Once upon a time", "max_tokens": TOKENS[streams] + 1}
    timings = stream_all(server, [fixed | {"cache_salt": secrets.token_hex()} for _ in range(streams)])
    return sum(each.decode_speed for each in timings)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("what", choices=["first-token", "decode"])
    parser.add_argument("--kv-store", help="Default: a temporary folder")
    parser.add_argument("--tokens", type=int, default=4000, help="in the stored prefix")
    parser.add_argument("--rounds", type=int, default=16)
    options, flags = parser.parse_known_args()
    if options.rounds < 2 or options.tokens < 1:
        parser.error("--rounds must be at least 2, and --tokens at least 1")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be in memory
        pool = ["--max-total-tokens", str(options.tokens + 1024)]
        without = baton(options.model_path, *pool, *flags)
        with_store = [*without, "--kv-store", options.kv_store or Path(folder).as_uri()]
        if options.what == "decode":
            decode(with_store, without, options.rounds)
        else:
            first_token(with_store, options.tokens, None if options.kv_store else Path(folder))


if __name__ == "__main__":
    main()
