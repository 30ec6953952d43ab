"""One setting as users spell it: its names, and the text of its values."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

import click

from baton.options.adapter_paths import adapter_paths
from baton.usage import first_word
from engine.errors import LaunchError
from engine.settings import GROUPS, SECRETS

CONFIG_VARIABLE = "BATON_CONFIG"
KEY_FILES = {f"{name}_file": name for name in SECRETS}
NEVER_EMPTY = {*SECRETS, *KEY_FILES}  # an unset shell variable must not leave a server open
HTTP_KEYS = ("api_key", "admin_api_key")
_RIVALS = {one: (other,) for file, key in KEY_FILES.items() for one, other in ((file, key), (key, file))}
_TYPES: dict[type, Any] = {bool: click.BOOL, int: click.INT, float: click.FLOAT}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
_SPELLINGS = {"dtype": {"half": "float16", "float": "float32"}}  # vLLM's and SGLang's
_IN_TOKENS = "context_length", "max_total_tokens", "chunked_prefill_size"
_UNITS = {"k": 1000, "K": 1 << 10, "m": 10**6, "M": 1 << 20}  # as in vLLM


def variable_of(name: str) -> str:
    return "BATON_" + name.upper()


@dataclass(frozen=True)
class Option:
    name: str
    aliases: tuple[str, ...]
    kind: Any  # of each item, in a list. A class of our own has `parse(source, text)`
    is_list: bool
    choices: tuple[str, ...]
    default: Any
    help: str
    replaces: tuple[str, ...] = ()  # other ways to say the same, which it overrides as it does a weaker value

    @property
    def takes_json(self) -> bool:
        """Another server's flag may, and its `kind` is no class."""
        return self.name == "lora_paths" or not isinstance(self.kind, type)

    def parse(self, text: str, source: str) -> Any:
        """The value that `text` spells. `source` tells the user where it came from."""
        if self.name in SECRETS:
            return checked_key(text, source)
        if self.name == "lora_paths":
            return adapter_paths(text, source)
        if self.is_list and (listed := re.fullmatch(r"""\s*\[\s*(["'].*["'])?\s*\]\s*""", text, re.DOTALL)):
            items = re.findall(r"""[^,\s"']+""", listed[1] or "")  # JSON, as vLLM takes it
        elif not (items := re.findall(r"[^,\s]+", text)) and (self.is_list or self.name in KEY_FILES):
            raise LaunchError(f"{source} is empty")
        return [self._parse_one(each, source) for each in items] if self.is_list else self._parse_one(text, source)

    def _parse_one(self, text: str, source: str) -> Any:
        if not self.choices and self.kind not in _EXPECTED:
            return text if self.kind is str else self.kind.parse(source, text)
        word = text.strip()
        if self.name == "context_length" and word in ("auto", "-1"):
            return None
        if self.name in _IN_TOKENS and (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", word)):
            return round(float(found[1]) * _UNITS[found[2]])
        kind: Any = _TYPES.get(self.kind) or click.Choice(self.choices, case_sensitive=False)
        with suppress(click.BadParameter):  # its message would quote all of the text
            if spelled := _SPELLINGS.get(self.name, {}).get(word.lower()):
                return spelled
            if word and (self.kind is not float or math.isfinite(kind(word))):
                return kind(word)
        expected, shown = _EXPECTED.get(self.kind, f"one of {', '.join(self.choices)}"), first_word(text)
        problem = f"{source} must be {expected}, got {shown!r}" + " and more" * (shown != word)
        raise LaunchError(problem + "; a quantized checkpoint needs no flag" * (self.name == "quantization"))


def checked_key(text: str, source: str) -> str:
    """No message may quote the text."""
    if not (key := text.strip()):
        raise LaunchError(f"{source} is empty; give a key, or leave the setting out")
    if not re.fullmatch(r"[!-~]+", key):
        raise LaunchError(f"{source} must hold only the key: one word of ASCII letters, digits and punctuation")
    if key[0] == key[-1] in "'\"":
        raise LaunchError(f"{source} must hold the key without quotes")
    if re.fullmatch(r"\$([A-Z_]+|\{.+\}|\([A-Z_]+\))", key):  # anyone could guess it
        raise LaunchError(f"{source} names a variable, which is not expanded; give the key, or set its BATON_ variable")
    if re.match(r"[A-Z_]+_KEY=[^=]", key):
        raise LaunchError(f"{source} must hold only the key, with no NAME= before it")
    return key


def options_of(group: Any, **replaces: tuple[str, ...]) -> list[Option]:
    """`group` is a `SettingsGroup`."""
    options = []
    for each in fields(group):
        hint = get_args(each.type)[0] if type(None) in get_args(each.type) else each.type
        choices, is_list = get_args(hint) if get_origin(hint) is Literal else (), get_origin(hint) is list
        kind = str if choices else get_args(hint)[0] if is_list else hint
        aliases, help, rivals = each.metadata["aliases"], each.metadata["help"], (_RIVALS | replaces).get(each.name, ())
        options.append(Option(each.name, aliases, kind, is_list, choices, each.default, help, rivals))
    return options


def settings_besides(options: Iterable[Option]) -> list[Option]:
    """The rest of what a server's config file may hold."""
    names = by_name(options)
    return [each for each in SETTINGS if each.name not in names]


def by_name(options: Iterable[Option]) -> dict[str, Option]:
    return {name: option for option in options for name in (option.name, *option.aliases)}


SETTINGS = [option for group in GROUPS.values() for option in options_of(group)]
