"""How an object is written where that is not JSON. A grammar enforces it, and the server reads it back."""

import re

from msgspec import Struct

_NUMBER = r"-?(?:0|[1-9][0-9]*)"
# Where strings have no quotes, a text that looks like this is of that type, if its property may be.
LOOKS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _NUMBER,
    "number": _NUMBER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
    "array": r"\[",
    "object": r"\{",
}
CONTAINERS = "array", "object"  # their looks are only how they begin
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # some templates write these
TYPES = frozenset({"string", *LOOKS})


class Notation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The opener, members with the separator between them, and the closer. Keys have no quotes."""

    opener: str = ""
    before_key: str = ""
    after_key: str
    after_value: str = ""  # with this, a member that is a string has no quotes either, and any other is JSON
    before_string: str = ""  # with these two, such a member says which it is
    before_other: str = ""
    empty: str = ""  # may stand where there are no members
    separator: str = ""
    closer: str = ""
    quote: str = ""  # with this, strings have no escapes, and nested objects are in this notation too
    sorts_keys: bool = False

    @property
    def key_character(self) -> str:
        return f"[^{re.escape('<' + self.after_key[:1] + self.separator.strip() + self.closer)}\\n]"
