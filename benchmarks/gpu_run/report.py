"""The report's file, and its text."""

import json
from pathlib import Path
from typing import Any

from engine.machine.files import write_whole

VERSION = 1
_ERROR_LINES, _ERRORS, _LOG_LINES, _TABLE_ROWS = 6, 5, 25, 16


def read(path: Path) -> dict[str, Any]:
    value = json.loads(path.read_bytes()) if path.exists() else {}
    if not isinstance(value, dict):
        raise ValueError("it is not a report")
    return value


def write(path: Path, value: dict[str, Any]) -> None:
    write_whole(path, lambda partial: partial.write_text(json.dumps(value, indent=1)))


def summary(name: str, stage: dict[str, Any], out: Path) -> str:
    checks = stage.get("checks", [])
    failed = [each for each in checks if each["error"]]
    lines = [f"{name}: {stage['status']} in {stage['seconds']} s; {len(checks) - len(failed)} of {len(checks)} checks"]
    for check in failed[:_ERRORS]:
        lines += [f"  FAILED {check['name']}", *_last(check["error"], _ERROR_LINES)]
    if stage["status"] != "passed" and not failed:
        lines += _last((out / stage["log"]).read_text(errors="replace"), _LOG_LINES)
    for title, rows in stage.get("tables", {}).items():
        if not title.startswith("all "):  # those are for the file alone
            lines += ["", f"  {title}", *_table(rows[:_TABLE_ROWS])]
    return "\n".join(lines) + "\n"


def _last(text: str, count: int) -> list[str]:
    return [f"    {line[:200]}" for line in text.strip().splitlines()[-count:]]


def _table(rows: list[dict[str, Any]]) -> list[str]:
    columns = [[key, *(_cell(row.get(key)) for row in rows)] for key in {key: 0 for row in rows for key in row}]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return ["    " + "  ".join(line) for line in zip(*padded, strict=True)]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
    return "-" if value is None else str(value)
