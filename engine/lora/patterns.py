"""The keys of `rank_pattern` and `alpha_pattern`: regular expressions for the end of a module's name.

They come from an adapter's author, and one that backtracks could hold a worker for years. So those that leave any
choice go to pydantic's engine, whose time is linear.
"""

import re
from collections.abc import Callable, Collection
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

MOST_PATTERNS = 4096  #: Keys in an adapter's `rank_pattern` and `alpha_pattern`
MOST_EXPRESSIONS = 256  #: Those that repeat or choose, and are not just a name
LONGEST_PATTERN = 1024  #: Characters in one such key
_CHOICE = re.compile(r"[*+?{|(]")


def check_patterns(patterns: Collection[str]) -> None:
    """Raises ValueError."""
    if len(patterns) > MOST_PATTERNS or sum(bool(_CHOICE.search(each)) for each in patterns) > MOST_EXPRESSIONS:
        raise ValueError(f"it may have {MOST_PATTERNS} patterns, of which {MOST_EXPRESSIONS} may be more than a name")
    for pattern in patterns:
        if len(pattern) > LONGEST_PATTERN:
            raise ValueError(f"a pattern has more than {LONGEST_PATTERN} characters")
        try:
            matches(pattern, "")
        except (re.error, SchemaError) as error:
            reason = str(error).splitlines()[-1].strip().removeprefix("error: ")
            raise ValueError(f"the pattern {pattern!r:.80} cannot be used: {reason:.120}") from None


def matches(pattern: str, module: str) -> bool:
    return bool(_matcher(pattern)(module))


@lru_cache(MOST_PATTERNS)  # that of `re` is too small for an adapter that gives each module a rank
def _matcher(pattern: str) -> Callable[[str], object]:
    whole = rf"^(?:(.*\.)?({pattern})$)"
    if _CHOICE.search(pattern):
        return SchemaValidator(core_schema.str_schema(pattern=whole)).isinstance_python
    return re.compile(whole).match  # it needs less memory
