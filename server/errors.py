"""What the core raises besides a plain RequestError and the fleet's own refusals. Each API words them in its way."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from engine.errors import RequestError


class UnknownModel(RequestError):
    pass


class GenerationFailed(Exception):
    """The request is not at fault, and may be sent again."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def spelled(names: Mapping[str, str]) -> Iterator[None]:
    """Rename the field of a RequestError from the engine's spelling to the caller's."""
    try:
        yield
    except RequestError as error:
        error.field = names.get(error.field, error.field)
        raise
