"""Checks the values that users write, in flags, config files and traces alike."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from engine.errors import LaunchError, suggestion


class LoadError(LaunchError):
    """`field` names the value at fault, so that a caller can spell it as a flag or find its line."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field
        self.problem = problem


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def number(field: str, value: Any, *, zero: bool = False) -> float:
    """A finite number above 0, or from 0 with `zero`. Text that spells one will do."""
    try:
        found = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if not math.isfinite(found) or found < 0 or (found == 0 and not zero):
        raise LoadError(field, f"must be a number {'of at least' if zero else 'above'} 0, got {shown(value)}")
    return found


def whole(field: str, value: Any, least: int = 1, most: int | None = None) -> int:
    try:
        found = int(value) if isinstance(value, str) or int(value) == value else None
    except (TypeError, ValueError, OverflowError):
        found = None
    if found is None or isinstance(value, bool) or found < least:
        raise LoadError(field, f"must be a whole number of at least {least}, got {shown(value)}")
    if most is not None and found > most:
        raise LoadError(field, f"must be at most {most:,}, got {shown(value)}")
    return found


def known_values(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The values that are not null, by their names with underscores."""
    found = {}
    for key, value in values.items():
        if (name := str(key).strip().lower().replace("-", "_")) not in names:
            near = suggestion(name, names)
            hint = f"did you mean {near}?" if near else f"the keys are {', '.join(names)}"
            raise LoadError(str(key), f"is not known; {hint}")
        if value is not None:
            found[name] = value
    return found
