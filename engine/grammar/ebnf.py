"""EBNF, rewritten so that xgrammar matches it quickly or llguidance reads it. Only a compile process runs this."""

import re
from collections.abc import Callable

from engine.grammar import regex

_TERMINAL = re.compile(r'#.*|(?P<terminal>"(?:\\.|[^"\\])+"|\[(?:\\.|[^\]\\])*+\](?!\s*::=))|""')
_STAND_IN = re.compile(r'["\[]\\U(\w{8})(?:"|-\\U0010ffff\])')
_FIRST_STAND_IN = 0x10000
_ESCAPE = re.compile(r"\\(?:(?:x(?P<x>[0-9a-fA-F]+)|u(?P<u>.{4})|U(?P<U>.{8}))|(?P<letter>.))")
_ESCAPED = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
# The normal form has a rule on each line, and writes `item*` and `item+` as rules that end in themselves.
_SEQUENCE = r"\([^()]*\)"
_CHOICES = re.compile(rf"\({_SEQUENCE}( \| {_SEQUENCE})*\)")
_REPEAT = re.compile(r'(?P<rule>\S+) ::= \((?:"" \| )?(?P<step>\((?P<item>[\w.-]+) (?P=rule)\))')
_EXTENSION = re.compile(r"\w\(|\] ::=")  # a macro, or a rule's options
_WORD = re.compile(rf"{_STAND_IN.pattern}|(?P<name>[A-Za-z_][\w.-]*)|::=|\(=.*")  # the last, a lookahead, is a hint
_LONGEST_ITEM = 1000  # characters, so that many repeats of one large rule cost no more than they did


def with_repeats_inlined(ebnf: str) -> str:
    """The same language, in which `(a | b)*` is `r ::= "" | a r | b r`.

    xgrammar knows beforehand only the tokens that fit within a rule. So if each character of a string is a rule, as in
    the usual grammar for JSON, every mask tries the whole vocabulary, and takes hundreds of times as long.
    """
    normal, terminal_of = _normal_form(ebnf)
    lines = normal.split("\n")
    bodies = dict(line.partition(" ::= ")[::2] for line in lines)

    def inlined(line: str) -> str:
        if not (repeat := _REPEAT.match(line)) or repeat["item"] == repeat["rule"]:
            return line
        if len(body := bodies[repeat["item"]]) > _LONGEST_ITEM or not _CHOICES.fullmatch(body):
            return line
        steps = (f"{each[:-1]} {repeat['rule']})" for each in re.findall(_SEQUENCE, body[1:-1]))
        return line[: repeat.start("step")] + " | ".join(steps) + line[repeat.end("step") :]

    if _EXTENSION.search(normal) or (rewritten := list(map(inlined, lines))) == lines:
        return ebnf
    return _STAND_IN.sub(terminal_of, "\n".join(rewritten))


def as_lark(ebnf: str) -> str:
    """For EBNF beside a schema or a pattern. Each terminal is one character, so the lexer has nothing to choose."""
    normal, terminal_of = _normal_form(ebnf)

    def spelled(match: re.Match[str]) -> str:
        if match["name"]:
            return "start" if match["name"] == "root" else "e" + match["name"].encode().hex()
        if not match[1]:
            return ":" * (match[0] == "::=")
        if (terminal := terminal_of(match))[0] == "[":
            return regex.terminal(_ESCAPE.sub(lambda escape: f"\\U{ord(_unescaped(escape)):08x}", terminal))
        return f"({' '.join(regex.terminal(re.escape(each)) for each in _ESCAPE.sub(_unescaped, terminal[1:-1]))})"

    return _WORD.sub(spelled, normal)


def _normal_form(ebnf: str) -> tuple[str, Callable[[re.Match[str]], str]]:
    """xgrammar's, with a stand-in for each string and class, and what gives those back as they were written.

    It would print some of them wrongly: `[\\^a]` as `[^a]`, and a string only up to a NUL.
    """
    import xgrammar

    xgrammar.Grammar.from_ebnf(ebnf)  # so that a complaint is about the user's text
    numbers: dict[str, int] = {}

    def stand_in(match: re.Match[str]) -> str:
        if not (terminal := match["terminal"]):
            return match[0]
        character = f"\\U{_FIRST_STAND_IN + numbers.setdefault(terminal, len(numbers)):08x}"
        return f'"{character}"' if terminal[0] == '"' else f"[{character}-\\U0010ffff]"

    normal, terminals = str(xgrammar.Grammar.from_ebnf(_TERMINAL.sub(stand_in, ebnf))), list(numbers)
    return normal, lambda match: terminals[int(match[1], 16) - _FIRST_STAND_IN]


def _unescaped(escape: re.Match[str]) -> str:
    if letter := escape["letter"]:
        return _ESCAPED.get(letter, letter)
    return chr(int(escape["x"] or escape["u"] or escape["U"], 16))
