"""What sampling masks cost: 16 requests at once to /generate, with and without them, in alternating rounds.

python -m benchmarks.masks [--top-k 50] [--top-p 1] [--stream] [flags for baton serve]
"""

import argparse
import asyncio
import json
import random
import time
from functools import partial
from statistics import median
from typing import Any

import aiohttp

from baton.bench.client import open_session
from benchmarks.rounds import header, ratio, row, take_turns
from benchmarks.servers import Server, baton, parser_for, serving
from benchmarks.streams import (
    random_prompt,
)

REQUESTS, TOKENS_IN, TOKENS_OUT = 16, 128, 128
MODES = [None, "selected", "support"]


async def fetch(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> bytes:
    async with session.post(url, json=body) as response:
        response.raise_for_status()
        return await response.read()


async def measure(server: Server, options: argparse.Namespace, mode: str | None, seed: int) -> float:
    """Tokens a second. Each mode gets the same prompts and replies, under a salt of its own so that no cache helps."""
    rng = random.Random(seed)
    sampling = {"max_new_tokens": TOKENS_OUT, "top_k": options.top_k, "top_p": options.top_p, "ignore_eos": True}
    fixed = {
        "sampling_params": sampling | {"sampling_seed": seed},
        "stream": options.stream,
        "cache_salt": str(mode),
        "return_logprob": True,
        "return_sampling_mask": bool(mode),
        "sampling_logprobs_mode": mode,
    }
    bodies = [{"input_ids": random_prompt(rng, TOKENS_IN), **fixed} for _ in range(REQUESTS)]
    async with open_session() as session:
        started = time.perf_counter()
        replies = await asyncio.gather(*(fetch(session, f"{server.url}/generate", body) for body in bodies))
        seconds = time.perf_counter() - started
    for reply in replies:
        info = json.loads(reply.rsplit(b"data: ", 2)[1].splitlines()[0] if options.stream else reply)["meta_info"]
        assert info["completion_tokens"] == TOKENS_OUT
        assert info.get("output_token_sampling_mask_length") == (mode and TOKENS_OUT)
    return REQUESTS * TOKENS_OUT / seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--stream", action="store_true")
    options, baton_flags = parser.parse_known_args()
    with serving(baton(options.model_path, *baton_flags)) as server:
        run = partial(measure, server, options)
        speeds = take_turns(MODES, lambda mode, seed: asyncio.run(run(mode, seed)), options.rounds, warm_up=True)
    header("Masks", "Tokens a second", "Ratio to none (range)")
    for mode, own in speeds.items():
        row(mode or "none", f"{median(own):,.0f}", ratio(own, speeds[None]))


if __name__ == "__main__":
    main()
