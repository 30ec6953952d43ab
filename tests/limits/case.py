"""What a row of the table is, and where its limit is read: in the docs, so that they are what is tested."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

DOCS = Path(__file__).parents[2] / "docs"
CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
WORKS = "it works"

_UNITS = {"": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_WORDS = {"each": 1, "one": 1, "two": 2, "three": 3, "six": 6, "eight": 8, "eighth": 8}
_WORDS |= {"half": 1 / 2, "Half": 1 / 2, "A quarter": 1 / 4, "a fifth": 1 / 5, "an eighth": 1 / 8}
_AMOUNT = r"(-?\d[\d,]*(?:\.\d+)?)(?: (s|[KMG]iB)\b)?"


@dataclass(frozen=True)
class Case:
    limit: str  # a row of the reference, up to its first comma or full stop; a flag; or words of a page, with # in them
    shape: str
    rig: str  # the method of `Rigs` that gives what it is tried on
    trial: Callable[[Any, Any], tuple[str, str]]  # given that and the limit: what happens within it, and past it
    refusal: str  # a regular expression, in which # is the limit
    mebibytes: int = 64  # by which each of the rig's processes may grow

    @property
    def value(self):
        if "#" not in self.limit:
            return (listed_limits() | flag_limits())[self.limit]
        prose = " ".join(" ".join(page.read_text() for page in sorted(DOCS.glob("*.md"))).split())
        found = re.search(re.escape(self.limit).replace(r"\#", rf"(?:({'|'.join(_WORDS)})\b|{_AMOUNT})"), prose)
        assert found, f"the docs no longer say {self.limit!r}"
        return _WORDS.get(found[1]) or _number(found[2], found[3])


@cache
def listed_limits():
    rows = re.findall(rf"^\| (.*) \| {_AMOUNT} \|$", _section("## Limits"), re.MULTILINE)
    assert len(rows) == _section("## Limits").count("\n| ") - 1, "a row has a unit that is not known here"
    limits = {re.split("[,.] ", what)[0]: _number(*amount) for what, *amount in rows}
    assert len(limits) == len(rows), "two rows begin alike"
    return limits


@cache
def flag_limits():
    """The defaults of those past which something is refused. The scheduler's flags only make requests wait."""
    flags = _section("### Admission") + _section("### LoRA")
    rows = re.findall(r"^\| `(--max-[\w-]+)`(?!.* wait).* Default: `(\d+)`", flags, re.MULTILINE)
    return {flag: int(default) for flag, default in rows}


def _section(heading):
    return (DOCS / "reference.md").read_text().split(f"\n{heading}\n")[1].split("\n#")[0]


def _number(digits, unit):
    number = float(digits.replace(",", "")) * _UNITS[unit or ""]
    return int(number) if number.is_integer() else number


def around(attempt, step=1):
    """A trial from `attempt(rig, size)`. The refusal comes first, so that the other shows that it did no harm."""

    def trial(rig, limit):
        past = attempt(rig, limit + step)
        return attempt(rig, limit), past

    return trial


def reaching(measure):
    """A trial from `measure(rig, limit)`, which presses past a limit that refuses nothing, and says how far it got."""

    def trial(rig, limit):
        reached = measure(rig, limit)
        return tuple(WORKS if reached >= size else f"it stops at {reached}" for size in (limit, limit + 1))

    return trial


def send(fleet, path, body, **options):
    content = msgspec.json.encode(body) if isinstance(body, dict) else body
    return fleet.http.post(fleet.url + path, content=content, **options)


def outcome(response):
    if response.status_code != 200:
        return f"{response.status_code} {response.text[:1000]}"
    return response.text[-1000:] if b'"error":{' in response.content[-1000:] else WORKS  # as a stream may end


def posting(path, body_of, step=1):
    return around(lambda fleet, size: outcome(send(fleet, path, body_of(size))), step)
