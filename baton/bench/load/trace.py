"""Traces, one JSON object on each line: Mooncake's, and ours, which adds conversations and pieces of any length."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from baton.bench.load.description import MAX_TOKENS
from baton.bench.load.request import Piece, Request
from baton.json_file import at_line, numbered_lines, parse_struct
from engine.errors import LaunchError
from server.files import read_text

VERSION = 1  #: A recorded load (`version` on each line)

_Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
_Milliseconds = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


class _Line(Struct):
    timestamp: _Milliseconds
    input_length: _Tokens
    output_length: Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int | str] | None = None
    pieces: list[tuple[int | str, _Tokens]] | None = None
    conversation: int | str | None = None
    delay: _Milliseconds | None = None


def format_trace(sent: Iterable[tuple[float, Request]]) -> Iterator[str]:
    """A line for each request and the time at which it was sent. Each has the version, so any part is a trace."""
    for seconds, request in sent:
        line = {
            "version": VERSION,
            "timestamp": round(1000 * seconds, 3),
            "input_length": request.input_tokens,
            "output_length": request.output_tokens,
            "pieces": request.pieces,
            "conversation": request.conversation,
        }
        yield json.dumps(line | {"delay": round(1000 * request.wait, 3)} if request.turn else line) + "\n"


def read_trace(path: Path, block_tokens: int) -> list[Request]:
    """In order of time, starting at 0."""
    lines = [(at, parse_struct(_Line, VERSION, text, path, at)) for at, text in numbered_lines(read_text(path))]
    if not lines:
        raise LaunchError(f"{path} holds no requests")
    lines.sort(key=lambda each: each[1].timestamp)
    requests, start = [], lines[0][1].timestamp / 1000
    numbers: dict[int | str, int] = {}
    turns: Counter[int] = Counter()
    for at, line in lines:
        with at_line(path, at):
            pieces = _pieces(line, block_tokens, own_name := f"line {at}")
        conversation = numbers.setdefault(own_name if line.conversation is None else line.conversation, len(numbers))
        wait = (line.delay or 0) / 1000 if turns[conversation] else line.timestamp / 1000 - start
        requests.append(Request(conversation, turns[conversation], wait, pieces, max(1, line.output_length)))
        turns[conversation] += 1
    return requests


def _pieces(line: _Line, block_tokens: int, own_name: str) -> tuple[Piece, ...]:
    """What has no id is shared with nothing: the whole prompt, or a last block that is not full."""
    ids, length = line.hash_ids or [], line.input_length
    if line.pieces is not None:
        if (total := sum(size for _, size in line.pieces)) != length:
            raise LaunchError(f"pieces add up to {total} tokens, but input_length is {length}")
        return tuple(map(Piece._make, line.pieces))
    starts = range(0, length, block_tokens)
    if ids and len(ids) not in (length // block_tokens, len(starts)):
        problem = f"has {len(ids)} ids, but an input_length of {length} is {len(starts)} blocks of {block_tokens}"
        raise LaunchError(f"hash_ids {problem}; for another size, set block_tokens")
    pieces = [Piece(id, min(block_tokens, length - at)) for id, at in zip(ids, starts, strict=False)]
    rest = length - len(ids) * block_tokens
    return (*pieces, Piece(own_name, rest)) if rest > 0 else tuple(pieces)
