"""Spells a regular expression for llguidance, which knows no lookahead, no anchor inside one, and no JSON escapes.

Where Python and JavaScript disagree, as about \\w, it matches what both would or, if `broad`, what either would.
"""

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby, product
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from engine.grammar.errors import GrammarError
from engine.grammar.lark import NOTHING, accepts, counts

MOST_COUNT = 1_000_000  #: A count in a regular expression
# By whether a match has passed ^ and whether it has passed $: its expression, and whether it can be empty.
Forms = dict[tuple[bool, bool], tuple[str, bool]]

_PLAIN = False, False
_EMPTY: Forms = {_PLAIN: ("", True)}
_REFUSED = {"AT": "a word boundary or (?m)", "GROUPREF": "a backreference", "ASSERT": "a lookbehind or later lookahead"}
_CLASSES = {
    "DIGIT": ("0-9", r"\d"),
    "WORD": ("0-9A-Z_a-z", r"0-9A-Z_a-z\x80-\x{10ffff}"),
    "SPACE": (r" \t-\r", r"\s\x1c-\x1f\ufeff"),
}
_NEWLINE = r"[\n]"  # Python's $ allows one after it
_ESCAPED = [*map(chr, range(32)), '"', "\\"]
_TOKEN = re.compile(  # what Python's parser would refuse or misread, and any other escape
    r"(?P<before>-)?(?:(?P<property>\\[pP](?:\{[\w= ]+\}|[A-Z]))|(?P<category>\\[dDsSwW]))(?P<after>-)?"
    r"|\\u\{(?P<code>\w{1,6})\}|(?P<pair>(?i:\\ud[89ab]\w\w\\ud[c-f]\w\w))|\\c(?P<control>[A-Za-z])"
    r"|(?s:\\.)|\(\?<(?=\w+>)|\[\^\](?!.*\])"
)


@lru_cache(1024)
def terminal(pattern: str, in_json: bool = False, broad: bool = False, anywhere: bool = False) -> str:
    """Of the texts that match whole or, `anywhere`, hold a match. `in_json`, of such strings without their quotes.

    A terminal of strings that has a `~` may also match what is no JSON, so it needs another beside it.
    """
    speller, anywhere = _Speller(in_json), anywhere or in_json
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(_TOKEN.sub(speller.for_python, pattern))
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"is not a regular expression that can be enforced: {error}") from None
    found = speller.here(list(tree), tree.state.flags, broad, True, anywhere)
    later = anywhere and speller.here(list(tree), tree.state.flags, broad, False, True)
    return f"({found} | /{speller.any}+/ {later})" if later else found or NOTHING


class _Speller:
    def __init__(self, in_json: bool) -> None:
        self._in_json, self._properties = in_json, dict[int, str]()
        self.any = _character(r"[\s\S]", in_json)

    def for_python(self, match: re.Match[str]) -> str:
        if name := match["property"]:  # it stands in as a surrogate, which no text holds
            self._properties[code := 0xDB80 + len(self._properties)] = name
        if name or match["category"]:  # a hyphen next to a class makes no range
            return r"\-" * bool(match["before"]) + (match["category"] or chr(code)) + r"\-" * bool(match["after"])
        if match["pair"] or match["control"]:
            return re.escape(json.loads(f'"{match[0]}"') if match["pair"] else chr(ord(match["control"]) % 32))
        spellings = {"(?<": "(?P<", "[^]": r"[\s\S]", r"\z": r"\Z"}
        return rf"\U{match['code']:0>8}" if match["code"] else spellings.get(match[0], match[0])

    def here(self, items: list[Any], flags: int, broad: bool, at_start: bool, open_end: bool) -> str | None:
        """A terminal of the rest of the text, if a match begins at this place. None if none can."""
        kind, value = (str(items[0][0]), items[0][1]) if items else ("", items)
        if kind == "AT" and "BEGINNING" in str(value) and not flags & re.MULTILINE:
            return self.here(items[1:], flags, broad, True, open_end) if at_start else None
        if kind == "SUBPATTERN" and not value[1] | value[2]:
            return self.here([*value[3], *items[1:]], flags, broad, at_start, open_end)
        if kind == "BRANCH" and "ASSERT" in repr(value):
            found = [self.here([*each, *items[1:]], flags, broad, at_start, open_end) for each in value[1]]
        elif kind in ("ASSERT", "ASSERT_NOT") and value[0] > 0:
            ahead = self.here(list(value[1]), flags, broad != (kind == "ASSERT_NOT"), at_start, True)
            rest = self.here(items[1:], flags, broad, at_start, open_end)
            if not (rest and ahead):
                return None if kind == "ASSERT" else rest
            return f"({rest} & {'~' * (kind == 'ASSERT_NOT')}{ahead})"
        else:
            # Unlike any characters, the negation of any bytes is plainly empty, which spares llguidance a long search.
            tails = f" (~{NOTHING})" * open_end, f" /{_character(_NEWLINE, self._in_json)}?/" * broad
            forms = self._sequence(items, flags, broad).items()
            found = [f"/(?:{text})/{tails[ended]}" for (started, ended), (text, _) in forms if at_start or not started]
        return f"({' | '.join(filter(None, found))})" if any(found) else None

    def _sequence(self, items: Any, flags: int, broad: bool) -> Forms:
        return _joined(*(self._node(str(kind), value, flags, broad) for kind, value in items))

    def _node(self, kind: str, value: Any, flags: int, broad: bool) -> Forms:
        match kind:
            case "LITERAL" if not flags & re.I and value < 0xD800 and chr(value) not in _ESCAPED:
                # As a class, each character of a long text would take many times the time and the memory to compile.
                return {_PLAIN: (chr(value) if chr(value).isalnum() else f"\\x{{{value:x}}}", False)}
            case "ANY" | "LITERAL" | "NOT_LITERAL" | "IN":
                dot = r"\s\S" if flags & re.DOTALL else r"^\n" if broad else r"^\n\r\u2028\u2029"
                members = f"[{dot if kind == 'ANY' else self._members(kind, value, broad)}]"
                return {_PLAIN: (_character(f"(?i:{members})" if flags & re.I else members, self._in_json), False)}
            case "BRANCH":
                return _either([pair for each in value[1] for pair in self._sequence(each, flags, broad).items()])
            case "SUBPATTERN":
                return self._sequence(value[3], (flags | value[1]) & ~value[2], broad)
            case "MAX_REPEAT" | "MIN_REPEAT":
                most = None if value[1] == _parser.MAXREPEAT else value[1]
                return _repeated(self._sequence(value[2], flags, broad), value[0], most)
            case "AT" if "BOUNDARY" not in str(value) and not flags & re.MULTILINE:
                return {("BEGINNING" in str(value), "END" in str(value)): ("", True)}
        raise GrammarError(f"has {_REFUSED.get(kind.removesuffix('_NOT'), 'a construct')} that cannot be enforced")

    def _members(self, kind: str, value: Any, broad: bool) -> str:
        """What stands between a class's brackets."""
        if kind == "IN":
            negated = str(value[0][0]) == "NEGATE"
            return "".join(self._members(str(kind), each, broad != negated) for kind, each in value)
        if kind == "CATEGORY":
            negated = "_NOT_" in str(value)
            return f"[{'^' * negated}{_CLASSES[str(value).rpartition('_')[2]][broad != negated]}]"
        if kind in ("NEGATE", "NOT_LITERAL"):
            return "^" if kind == "NEGATE" else "^" + self._members("LITERAL", value, not broad)
        low, high = value if kind == "RANGE" else (value, value)
        low, high = 0xE000 if 0xD800 <= low < 0xE000 else low, 0xD7FF if 0xD800 <= high < 0xE000 else high
        return self._properties.get(value) or (r"[^\s\S]" if low > high else f"\\x{{{low:x}}}-\\x{{{high:x}}}")


