"""Reads a user's prompts: one on each line, as plain text or as JSON, or all in one JSON list, or in a table."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.json_file import at_line, numbered_lines
from engine.errors import LaunchError

Messages = list[dict[str, Any]]

_TEXT_KEYS = "prompt", "text", "question", "instruction"
_KEYS = "messages", "conversations", *_TEXT_KEYS
_COLUMNS = *_TEXT_KEYS, "input"  # a cell of messages would be taken for a user's words
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT files name them
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def parse_prompts(path: Path, text: str) -> Iterator[tuple[int, Messages]]:
    """Each prompt's line number, and its conversation up to the last message of the user."""
    items = _table_rows(path, text) if path.suffix.lower() in (".csv", ".tsv") else _list_items(path, text)
    lines = numbered_lines(text) if items is None else items
    if not lines:
        raise LaunchError(f"{path} holds no prompts")
    is_json = items or path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _is_object(lines[0][1])
    for number, line in lines:
        with at_line(path, number):
            yield number, _conversation(json.loads(line) if is_json else line)


def _table_rows(path: Path, text: str) -> list[tuple[int, str]]:
    """Each as JSON, with the number of its last line. A column is named as a key would be."""
    header = text.partition("\n")[0]
    for delimiter in "\t,;" if path.suffix.lower() == ".tsv" else ",;\t":  # with one column, the first
        if any(each.strip().strip('"').lower() in _TEXT_KEYS for each in header.split(delimiter)):
            break
    else:
        raise LaunchError(f"{path} needs a first row that names a column {', '.join(_TEXT_KEYS)}, or the suffix .txt")
    # Unless it is strict, a quote that is never closed makes one prompt of the rest of the file.
    rows, found, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True), [], 1
    try:
        names = [each.strip().lower() for each in next(rows)]
        for row in filter(any, rows):
            found.append((line := rows.line_num, row))
    except csv.Error as error:
        raise LaunchError(f"{path}, after line {line}: not a valid table ({error})") from None
    if long := next((line for line, row in found if len(row) > len(names)), None):
        raise LaunchError(f"{path}, line {long}: a prompt that has a {delimiter!r} needs quotes")
    kept = {name: place for place, name in enumerate(names) if name in _COLUMNS}
    return [(line, json.dumps({name: row[at] for name, at in kept.items() if at < len(row)})) for line, row in found]


def _list_items(path: Path, text: str) -> list[tuple[int, str]] | None:
    """If the whole file is a JSON list of prompts, the line number and the text of each."""
    try:
        items = json.loads(text) if text.lstrip().startswith("[") else None
    except json.JSONDecodeError as error:
        if text.split(maxsplit=1)[0] == "[" and path.suffix.lower() == ".json":
            raise LaunchError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        return None
    except (ValueError, RecursionError):
        return None
    if items is None or any(isinstance(each, dict) and not each.keys() & _KEYS for each in items[:1]):
        return None  # a list of messages is one conversation
    found: list[tuple[int, str]] = []
    decoder, start, end = json.JSONDecoder(), 0, text.index("[") + 1
    for _ in items:
        line, counted = found[-1][0] if found else 1, start
        start = _BETWEEN_ITEMS.match(text, end).end()  # type: ignore[union-attr]
        end = decoder.raw_decode(text, start)[1]
        found.append((line + text.count("\n", counted, start), text[start:end]))
    return found


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _conversation(value: Any) -> Messages:
    if isinstance(value, dict):
        key = next((key for key in _KEYS if value.get(key) is not None), None)
        if key is None:
            raise ValueError(f"the object needs one of the keys {', '.join(_KEYS)}")
        extra, value = value.get("input") if key == "instruction" else None, value[key]
        if extra and isinstance(extra, str) and isinstance(value, str):
            value += f"\n\n{extra}"
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise ValueError("a prompt must be a string or a list of messages")
    messages = [_message(each) for each in value]
    while messages and messages[-1]["role"] == "assistant":  # the head learns from the model's own replies
        messages.pop()
    if not any(each["role"] == "user" and each["content"].strip() for each in messages):
        raise ValueError("the prompt has no text from the role 'user'")
    return messages


def _message(raw: Any) -> dict[str, Any]:
    if not isinstance(raw, dict) or not isinstance(role := raw.get("role", raw.get("from")), str):
        raise ValueError("a message must be an object with a role and content")
    content = raw.get("content", raw.get("value")) or ""
    if isinstance(content, list) and all(isinstance(each, dict) and "text" in each for each in content):
        content = "\n".join(str(each["text"]) for each in content if each["text"])  # as the server does
    if not isinstance(content, str):
        raise ValueError("a message's content must be text")
    content.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    role = role.strip().lower()
    return raw | {"role": _ROLES.get(role, role), "content": content}
