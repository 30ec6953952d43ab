"""Baton beside llama-server, over HTTP, in alternating rounds.

python -m benchmarks.compare --llama-server PATH --gguf 135M-bf16.gguf
"""

import argparse
import asyncio
import os
import random
import time
from statistics import median

import aiohttp

from benchmarks.servers import Server, Timing, baton, serving, stream

# Streams at once, tokens in, tokens out.
LOADS = {"decode": (1, 16, 128), "prefill": (1, 1024, 1), "serve16": (16, 128, 128)}


async def measure(server: Server, load: str, seed: int) -> float:
    """Tokens a second. Prompts are random token ids, new in each round, so no cache helps."""
    streams, tokens_in, tokens_out = LOADS[load]
    rng, fixed = random.Random(f"{load}{seed}"), {"max_tokens": tokens_out, "temperature": 0, "ignore_eos": True}
    bodies = [{"prompt": rng.choices(range(1000, 40000), k=tokens_in), **fixed} for _ in range(streams)]
    async with aiohttp.ClientSession() as session:
        runs: list[Timing] = await asyncio.gather(*(stream(session, f"{server.url}/v1/completions", b) for b in bodies))
    assert [run.tokens for run in runs] == [tokens_out] * streams
    if load == "decode":
        return (tokens_out - 1) / (runs[0].last - runs[0].first)
    if load == "prefill":
        return tokens_in / (runs[0].first - runs[0].sent)
    return streams * tokens_out / (max(run.last for run in runs) - min(run.sent for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", required=True, help="the program, compiled for this CPU")
    parser.add_argument("--gguf", required=True, help="the same model in bf16")
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    options, baton_flags = parser.parse_known_args()
    threads = str(len(os.sched_getaffinity(0)))
    llama = [options.llama_server, "-m", options.gguf, "-t", threads, "-np", "16", "-c", "32768", "--cache-ram", "0"]
    with serving(baton(options.model_path, *baton_flags)) as ours, serving(llama) as theirs:
        print("| Load | Baton | llama-server | Ratio (range) | Prompt computed by the prefill worker |")
        print("|---|---|---|---|---|")
        for load, (streams, tokens_in, _) in LOADS.items():
            remote_before = ours.counter("baton_remote_prefill_tokens_total")
            rounds = []
            for seed in range(options.rounds + 1):
                speeds = {}
                for server in (ours, theirs) if seed % 2 else (theirs, ours):
                    time.sleep(0.3)  # until the other's threads have stopped spinning
                    speeds[server] = asyncio.run(measure(server, load, seed))
                rounds.append((speeds[ours], speeds[theirs]))
            remote = ours.counter("baton_remote_prefill_tokens_total") - remote_before
            share = remote / (len(rounds) * streams * tokens_in)
            ratios = [mine / other for mine, other in rounds[1:]]  # the first round warms both up
            mine, other = (median(side) for side in zip(*rounds[1:], strict=True))
            spread = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| `{load}` | {mine:,.0f} | {other:,.0f} | {spread} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
