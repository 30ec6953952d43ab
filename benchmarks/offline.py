"""What the library and batch files cost, with a tiny random model, so that Baton's own work is most of the time.

speed   `LLM.generate` against `baton serve`, with the same settings and 1,000 new prompts in each round. Each gives
        16 tokens with their ids and logprobs, which must be equal. HTTP is used in two ways: one /generate request
        with every prompt, and a request for each, all at once. The three take turns to go first, after a round that
        warms them up. A ratio is the median over the rounds.
memory  `baton run-batch` on 10,000 and on 100,000 chat requests for one token: the peak resident memory of the
        command, and of its largest other process, which is its worker.
"""

import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from baton import LLM
from baton.bench.client import open_session
from baton.launch.network import raise_file_limit
from benchmarks.memory import resident_bytes
from benchmarks.rounds import header, ratio, row, take_turns
from benchmarks.servers import (
    BATON,
    baton,
    family_of,
    launched,
    parser_for,
)

Bits = list[tuple[list[int], list[float]]]
_SAMPLING: dict[str, Any] = {"temperature": 1.0, "ignore_eos": True}
_TOKENS = 16


async def _post_all(url: str, texts: list[Any], salt: str) -> Bits:
    sampling = _SAMPLING | {"max_new_tokens": _TOKENS, "sampling_seed": 1}
    async with open_session() as session:

        async def post(text: str | list[str]) -> list[Any]:
            body = {"text": text, "sampling_params": sampling, "return_logprob": True, "cache_salt": salt}
            async with session.post(f"{url}/generate", json=body, raise_for_status=True) as response:
                return await response.json() if isinstance(text, list) else [await response.json()]

        replies = [reply for each in await asyncio.gather(*map(post, texts)) for reply in each]
    return [(each["output_ids"], [row[0] for row in each["meta_info"]["output_token_logprobs"]]) for each in replies]


def speed(model: str, count: int, rounds: int) -> None:
    raise_file_limit()
    with launched(baton(model)) as ready, LLM(model, use_tqdm=False) as llm:
        url = ready().url

        def library(prompts: list[str]) -> Bits:
            replies = llm.generate(prompts, max_tokens=_TOKENS, seed=1, **_SAMPLING)
            return [(each.token_ids, each.logprobs) for each in replies]

        ways: dict[str, Callable[[list[str]], Bits]] = {
            "LLM.generate": library,
            "HTTP, one request": lambda prompts: asyncio.run(_post_all(url, [prompts], "one")),
            "HTTP, a request each": lambda prompts: asyncio.run(_post_all(url, prompts, "each")),
        }
        replies: dict[int, Bits] = {}

        def timed(name: str, turn: int) -> float:
            prompts, began = [f"{turn} {number}: once upon a time" for number in range(count)], time.perf_counter()
            bits, seconds = ways[name](prompts), time.perf_counter() - began
            if replies.setdefault(turn, bits) != bits:
                raise SystemExit("the replies differ")
            return seconds

        rounds_of = take_turns(ways, timed, rounds, warm_up=True)
    header("Way", "Prompts a second", "Of the library's time (range)")
    for name, times in rounds_of.items():
        row(name, f"{count / median(times):,.0f}", ratio(times, rounds_of["LLM.generate"]))


def memory(model: str, count: int, folder: Path) -> None:
    source, target = folder / f"in-{count}", folder / f"out-{count}"
    with source.open("w") as lines:
        for number in range(count):
            body = {"messages": [{"role": "user", "content": str(number)}], "max_tokens": 1}
            print(json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}), file=lines)
    flags = ["--model-path", model, "--prefill-workers", "0", "--threads", "1", "--max-total-tokens", "16384"]
    peaks, began = dict[int, int](), time.monotonic()
    with subprocess.Popen([*BATON, "run-batch", *flags, "-i", source, "-o", target]) as job:
        while job.poll() is None:
            for process in family_of(job.pid):
                peaks[process.pid] = resident_bytes(process.pid, at_peak=True) or peaks.get(process.pid, 0)
            time.sleep(0.2)
    with target.open() as rows:
        if job.returncode or sum(json.loads(row)["error"] is None for row in rows) != count:
            raise SystemExit("the job failed")
    own = peaks.pop(job.pid)
    print(f"{count:,} lines: {own / 2**20:.1f} MiB, worker {max(peaks.values()) / 2**20:.1f} MiB,", end=" ")
    print(f"{time.monotonic() - began:.0f} s", flush=True)


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--model-path", help="default: a tiny random Llama")
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not (model := given.model_path):
            from tests.checkpoints import tiny_model

            model = str(tiny_model(Path(folder, "tiny")))
        if given.what == "speed":
            speed(model, given.prompts, given.rounds)
        for count in given.lines if given.what == "memory" else ():
            memory(model, count, Path(folder))


if __name__ == "__main__":
    main()
