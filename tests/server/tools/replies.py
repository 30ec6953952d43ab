"""Replies in any format, well formed or damaged. Each ☃ in one stands for text that must not be lost."""

import json

from server.tools.types import argument_types
from tests.mutations import damaged

MARK = "☃"
PARAMETERS = {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}
NAMES, TYPES = frozenset({"f", "get.time"}), {"f": argument_types(PARAMETERS)}
_VALUES = ["☃ 1", '☃"}\\', "", 12, -0.5, None, True, ["☃", None], {"☃": [{"a": "☃\n🦜"}, []]}]
_NOISE = [*"{}[]()\"',:;=<>\\ \n☃", "☃ ☃", '"name"', '"arguments"', "\\u", "\\ud83d", "None", "1e", "f"]


def some_reply(rng, calls, reasoning, damage):
    channels = calls.channels or reasoning.channels
    joint = channels.end + channels.start + channels.role if channels else ""
    answer = channels.header(channels.answer) + "☃" if channels else "☃ ".join(reasoning.around_answer)
    thought = [
        f"{reasoning.opener}\n☃\n{joint or reasoning.closer}\n\n",
        f"{reasoning.opener}☃",
        f"☃{reasoning.closer}",
    ]
    sections = [_section(rng, calls) for _ in range(2)]
    text = rng.choice(["", "", *thought]) + rng.choice([sections[0].removeprefix(calls.marker), "", "", ""])
    text += joint.join(rng.choices([*sections * 2, answer, answer + "\n"], k=rng.choice([0, 1, 2, 2, 3])))
    noise = [*_NOISE, *calls.markers, *reasoning.markers, calls.head % "f", calls.closer, calls.tail]
    for _ in range(damage):
        text = damaged(rng, text, noise)
    return text[: rng.randint(0, len(text))] if rng.random() < 0.3 else text


def _section(rng, format):
    parts, count = [], 1 if format.channels else rng.randint(1, 2)
    for _ in range(count):
        members = {key: rng.choice(_VALUES) for key in rng.sample("sn☃", rng.randint(0, 3))}
        parts += [rng.choice(["f", "f", "get.time", "g"]), _written(rng, members, format.notation)]
    return format.frame(count) % tuple(parts)


def _written(rng, value, notation):
    if notation and notation.quote and isinstance(value, str):
        return notation.quote + value + notation.quote
    if notation and notation.quote and isinstance(value, list):
        return f"[{','.join(_written(rng, each, notation) for each in value)}]"
    if not (notation and isinstance(value, dict)):
        return json.dumps(value, ensure_ascii=False, indent=rng.choice([None, None, 1]))
    members = (notation.before_key + key + notation.after_key + _member(rng, it, notation) for key, it in value.items())
    return notation.opener + notation.separator.join(members) + notation.closer


def _member(rng, value, notation):
    if notation.quote:
        return _written(rng, value, notation)
    if notation.after_value and isinstance(value, str):
        return notation.before_string + value + notation.after_value
    return notation.before_other + rng.choice([repr(value), _written(rng, value, None)]) + notation.after_value
