"""Each kind of grammar source, as an xgrammar grammar."""

from typing import Any

from engine.grammar.native import library
from engine.request import Grammar


def parse(grammar: Grammar) -> Any:
    native = library().Grammar
    if grammar.kind == "json_schema":
        return native.from_json_schema(grammar.source, True, None, None, True, 8, False, False)
    if grammar.kind == "regex":
        return native.from_regex(grammar.source, False)
    if grammar.kind == "ebnf":
        return native.from_ebnf(grammar.source, "root")
    return native.from_structural_tag(grammar.source)
