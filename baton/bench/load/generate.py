"""Turns flags into the description of a load, and that into requests, for every command that takes one."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from baton.bench.load.description import DEFAULT_REQUESTS, Load
from baton.bench.load.request import Piece, Request
from baton.bench.load.results import Targets
from baton.bench.load.trace import read_trace
from baton.options import Given
from baton.options.option import options_of

LOAD_OPTIONS = [*options_of(Load), *options_of(Targets)]


def build_load(given: Given) -> Load:
    """Naming a trace is enough to choose that kind."""
    if given.values.get("trace"):
        given = replace(given, values={"kind": "trace"} | given.values | {"trace": str(given.path("trace"))})
    return given.build(Load)


def make_requests(load: Load) -> list[Request]:
    """A seed gives the same lengths at every rate, and the same pattern of arrivals, closer or further apart."""
    if load.trace is None:
        return _timed(load, list(_synthetic(load)))
    requests = read_trace(Path(load.trace), load.block_tokens)[: load.requests]
    if load.max_input_tokens:
        requests = [replace(each, pieces=tuple(_cut(each.pieces, load.max_input_tokens))) for each in requests]
    return _timed(load, requests)


def _synthetic(load: Load) -> Iterator[Request]:
    rng, turns = random.Random(f"lengths {load.seed}"), load.turns if load.kind == "multi-turn" else 1
    for index in range(load.requests or DEFAULT_REQUESTS):
        conversation, turn = divmod(index, turns)
        pieces = [Piece(f"{load.seed}.{index}", load.input_tokens.draw(rng))]
        if load.kind == "shared-prefix":
            pieces.insert(0, Piece(f"{load.seed}.prefix{rng.randrange(load.prefixes)}", load.prefix_tokens))
        wait = load.think_seconds if turn else 0.0
        yield Request(conversation, turn, wait, tuple(pieces), load.output_tokens.draw(rng))


def _cut(pieces: tuple[Piece, ...], room: int) -> Iterator[Piece]:
    for name, length in pieces:
        if room > 0:
            yield Piece(name, min(length, room))
        room -= length


def _timed(load: Load, requests: list[Request]) -> list[Request]:
    starts = [each.wait for each in requests if each.turn == 0]
    if load.rate is None:
        starts = [0.0] * len(starts) if load.concurrency else starts
    elif starts[-1] > 0:
        starts = [start / starts[-1] * (len(starts) - 1) / load.rate for start in starts]
    else:
        rng = random.Random(f"arrivals {load.seed}")
        for index in range(1, len(starts)):
            starts[index] = starts[index - 1] + rng.expovariate(load.rate)
    times = iter(starts)
    return [each if each.turn else replace(each, wait=next(times)) for each in requests]
