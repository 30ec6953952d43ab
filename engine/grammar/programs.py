"""Each kind of grammar, as programs for the two libraries. Only a compile process runs this."""

import json
import re
from itertools import groupby

import msgspec

from engine.grammar import regex
from engine.grammar.ebnf import as_lark, vetted_ebnf, with_repeats_inlined
from engine.grammar.errors import GrammarError
from engine.grammar.lark import ANY_TEXT, Alternative, Lark, counts, is_empty, literal
from engine.grammar.libraries import Program
from engine.grammar.schema.values import schema_rule
from engine.grammar.tags import Format, vetted_tag
from engine.request import Grammar

MOST_PARSERS = 8
_COUNTS = {"optional": (0, 1), "plus": (1, -1), "star": (0, -1)}


def programs(grammar: Grammar) -> list[Program]:
    """A text is allowed if any of them allows it."""
    if grammar.kind == "ebnf":
        return [("ebnf", with_repeats_inlined(vetted_ebnf(grammar.source)))]
    if grammar.kind == "regex":
        return [_program({"type": "regex", "pattern": grammar.source})]
    try:
        given = msgspec.json.decode(grammar.source)  # unlike json, it refuses NaN and lone surrogates
    except msgspec.DecodeError as error:
        raise GrammarError(f"it is not valid JSON: {error}") from None
    root = vetted_tag(given) if grammar.kind == "structural_tag" else {"type": "json_schema", "json_schema": given}
    # llguidance's lexer follows the longest match, so of a call and content that begin alike it would lose one.
    *before, last = root["elements"] if root["type"] == "sequence" else [root]
    options = last["elements"] if last["type"] == "or" and len(last["elements"]) <= MOST_PARSERS else [last]
    return [_program({"type": "sequence", "elements": [*before, each]}) for each in options]


def _program(format: Format) -> Program:
    text = json.dumps({"type": "structural_tag", "format": format}, ensure_ascii=False, default=msgspec.to_builtins)
    if '"type": "grammar"' in text and not re.search('"type": "(json_schema|regex)"', text):
        return "tag", text
    lark = Lark()
    start = _Formats(lark).joined(format)
    return "lark", "\n".join([f"start: {start}", *lark.lines])


class _Formats:
    """Whatever is regular becomes one terminal, inside which the lexer has no choice to get wrong."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._endless: set[str] = set()

    def joined(self, format: Format, ends: tuple[str, ...] = ()) -> str:
        return self._join(self._parts(format, ends))

    def _define(self, body: str, parts: list[str]) -> str:
        return self._lark.define(body, "T" if all(each[0] == "T" for each in parts) else "r")

    def _join(self, parts: Alternative) -> str:
        runs, names = [list(run) for _, run in groupby(parts, lambda name: name[0] == "T")], []
        for run in runs:
            name = run[0] if len(run) == 1 else self._define(" ".join(run), run)
            stops = run is not runs[-1] and self._endless.intersection(run)  # at its first chance, or it never would
            names.append(self._lark.define(f"{name} & ~({name} /(?s:.+)/)") if stops else name)
        return names[0] if len(names) == 1 else self._define(" ".join(names) or '""', names)

    def _either(self, names: list[str]) -> str:
        return self._define(" | ".join(names), names)

    def _repeat(self, name: str, least: int, most: int | None) -> str:
        return self._define(name + counts(least, most) if most != 0 else '""', [name])

    def _text(self, *options: str) -> str:
        return self._lark.define(" | ".join(map(literal, options)))

    def _free(self, banned: tuple[str, ...], then: str = "") -> str:
        """Text without those, or up to a trigger, which is among them."""
        bans = f" & ~({ANY_TEXT} {self._text(*banned)} /(?s:.{'+' if then else '*'})/)" if banned else ""
        return self._lark.define(f"({ANY_TEXT} {literal(then)}){bans}")

    def _parts(self, format: Format, ends: tuple[str, ...]) -> Alternative:
        """`ends` close the tag around it, so free text cannot hold them."""
        match format["type"]:
            case "const_string":
                return [self._text(format["value"])]
            case "json_schema":
                return [self._schema(format)]
            case "regex":
                return [self._lark.define(_regex(format["pattern"]))]
            case "grammar":
                return [self._lark.define(f"%lark {{\n{as_lark(format['grammar'])}\n}}", "r")]
            case "any_text":
                text = self._free((*ends, *format.get("excludes", ())))
                self._endless.update([text] * (not ends))
                return [text]
            case "sequence":
                return [part for each in format["elements"] for part in self._parts(each, ends)]
            case "or":
                return [self._either([self.joined(each, ends) for each in format["elements"]])]
            case "tag":
                closers = [format["end"]] if isinstance(format["end"], str) else format["end"]
                content = self._parts(format["content"], tuple(filter(None, closers)) or ends)
                return [self._text(format["begin"]), *content, self._text(*closers)]
            case "tags_with_separator":
                tag = self._either([self.joined(each) for each in format["tags"]])
                further = self._join([self._text(format["separator"]), tag])
                further = self._repeat(further, 0, 0 if format.get("stop_after_first") else None)
                return [self._repeat(self._join([tag, further]), int(format.get("at_least_one", False)), 1)]
            case "triggered_tags":
                return self._triggered(format, (*ends, *format["triggers"], *format.get("excludes", ())))
        least, most = _COUNTS.get(format["type"]) or (format["min"], format["max"])
        return [self._repeat(self.joined(format["content"], ends), least, None if most < 0 else most)]

    def _triggered(self, format: Format, banned: tuple[str, ...]) -> Alternative:
        first, later = [], []
        for tag in format["tags"]:
            if len(triggers := [each for each in format["triggers"] if each and tag["begin"].startswith(each)]) != 1:
                raise GrammarError(f"the tag {tag['begin'][:64]!r} must begin with exactly one trigger")
            rest = self._parts(tag | {"begin": tag["begin"].removeprefix(triggers[0])}, ())
            first.append(self._join([self._text(triggers[0]), *rest]))
            later.append(self._join([self._free(banned, triggers[0]), *rest]))
        opening = [self._either(first)] if format.get("at_least_one") else []
        if format.get("stop_after_first"):
            return opening or [self._either([self._free(banned), *later])]
        return [*opening, self._repeat(self._either(later), 0, None), self._free(banned)]

    def _schema(self, format: Format) -> str:
        try:
            flags = (
                format.get("lenient", False),
                format.get("closed", True),
                format.get("notation"),
                format.get("types"),
            )
            return schema_rule(self._lark, format["json_schema"], format.get("label", "#")[:200], *flags)
        except GrammarError:
            if "fallback" not in format:
                raise
            kept = {name: format[name] for name in format.keys() & {"closed", "notation"}}
            return self._schema(kept | {"json_schema": format["fallback"]})


def _regex(pattern: str) -> str:
    try:
        terminal = regex.terminal(pattern)
        # Only a negation can match what is no text. llguidance searches an intersection byte by byte, within a limit.
        if is_empty(f"{terminal} & {ANY_TEXT}" if "~" in terminal else terminal):
            raise GrammarError("matches nothing")
    except GrammarError as error:
        raise GrammarError(f"the pattern {error}") from None
    return terminal
