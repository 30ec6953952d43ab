"""EBNF, rewritten so that xgrammar matches it quickly or llguidance reads it. Only a compile process runs this."""

import re
import sys
from collections.abc import Callable

from engine.grammar import regex
from engine.grammar.errors import GrammarError

_TERMINAL = re.compile(r'#[^\r\n]*|(?P<terminal>"(?:\\.|[^"\\])+"|\[(?:\\.|[^\]\\])*+\](?!\s*::=))|""')
_STAND_IN = re.compile(r'["\[]\\U(\w{8})(?:"|-\\U0010ffff\])')
_FIRST_STAND_IN = 0x10000
_ESCAPE = re.compile(r"\\(?:(?:x(?P<x>[0-9a-fA-F]+)|u(?P<u>[0-9a-fA-F]{4})|U(?P<U>[0-9a-fA-F]{8}))|(?P<letter>.))")
_ESCAPED = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
# The normal form has a rule on each line, and writes `item*` and `item+` as rules that end in themselves.
_SEQUENCE = r"\([^()]*\)"
_CHOICES = re.compile(rf"\({_SEQUENCE}( \| {_SEQUENCE})*\)")
_REPEAT = re.compile(r'(?P<rule>\S+) ::= \((?:"" \| )?(?P<step>\((?P<item>[\w.-]+) (?P=rule)\))')
_EXTENSION = re.compile(r"\w\(|\] ::=")  # a macro, or a rule's options
# A lookahead is only a hint, and Lark has no count of 0.
_WORD = re.compile(rf"{_STAND_IN.pattern}|(?P<none>[\w.-]+\{{0, 0\}})|, -1\}}|(?P<name>[A-Za-z_.-][\w.-]*)|::=|\(=.*")
_IN_LARK = {"::=": ":", ", -1}": ",}", "[^]": "/(?s:.)/"}
_COUNT = re.compile(r"[{,]\s*\+?(\d{10,})")
_LONGEST_ITEM = 1000  # characters, so that many repeats of one large rule cost no more than they did


def vetted_ebnf(ebnf: str) -> str:
    """Refuses what xgrammar would take for something else."""
    if "\0" in ebnf:  # it would stop reading there
        raise GrammarError("it has a NUL character; write \\0 to match one")
    if any(len(each) > 10 or int(each) >= 2**31 for each in _COUNT.findall(_TERMINAL.sub(" ", ebnf))):
        raise GrammarError("it has a count that is too large")
    for terminal in filter(None, _TERMINAL.findall(ebnf)):
        for escape in _ESCAPE.finditer(terminal):
            code = _code(escape)
            if code > sys.maxunicode or (0xD800 <= code < 0xE000 and terminal[0] == '"'):
                hint = "\\x takes every hex digit after it, and \\U takes eight for one character"
                raise GrammarError(f"{escape[0][:20]} is not a character: {hint}")
    return ebnf.removeprefix("\ufeff")


def with_repeats_inlined(ebnf: str) -> str:
    """The same language, in which `(a | b)*` is `r ::= "" | a r | b r`.

    xgrammar knows beforehand only the tokens that fit within a rule. So if each character of a string is a rule, as in
    the usual grammar for JSON, every mask tries the whole vocabulary, and takes hundreds of times as long.
    """
    if _has_extensions(ebnf):
        return ebnf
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

    if (rewritten := list(map(inlined, lines))) == lines:
        return ebnf
    return _STAND_IN.sub(terminal_of, "\n".join(rewritten))


def as_lark(ebnf: str) -> str:
    """For EBNF beside a schema or a pattern. Each terminal is one character, so the lexer has nothing to choose."""
    if _has_extensions(ebnf):
        raise GrammarError("beside a schema or a pattern, EBNF can have no macros and no options on a rule")
    normal, terminal_of = _normal_form(ebnf)

    def spelled(match: re.Match[str]) -> str:
        if match["name"]:
            return "start" if match["name"] == "root" else "e" + match["name"].encode().hex()
        if not match[1]:
            return '""' if match["none"] else _IN_LARK.get(match[0], "")
        if (terminal := terminal_of(match))[0] == "[":
            return _IN_LARK.get(terminal) or regex.terminal(_ESCAPE.sub(lambda it: f"\\U{_code(it):08x}", terminal))
        text = _ESCAPE.sub(lambda escape: chr(_code(escape)), terminal[1:-1])
        return f"({' '.join(regex.terminal(re.escape(each)) for each in text)})"

    return _WORD.sub(spelled, normal)


def _has_extensions(ebnf: str) -> bool:
    """It reads the user's own text, so that a complaint is about that."""
    import xgrammar

    return bool(_EXTENSION.search(_TERMINAL.sub(" ", str(xgrammar.Grammar.from_ebnf(ebnf)))))


def _normal_form(ebnf: str) -> tuple[str, Callable[[re.Match[str]], str]]:
    """xgrammar's, with a stand-in for each string and class, and what gives those back as they were written.

    It would print some of them wrongly: `[\\^a]` as `[^a]`, and a string only up to a NUL.
    """
    import xgrammar

    numbers: dict[str, int] = {}

    def stand_in(match: re.Match[str]) -> str:
        if not (terminal := match["terminal"]):
            return match[0]
        character = f"\\U{_FIRST_STAND_IN + numbers.setdefault(terminal, len(numbers)):08x}"
        return f'"{character}"' if terminal[0] == '"' else f"[{character}-\\U0010ffff]"

    normal, terminals = str(xgrammar.Grammar.from_ebnf(_TERMINAL.sub(stand_in, ebnf))), list(numbers)
    return normal, lambda match: terminals[int(match[1], 16) - _FIRST_STAND_IN]


def _code(escape: re.Match[str]) -> int:
    if letter := escape["letter"]:
        return ord(_ESCAPED.get(letter, letter))
    return int(escape["x"] or escape["u"] or escape["U"], 16)
