"""What a JSON schema costs 16 streams, and what a compile costs the streams that are already running.

python -m benchmarks.grammar [--model-path M] [flags for baton serve]
"""

import asyncio
import time
from itertools import pairwise
from statistics import median
from typing import Any

from baton.bench.client import open_session
from benchmarks.rounds import header, ratio, row, take_turns
from benchmarks.servers import Server, baton, parser_for, serving
from benchmarks.streams import (
    Body,
    beside,
    stream_all,
    throughput,
    user_says,
)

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


def body(seed: int, tokens: int, schema: dict[str, Any] | None = None) -> Body:
    messages = user_says(f"List the people of village number {seed} in JSON.")
    fields = {"messages": messages, "seed": seed, "temperature": 0.7, "max_tokens": tokens, "ignore_eos": True}
    if schema:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return fields


async def gaps_during(server: Server, compiled: Body | None) -> list[object]:
    """The status and the seconds of a request with a grammar, and the gaps of four unconstrained streams meanwhile."""
    async with open_session() as session, beside(session, server, [body(seed, 3900) for seed in range(4)]) as results:
        start, status = time.perf_counter(), ""
        if compiled:
            async with session.post(f"{server.url}/v1/chat/completions", json=compiled) as response:
                status = str(response.status)
        else:
            await asyncio.sleep(5)
        seconds = time.perf_counter() - start
        await asyncio.sleep(0.2)
    gaps = [1000 * (after - before) for each in results for before, after in pairwise(each.times) if after > start]
    return [status, *(f"{each:.1f}" for each in (seconds, median(gaps), max(gaps)))]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    with serving(baton(options.model_path, "--max-total-tokens", "16384", *flags)) as server:
        header("Compile", "Status", "Seconds", "Median gap, ms", "Largest gap, ms")
        stream_all(server, [body(0, 8)])  # so that the request with the grammar finds its prompt cached
        compiles: dict[str, Body | None] = {name: body(0, 1, schema) for name, schema in COMPILES.items()}
        compiles["the worker's first EBNF"] = body(0, 1) | {"ebnf": "root ::= [0-9]+"}
        for name, fields in ({"none": None} | compiles).items():
            row(name, *asyncio.run(gaps_during(server, fields)))

        def speed(is_constrained: bool, _: int, tokens: int = options.tokens) -> float:
            schema = PEOPLE if is_constrained else None
            return throughput(stream_all(server, [body(seed, tokens, schema) for seed in range(options.streams)]))

        speed(True, 0, tokens=4)  # it compiles the schema
        free, constrained = take_turns((False, True), speed, options.rounds).values()
        header("Unconstrained, tokens/s", "Constrained", "Ratio (range)")
        row(f"{median(free):.1f}", f"{median(constrained):.1f}", ratio(constrained, free))


if __name__ == "__main__":
    main()
