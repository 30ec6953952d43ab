"""Rules for JSON's strings and numbers."""

import json
from fractions import Fraction

from engine.grammar.automaton import Automaton
from engine.grammar.characters import ANY, Ranges, complement, holds, spelled, union, without
from engine.grammar.ebnf import Alternative, Rules, counts, literal, none_of, one_of
from engine.grammar.errors import GrammarError
from engine.grammar.regex import Anchor, Character, Repeat, Sequence, read
from engine.grammar.schema.numbers import DIGITS, magnitudes
from engine.grammar.schema.shape import Shape

_QUOTE = literal('"')
_NEED_ESCAPING = union([(0, 0x1F), *spelled('"\\')])
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_HEX = "[0-9a-fA-F]"
_ESCAPE = (  # half of a surrogate pair never comes alone
    rf'"\\" (["\\/bfnrt] | "u" ([0-9a-cA-CefEF] {_HEX} {_HEX} {_HEX} | [dD] [0-7] {_HEX} {_HEX}'
    rf' | [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F] {_HEX} {_HEX}))'
)
# xgrammar counts a run of one negated class cheaply. With escapes among it, each mask would take tens of milliseconds.
_COUNTABLE = r'[^\0-\x1f"\\\ud800-\udfff]'
_LONGEST_SPELLED_OUT = 16  # up to this minLength, a rule for each character is cheap, and allows escapes
_LONGEST_PATTERN_SPELLED_OUT = 32


def written(value: object) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


class Scalars:
    """Equal constraints share their rules, and so their share of the compile."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._known: dict[object, str] = {}

    def string(self, shape: Shape) -> str:
        key = shape.patterns, shape.limits("Length")
        if key not in self._known:
            self._known[key] = self._patterned(shape) if shape.patterns else self._any_string(*key[1])
        return self._known[key]

    def quoted(self, strings: Automaton) -> str:
        return self._rules.add([[_QUOTE, self._follow(strings, [_QUOTE])]])

    def number(self, shape: Shape, whole: bool) -> str:
        key = whole, shape.bounds(whole)
        if key not in self._known:
            self._known[key] = self._rules.add(self._numerals(*key[1], whole))
        return self._known[key]

    def _patterned(self, shape: Shape) -> str:
        """An automaton has a state for each length, and each takes tens of milliseconds to compile."""
        if run := _one_run(shape):
            ranges, least, most = run
            plain = without(ranges, _NEED_ESCAPING)
            if most is not None and least > most:
                return self._rules.add()
            if plain and (most or least) > _LONGEST_PATTERN_SPELLED_OUT:
                counted = none_of(union([*complement(plain), (0xD800, 0xDFFF)])) + counts(least, most)
                return self._rules.add([[_QUOTE, self._rules.add([[counted, _QUOTE]])]])
        return self.quoted(shape.strings())

    def _any_string(self, least: int, most: int | None) -> str:
        rules = self._rules
        if most is not None and least > most:
            return rules.add()
        if most is not None or least > _LONGEST_SPELLED_OUT:
            return rules.add([[_QUOTE, rules.add([[_COUNTABLE + counts(least, most), _QUOTE]])]])
        characters = one_of(without(ANY, _NEED_ESCAPING)), _ESCAPE
        rest = rules.add([[_QUOTE]])
        rules.extend(rest, [[each, rest] for each in characters])
        for _ in range(least):
            rest = rules.add([[each, rest] for each in characters])
        return rules.add([[_QUOTE, rest]])

    def _numerals(self, low: Fraction | None, high: Fraction | None, whole: bool) -> list[Alternative]:
        if low is None and high is None and not whole:
            rest = self._follow(magnitudes(Fraction(0), None, whole), ["([eE] [+-]? [0-9] [0-9]?)?"])
            return [['"-"?', rest]]
        found = []
        if high is None or high >= 0:
            found.append([self._follow(magnitudes(max(low or Fraction(0), Fraction(0)), high, whole), [])])
        if low is None or low < 0:
            least = max(-(high or Fraction(0)), Fraction(1, 10**DIGITS))  # no negative zero
            found.append(['"-"', self._follow(magnitudes(least, None if low is None else -low, whole), [])])
        return found

    def _follow(self, automaton: Automaton, ending: Alternative) -> str:
        return automaton.write(self._rules, _in_json, ending)


def _one_run(shape: Shape) -> tuple[Ranges, int, int | None] | None:
    """The class and the lengths, if the only pattern is one repeated class, as `^[a-z]+$` is."""
    try:
        trees = [read(pattern).parts for pattern in shape.patterns]
    except GrammarError:
        return None  # the automaton's refusal names the place
    match trees:
        case [(Anchor(True), Repeat(Sequence((Character(ranges),)), least, most), Anchor(False))]:
            shortest, longest = shape.limits("Length")
            limits = [each for each in (most, longest) if each is not None]
            return ranges, max(least, shortest), min(limits, default=None)
    return None


def _in_json(ranges: Ranges) -> list[str]:
    """One spelling for each character, so that two different texts are two different strings."""
    plain = without(ranges, _NEED_ESCAPING)
    short = "".join(letter for character, letter in _SHORT_ESCAPES.items() if holds(ranges, ord(character)))
    spellings = [one_of(plain)] * bool(plain) + [rf'"\\" {one_of(spelled(short))}'] * bool(short)
    for high in (0, 1):
        codes = [code for code in range(16 * high, 16 * high + 16) if chr(code) not in _SHORT_ESCAPES]
        if digits := "".join(f"{code % 16:x}" for code in codes if holds(ranges, code)):
            spellings.append(rf'"\\u00{high}" {one_of(spelled(digits))}')
    return spellings
