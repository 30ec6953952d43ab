"""Terminals for strings, numbers, booleans and null."""

import json
import math
from decimal import Decimal
from fractions import Fraction
from functools import partial

from engine.grammar.errors import GrammarError
from engine.grammar.lark import NOTHING, accepts, counts, is_empty, literal
from engine.grammar.schema.document import Unenforceable
from engine.grammar.schema.formats import FORMATS
from engine.grammar.schema.shape import Shape, searched, written

DIGITS = 20  # on each side of the point, so that a number can neither go on for ever nor overflow
_PLAIN, _HEX = r'[^"\\\x00-\x1f]|\\["\\bfnrt]', "[[:xdigit:]]"
_ONE_SPELLING = rf"{_PLAIN}|\\u00(?:0[0-7bef]|1[0-9a-f])"
_UNICODE = rf"[0-9a-cA-CefEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]"  # never half of a surrogate pair
_ANY_SPELLING = rf"{_PLAIN}|\\\x2f|\\u(?:{_UNICODE}){_HEX}{{2}}"


def scalar(
    shape: Shape, kind: str, broad: bool = False, one_spelling: bool = False, in_json: bool = True
) -> str | None:
    """None if there is no such value. Whoever negates or intersects a string's terminal needs `one_spelling`.

    Unless `in_json`, a string has neither quotes nor escapes.
    """
    excluded = [text for each in shape.given("notEnum") for text in each]
    listed = [text for text, its in (shape.listed or {}).items() if its == kind]
    if kind == "string":
        terms = _string(shape, broad, one_spelling or bool(excluded), in_json)
        if not in_json:
            excluded, listed = ([json.loads(it) for it in each if it[0] == '"'] for each in (excluded, listed))
    elif kind in ("integer", "fraction"):
        terms = _number(shape, kind, any(text[-1].isdigit() for text in excluded))
        listed = [it for it in listed if not any(Fraction(it) % Fraction(repr(n)) for n in shape.given("multipleOf"))]
    else:
        terms = ['"null"' if kind == "null" else "/true|false/"]
    terminal = " & ".join(terms + [f"~({' | '.join(map(literal, excluded))})"] * bool(excluded))
    try:
        if shape.listed is None:
            return None if is_empty(terminal) else terminal
        return " | ".join(literal(text) for text in listed if accepts(terminal, text)) or None
    except GrammarError as error:
        for keyword in ("pattern", "notPattern", "format", "minLength"):
            for part in shape.having(keyword):
                raise Unenforceable(part, keyword, str(error)) from None
        raise


def _string(shape: Shape, broad: bool, one_spelling: bool, in_json: bool) -> list[str]:
    search = partial(searched, in_json=in_json)
    terms = [search(part, "pattern", part.keywords["pattern"], broad) for part in shape.having("pattern")]
    for part in shape.having("format") if not (broad and shape.listed) else ():
        terms += [search(part, "format", pattern) for pattern in [FORMATS.get(part.keywords["format"])] if pattern]
    for part in shape.having("notPattern"):
        terms.append(search(part, "notPattern", part.keywords["notPattern"], not broad, found=False))
    if not in_json:
        return [f"/(?s:.){counts(*shape.limits('Length'))}/", *terms]
    if terms and shape.limits("Length") == (0, None) and not all("~" in each for each in terms):
        return terms
    character = _ONE_SPELLING if terms or one_spelling else _ANY_SPELLING
    return [f'/"(?:{character}){counts(*shape.limits("Length"))}"/', *terms]


def bounds(shape: Shape, whole: bool) -> list[tuple[str, Decimal]]:
    found = []
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        for bound in shape.given(keyword):
            rounds = keyword[0] == "e" and bound and not whole  # 0.999... may be read as 1
            inward = math.nextafter(bound, math.inf if "inimum" in keyword else -math.inf) if rounds else bound
            found.append((keyword[-7:].lower() if rounds else keyword, Decimal(written(inward)[0])))
    for bits in (int(name[3:]) - 1 for name in shape.given("format") if name in ("int32", "int64")):
        found += [("minimum", Decimal(-(2**bits))), ("maximum", Decimal(2**bits - 1))]
    return found


def _number(shape: Shape, kind: str, excludes: bool) -> list[str]:
    """A fraction's terminal has the integers too, if all of those are allowed, since 1.0 is one."""
    limits = bounds(shape, kind == "integer")
    if not all(bound.is_finite() for _, bound in limits):  # it would lie beyond the largest float
        return [NOTHING]
    digits = max([DIGITS, *(len(f"{bound:f}") for _, bound in limits), *map(len, shape.listed or ())])
    terms = [f"-?(?:0|[1-9][0-9]{{0,{digits - 1}}})" + rf"(?:\.[0-9]{{1,{digits}}})?" * (kind == "fraction")]
    if kind == "fraction" and shape.listed is None and (excludes or "integer" not in shape.kinds):
        terms += [r".*\..*[1-9]", ".{1,16}"]  # one spelling, and too short to be rounded to another number
    elif kind == "fraction" and not any(bound for _, bound in limits):
        terms[0] += "(?:[eE][+-]?[0-9]{1,2})?"
    terms = [f"/{each}/" for each in terms] + [r"~/-0(?:\.0*)?(?:[eE].*)?/"] * bool(limits or excludes)
    return terms + ["~" * ("aximum" in it) + _above(n, it in ("minimum", "exclusiveMaximum")) for it, n in limits]


def _above(bound: Decimal, inclusive: bool) -> str:
    if bound < 0:
        return f'(~("-" {_above(bound.copy_abs(), not inclusive)}))'
    whole, _, part = f"{bound:f}".partition(".")
    rest, greater = "(?:[.eE].*)?", "[0-9&&[^0-%s]]"
    options = [rf"[0-9]{{{len(whole) + 1},}}{rest}", rf"{whole}\.{part}0*[1-9].*"]
    options += [f"{whole[:at]}{greater % digit}[0-9]{{{len(whole) - at - 1}}}{rest}" for at, digit in enumerate(whole)]
    options += [rf"{whole}\.{part[:at]}{greater % digit}.*" for at, digit in enumerate(part)]
    options += [rf"{whole}\.{part}0*" if part else whole + rest] * inclusive
    return f"/{'|'.join(options)}/"
