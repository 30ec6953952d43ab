"""One setting as users spell it: its names, and the text of its values."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from baton.usage import first_word
from engine.errors import LaunchError
from engine.settings import GROUPS, SECRETS

KEY_FILES = {f"{name}_file": name for name in SECRETS}
NEVER_EMPTY = {*SECRETS, *KEY_FILES}  # an unset shell variable must not leave a server open
HTTP_KEYS = ("api_key", "admin_api_key")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Option:
    name: str
    aliases: tuple[str, ...]
    kind: type
    choices: tuple[Any, ...]
    default: Any
    help: str
    replaces: tuple[str, ...] = ()  # other ways to say the same, which it overrides as it does a weaker value

    def parse(self, text: str, source: str) -> Any:
        """The value that `text` spells. `source` tells the user where it came from."""
        if self.name in SECRETS:
            return checked_key(text, source)
        items = re.findall(r"[^,\s]+", text)
        if self.kind is list and (listed := re.fullmatch(r"""\s*\[\s*(["'].*["'])?\s*\]\s*""", text, re.DOTALL)):
            return re.findall(r"""[^,\s"']+""", listed[1] or "")  # JSON, as vLLM takes it
        if not items and (self.name in KEY_FILES or self.kind is list):
            raise LaunchError(f"{source} is empty")
        if self.kind is list:
            return items
        word = text.strip().lower()
        try:
            if self.choices:
                return {str(choice).lower(): choice for choice in self.choices}[word]
            value = _BOOLEANS[word] if self.kind is bool else self.kind(text)
            if self.kind is not float or math.isfinite(value):
                return value
        except (KeyError, ValueError):
            pass
        expected = {bool: "true or false", int: "a whole number", float: "a number"}.get(self.kind)
        if self.choices:
            expected = "one of " + ", ".join(map(str, self.choices))
        shown = first_word(text)
        raise LaunchError(f"{source} must be {expected}, got {shown!r}" + " and more" * (shown != text.strip()))


def checked_key(text: str, source: str) -> str:
    """No message may quote the text."""
    if not (key := text.strip()):
        raise LaunchError(f"{source} is empty; give a key, or leave the setting out")
    if not re.fullmatch(r"[!-~]+", key):
        raise LaunchError(f"{source} must hold only the key: one word of ASCII letters, digits and punctuation")
    if key[0] == key[-1] in "'\"":
        raise LaunchError(f"{source} must hold the key without quotes")
    return key


def options_of(group: Any, **replaces: tuple[str, ...]) -> list[Option]:
    """`group` is a dataclass whose fields are made by `setting`."""
    options, hints = [], get_type_hints(group)
    for each in fields(group):
        hint = hints[each.name]
        if type(None) in get_args(hint):
            hint = get_args(hint)[0]
        choices = get_args(hint) if get_origin(hint) is Literal else ()
        kind = type(choices[0]) if choices else get_origin(hint) or hint
        aliases, help = each.metadata["aliases"], each.metadata["help"]
        options.append(Option(each.name, aliases, kind, choices, each.default, help, replaces.get(each.name, ())))
    return options


def by_name(options: Iterable[Option]) -> dict[str, Option]:
    return {name: option for option in options for name in (*option.aliases, option.name)}


_RIVALS = {one: (other,) for file, key in KEY_FILES.items() for one, other in ((file, key), (key, file))}
SETTINGS = [option for group in GROUPS.values() for option in options_of(group, **_RIVALS)]
