"""Reads a regular expression into a tree.

xgrammar's own reader skips anchors, takes an unknown escape for its letter, and lets `.` match a newline. Where Python
and JavaScript disagree about a class such as \\w, this one allows only what both would.
"""

import re
import warnings
from dataclasses import dataclass
from functools import cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from engine.grammar import characters
from engine.grammar.characters import LAST, Ranges, complement, spelled, union
from engine.grammar.errors import GrammarError

MOST_REPEATS = 1_000_000


@dataclass(frozen=True)
class Character:
    ranges: Ranges


@dataclass(frozen=True)
class Sequence:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Either:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    part: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Anchor:
    at_start: bool


@dataclass(frozen=True)
class Lookahead:
    part: "Node"
    wanted: bool


Node = Character | Sequence | Either | Repeat | Anchor | Lookahead

_FEATURES = {
    "AT": "a word boundary",
    "GROUPREF": "a backreference",
    "ASSERT": "a lookbehind",
    "ASSERT_NOT": "a lookbehind",
    "SUBPATTERN": "an inline flag",
}


def read(pattern: str) -> Sequence:
    if "\0" in pattern:
        raise GrammarError("has a NUL character; write \\x00 to match one")
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(re.sub(r"(?<!\\)\(\?<(?=\w+>)", "(?P<", pattern))  # JavaScript's named groups
    except (re.error, OverflowError) as error:
        raise GrammarError(f"is not a regular expression that can be enforced: {error}") from None
    if parsed.state.flags & ~(re.UNICODE | re.DOTALL):
        raise GrammarError("has an inline flag other than (?s), which is not supported")
    return _sequence(parsed, bool(parsed.state.flags & re.DOTALL), broad=False)


def _sequence(items: Any, dotall: bool, broad: bool) -> Sequence:
    """Under a negation, the safe reading is the `broad` one."""
    return Sequence(tuple(_node(str(kind), value, dotall, broad) for kind, value in items))


def _node(kind: str, value: Any, dotall: bool, broad: bool) -> Node:
    match kind:
        case "ANY":
            return Character(complement(spelled("" if dotall else "\n" if broad else "\n\r\u2028\u2029")))
        case "LITERAL":
            return Character(_class([(kind, value)], broad))
        case "NOT_LITERAL":
            return Character(complement([(value, value)]))
        case "IN":
            return Character(_class(value, broad))
        case "BRANCH":
            return Either(tuple(_sequence(each, dotall, broad) for each in value[1]))
        case "SUBPATTERN" if not value[1] and not value[2]:
            return _sequence(value[3], dotall, broad)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most = value[0], None if value[1] == _parser.MAXREPEAT else value[1]
            if max(least, most or 0) > MOST_REPEATS:
                raise GrammarError(f"has a count above the limit of {MOST_REPEATS}")
            return Repeat(_sequence(value[2], dotall, broad), least, most)
        case "AT" if "BOUNDARY" not in str(value):
            return Anchor("BEGINNING" in str(value))
        case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
            return Lookahead(_sequence(value[1], dotall, broad != (kind == "ASSERT_NOT")), kind == "ASSERT")
    raise GrammarError(f"has {_FEATURES.get(kind, 'a construct')} that cannot be enforced")


def _class(items: Any, broad: bool) -> Ranges:
    negated = str(items[0][0]) == "NEGATE"
    ranges: list[tuple[int, int]] = []
    for kind, value in items[negated:]:
        if str(kind) != "CATEGORY":
            ranges.append(value if str(kind) == "RANGE" else (value, value))
        elif "_NOT_" in str(value):
            ranges += complement(_category(str(value).rpartition("_")[2], broad == negated))
        else:
            ranges += _category(str(value).rpartition("_")[2], broad != negated)
    return complement(ranges) if negated else characters.without(ranges, ())


@cache
def _category(name: str, broad: bool) -> Ranges:
    """The characters that are in the class in both dialects or, if `broad`, that may be in either."""
    if name == "WORD":
        return union([(48, 57), (65, 90), (95, 95), (97, 122), *([(0x80, LAST)] if broad else [])])
    if not broad:
        return spelled("0123456789" if name == "DIGIT" else " \t\n\r\f\v")
    found = "".join(filter(str.isdecimal if name == "DIGIT" else str.isspace, map(chr, range(0x20000))))
    return spelled(found + ("\ufeff" if name == "SPACE" else ""))
