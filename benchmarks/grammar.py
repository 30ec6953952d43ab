"""What a JSON schema costs 16 streams, and what a compile costs the streams that are already running.

python -m benchmarks.grammar [--model-path M] [flags for baton serve]
"""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise
from typing import Any

import aiohttp

from benchmarks.servers import baton, note_arrivals, parser_for, serving, stream_all

PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "occupation": {"type": "string"},
    "mood": {"enum": ["calm", "cheerful", "tired"]},
    "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "retired": {"type": "boolean"},
}
# Too many people for any reply to finish, so that both sides of the comparison have the same number of tokens.
PEOPLE = {"type": "array", "minItems": 50, "items": {"type": "object", "properties": PERSON, "required": [*PERSON]}}
COMPILES: dict[str, dict[str, Any]] = {
    "a small schema, the worker's first": {"type": "object", "properties": PERSON},
    "a oneOf that is too large": {"oneOf": [{"type": "string", "pattern": f"^{index}$"} for index in range(4000)]},
}


def body(seed: int, tokens: int, schema: dict[str, Any] | None = None) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"List the people of village number {seed} in JSON."}]
    fields = {"messages": messages, "seed": seed, "temperature": 0.7, "max_tokens": tokens, "ignore_eos": True}
    if schema:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return fields


async def speed(url: str, bodies: list[dict[str, Any]]) -> float:
    runs = await stream_all(url, bodies)
    assert [run.tokens for run in runs] == [each["max_tokens"] for each in bodies]
    return sum(run.tokens for run in runs) / (max(run.last for run in runs) - min(run.sent for run in runs))


async def gaps_during(session: aiohttp.ClientSession, url: str, event: Callable[[], Awaitable[object]]) -> str:
    """A table row on the gaps between the chunks of four unconstrained streams."""
    arrivals: list[list[float]] = [[] for _ in range(4)]
    tasks = [asyncio.create_task(note_arrivals(session, url, body(seed, 3900), arrivals[seed])) for seed in range(4)]
    while min(map(len, arrivals)) < 10:
        assert not any(task.done() for task in tasks), "a stream ended early"
        await asyncio.sleep(0.05)
    start = time.perf_counter()
    outcome = await event()
    end = time.perf_counter()
    await asyncio.sleep(0.2)
    assert not any(task.done() for task in tasks), "a stream ended early"
    for task in tasks:
        task.cancel()
    gaps = [1000 * (after - before) for each in arrivals for before, after in pairwise(each) if after > start]
    return f"{outcome or ''} | {end - start:.1f} | {statistics.median(gaps):.1f} | {max(gaps):.1f}"


async def measure(url: str, streams: int, tokens: int, rounds: int) -> None:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=600)) as session:

        async def compile(fields: dict[str, Any]) -> int:
            async with session.post(url, json=fields) as response:
                return response.status

        print("| Compile | Status | Seconds | Median gap, ms | Largest gap, ms |\n|---|---|---|---|---|")
        await speed(url, [body(0, 8)])  # so that the request with the grammar finds its prompt cached
        print(f"| none | {await gaps_during(session, url, lambda: asyncio.sleep(5))} |", flush=True)
        compiles = {name: body(0, 1, schema) for name, schema in COMPILES.items()}
        compiles["the worker's first EBNF"] = body(0, 1) | {"ebnf": "root ::= [0-9]+"}
        for name, fields in compiles.items():
            print(f"| {name} | {await gaps_during(session, url, partial(compile, fields))} |", flush=True)

        sides = [[body(seed, tokens, schema) for seed in range(streams)] for schema in (None, PEOPLE)]
        await speed(url, [body(seed, 4, PEOPLE) for seed in range(streams)])
        print("\n| Round | Unconstrained, tokens/s | Constrained, tokens/s | Ratio |\n|---|---|---|---|")
        ratios = []
        for round in range(rounds):
            speeds = {side: await speed(url, sides[side]) for side in (round % 2, 1 - round % 2)}
            ratios.append(speeds[1] / speeds[0])
            print(f"| {round + 1} | {speeds[0]:.1f} | {speeds[1]:.1f} | {ratios[-1]:.2f}× |", flush=True)
        print(f"| median | | | {statistics.median(ratios):.2f}× |")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    with serving(baton(options.model_path, "--max-total-tokens", "16384", *flags)) as server:
        asyncio.run(measure(f"{server.url}/v1/chat/completions", options.streams, options.tokens, options.rounds))


if __name__ == "__main__":
    main()
