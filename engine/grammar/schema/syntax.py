"""The terminals that differ between JSON and another notation: an object's punctuation, its keys, and strings."""

import json

from engine.grammar import regex
from engine.grammar.lark import NOTHING, Alternative, Lark, accepts, is_empty, literal
from engine.grammar.notation import CONTAINERS, LOOKS, PYTHON_WORDS, Notation
from engine.grammar.schema.scalars import scalar
from engine.grammar.schema.shape import Shape, written

# Whitespace is a space, or one line break and an indent: enough for any usual layout, and it cannot loop.
GAP = r"(?: |\n[ \t]{0,32})?"

# Its negation is plainly empty. That of any characters is searched, to the end of a string's maxLength.
_ANY_BYTES = f"(~{NOTHING})"
_SPACES = r"/[ \t\r\n]*/"


class JsonSyntax:
    in_json = True

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self.opener, self.comma, self.closer = (
            [lark.define(f"/{it}/")] for it in (rf"\{{{GAP}", f",{GAP}", rf"{GAP}\}}")
        )

    def names(self, shape: Shape) -> list[str]:
        return list(shape.names)

    def spelled(self, name: str) -> str:
        return written(name)[0]

    def keys(self, shapes: list[Shape]) -> str:
        """A terminal of the keys, as they are spelled, that have one of these shapes."""
        found = (scalar(each, "string", one_spelling=True, in_json=self.in_json) for each in shapes)
        return " | ".join(filter(None, found)) or NOTHING

    def key(self, terminal: str) -> Alternative:
        """All that comes before a member's value."""
        return [terminal if terminal.startswith('"') else self._lark.define(terminal), self._lark.define("/: ?/")]

    def scalar(self, shape: Shape, kind: str) -> str | None:
        return scalar(shape, kind)

    def constant(self, text: str) -> str:
        """A scalar's JSON, as it is written here."""
        return text


class NotationSyntax(JsonSyntax):
    in_json = False

    def __init__(self, lark: Lark, notation: Notation) -> None:
        self._lark, self.notation = lark, notation
        marks = notation.opener, notation.separator, notation.closer
        self.opener, self.comma, self.closer = ([literal(each)] * bool(each) for each in marks)

    def names(self, shape: Shape) -> list[str]:
        return sorted(shape.names, key=str.lower) if self.notation.sorts_keys else list(shape.names)

    def spelled(self, name: str) -> str:
        return name

    def keys(self, shapes: list[Shape]) -> str:
        unread = regex.terminal(r"""(?s)[ \t\r"'].*|.*[ \t\r]""")  # a reader would take these characters off
        return f"({super().keys(shapes)}) & {regex.terminal(self.notation.key_character + '+')} & ~{unread}"

    def key(self, terminal: str) -> Alternative:
        before, after = literal(self.notation.before_key), literal(self.notation.after_key)
        return [self._lark.define(f"{before} ({terminal}) {after}")]

    def scalar(self, shape: Shape, kind: str) -> str | None:
        if kind in ("boolean", "null") and (terminal := scalar(shape, kind)):
            return " | ".join(
                [terminal, *(literal(it) for it, word in PYTHON_WORDS.items() if accepts(terminal, word))]
            )
        if kind != "string":
            return scalar(shape, kind)
        text = _closed(scalar(shape, kind, in_json=False), self.notation.quote)
        return text and f"{literal(self.notation.quote)} ({text})"

    def constant(self, text: str) -> str:
        return self.notation.quote.join(["", json.loads(text), ""]) if text.startswith('"') else text

    def with_end(self, shape: Shape, kind: str, types: list[str]) -> str | None:
        """A scalar and what follows it, as one terminal, or the lexer would read on as if it were a string.

        A string must not look like another of the `types` that it will be read by.
        """
        if kind != "string":
            return (terminal := self.scalar(shape, kind)) and f"({terminal}) {literal(self.notation.after_value)}"
        text = scalar(shape, "string", in_json=False)
        for type in sorted(LOOKS.keys() & types) if text else ():
            rest = _ANY_BYTES if type in CONTAINERS else _SPACES
            text = f"({text}) & ~({_SPACES} {regex.terminal(LOOKS[type])} {rest})"
        return _closed(text, self.notation.after_value)


def _closed(text: str | None, end: str) -> str | None:
    """One terminal with its end, so that the lexer knows where to stop. None if every such text holds that end."""
    banned = f"{_ANY_BYTES} {literal(end.strip())} {_ANY_BYTES}"
    return None if not text or is_empty(text := f"({text}) & ~({banned})") else f"({text}) {literal(end)}"