@lru_cache(4096)
def _character(members: str, in_json: bool) -> str:
    """In JSON it has one spelling, so that two different texts are two different strings."""
    escapes = [re.escape(json.dumps(each)[1:-1]) for each in _ESCAPED if in_json and accepts(f"/{members}/", each)]
    plain = re.sub(r"\[.*\]", lambda match: rf'[{match[0]}&&[^"\\\x00-\x1f]]', members)
    return f"(?:{plain}|{'|'.join(escapes)})" if escapes else members


def _either(options: list[tuple[tuple[bool, bool], tuple[str, bool]]]) -> Forms:
    forms: Forms = {}
    for anchors in dict(options):
        texts, empties = zip(*(form for key, form in options if key == anchors), strict=True)
        forms[anchors] = texts[0] if len(texts) == 1 else f"(?:{'|'.join(dict.fromkeys(texts))})", any(empties)
    return forms


def _joined(*parts: Forms) -> Forms:
    """What comes before ^ or after $ must be empty."""
    forms = _EMPTY
    for part in _in_runs(parts):
        options = []
        for (started, ended), (starts, ends) in product(forms, part):
            (left, no_left), (right, no_right) = forms[started, ended], part[starts, ends]
            if (no_left or not starts) and (no_right or not ended):
                form = left * (not starts) + right * (not ended), no_left and no_right
                options.append(((started or starts, ended or ends), form))
        forms = _either(options)
    return forms


def _in_runs(parts: Iterable[Forms]) -> Iterator[Forms]:
    """Neighbours without anchors become one part, or a long text would be copied again for each of its characters."""
    for is_plain, run in groupby(parts, lambda part: part.keys() == _EMPTY.keys()):
        if is_plain:
            texts, empties = zip(*(part[_PLAIN] for part in run), strict=True)
            yield {_PLAIN: ("".join(texts), all(empties))}
        else:
            yield from run


def _repeated(part: Forms, least: int, most: int | None) -> Forms:
    if max(least, most or 0) > MOST_COUNT:
        raise GrammarError(f"has a count above the limit of {MOST_COUNT}")
    if part.keys() == _EMPTY.keys():
        return {_PLAIN: (f"(?:{part[_PLAIN][0]}){counts(least, most)}", not least or part[_PLAIN][1])}
    # Beyond those that must come, only the first and the last round can pass an anchor to any effect.
    optional, further = _either([*_EMPTY.items(), *part.items()]), None if most is None else most - least
    if further is not None and further < 3:
        return _joined(*[part] * least, *[optional] * further)
    between = _repeated({_PLAIN: optional[_PLAIN]}, 0, further and further - 2)
    return _joined(*[part] * least, optional, between, optional)
