"""The two errors that users see. Anything else is a bug."""

import difflib
from collections.abc import Iterable


class LaunchError(Exception):
    """A process cannot start. The message is one line and says what to change."""


class RequestError(Exception):
    """A request is refused. `field` names the part at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


class PromptTooLong(RequestError):
    """Agents shorten their history when they are told of this in their API's words."""

    def __init__(self, problem: str, context_length: int, tokens: int | None = None) -> None:
        """`tokens` is None if the text was too long to be worth tokenizing."""
        super().__init__("prompt", problem)
        self.context_length = context_length
        self.tokens = tokens


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` is most likely a slip for."""
    return next(iter(difflib.get_close_matches(name, known, 1, cutoff)), None)
