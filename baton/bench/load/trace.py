"""Traces, one JSON object on each line: Mooncake's, and ours, which adds conversations and pieces of any length."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from baton.bench.load.description import MAX_TOKENS
from baton.bench.load.request import Piece, Request
from engine.errors import LaunchError

VERSION = 1  #: A recorded load (`version` on each line)


class _Line(NamedTuple):
    seconds: float
    conversation: int | str
    delay: float
    pieces: tuple[Piece, ...]
    output_tokens: int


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


def parse_trace(name: str, text: str, block_tokens: int) -> list[Request]:
    """In order of time, starting at 0."""
    lines = []
    for place, raw in enumerate(text.split("\n"), start=1):
        if not (raw := raw.lstrip("\ufeff").strip()):
            continue
        try:
            lines.append(_line(json.loads(raw), f"line {place}", block_tokens))
        except LaunchError as error:
            raise LaunchError(f"{name}, line {place}: {error}") from None
        except (ValueError, RecursionError) as error:
            detail = f" ({error.msg}, column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
            raise LaunchError(f"{name}, line {place}: not valid JSON{detail}; a line is one whole object") from None
    if not lines:
        raise LaunchError(f"{name} holds no requests")
    lines.sort(key=lambda line: line.seconds)
    requests = []
    numbers: dict[int | str, int] = {}
    turns: Counter[int] = Counter()
    for line in lines:
        conversation = numbers.setdefault(line.conversation, len(numbers))
        wait = line.delay if turns[conversation] else line.seconds - lines[0].seconds
        requests.append(Request(conversation, turns[conversation], wait, line.pieces, line.output_tokens))
        turns[conversation] += 1
    return requests


def _line(values: Any, own_name: str, block_tokens: int) -> _Line:
    if not isinstance(values, dict):
        raise LaunchError("a line must be an object with timestamp, input_length and output_length")
    values = {key: value for key, value in values.items() if value is not None}
    if _whole("version", values.get("version", VERSION)) > VERSION:
        raise LaunchError(f"version is {values['version']}, and this release of Baton reads only {VERSION}; upgrade")
    for field in ("timestamp", "input_length", "output_length"):
        if field not in values:
            raise LaunchError(f"{field} is missing")
    length = _whole("input_length", values["input_length"], most=MAX_TOKENS)
    if "pieces" in values:
        pieces = _pieces(values["pieces"], length)
    else:
        pieces = _blocks(values.get("hash_ids", []), length, block_tokens, own_name)
    return _Line(
        _number("timestamp", values["timestamp"]) / 1000,
        _name("conversation", values.get("conversation", own_name)),
        _number("delay", values.get("delay", 0)) / 1000,
        pieces,
        max(1, _whole("output_length", values["output_length"], least=0, most=MAX_TOKENS)),
    )


def _blocks(ids: Any, length: int, block_tokens: int, own_name: str) -> tuple[Piece, ...]:
    """What has no id is shared with nothing: the whole prompt, or a last block that is not full."""
    if not isinstance(ids, list):
        raise LaunchError(f"hash_ids must be a list, got {_shown(ids)}")
    starts = range(0, length, block_tokens)
    if ids and len(ids) not in (length // block_tokens, len(starts)):
        problem = f"has {len(ids)} ids, but an input_length of {length} is {len(starts)} blocks of {block_tokens}"
        raise LaunchError(f"hash_ids {problem}; for another size, set block_tokens")
    pieces = [Piece(_name("hash_ids", id), min(block_tokens, length - at)) for id, at in zip(ids, starts, strict=False)]
    rest = length - len(ids) * block_tokens
    return (*pieces, Piece(own_name, rest)) if rest > 0 else tuple(pieces)


def _pieces(pairs: Any, length: int) -> tuple[Piece, ...]:
    if not isinstance(pairs, list) or not all(isinstance(each, list) and len(each) == 2 for each in pairs):
        raise LaunchError(f"pieces must be a list of [name, length] pairs, got {_shown(pairs)}")
    pieces = tuple(Piece(_name("pieces", name), _whole("a length in pieces", size)) for name, size in pairs)
    if (total := sum(piece.length for piece in pieces)) != length:
        raise LaunchError(f"pieces add up to {total} tokens, but input_length is {length}")
    return pieces


def _name(field: str, value: Any) -> int | str:
    if isinstance(value, float) and value.is_integer():  # as a data frame writes whole numbers
        return int(value)
    if type(value) is int or (isinstance(value, str) and value.isprintable()):
        return value
    raise LaunchError(f"{field} takes whole numbers or strings, got {_shown(value)}")


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _number(field: str, value: Any) -> float:
    """A finite number from 0. Text that spells one will do."""
    try:
        found = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if not math.isfinite(found) or found < 0:
        raise LaunchError(f"{field} must be a number of at least 0, got {_shown(value)}")
    return found


def _whole(field: str, value: Any, least: int = 1, most: int | None = None) -> int:
    try:
        found = int(value) if isinstance(value, str) or int(value) == value else None
    except (TypeError, ValueError, OverflowError):
        found = None
    if found is None or isinstance(value, bool) or found < least:
        raise LaunchError(f"{field} must be a whole number of at least {least}, got {_shown(value)}")
    if most is not None and found > most:
        raise LaunchError(f"{field} must be at most {most:,}, got {_shown(value)}")
    return found
