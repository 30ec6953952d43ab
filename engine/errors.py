"""The two errors that users see. Anything else is a bug."""


class LaunchError(Exception):
    """A process cannot start. The message is one line and says what to change."""


class RequestError(Exception):
    """A request is refused. `field` names the part at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field
        self.problem = problem
