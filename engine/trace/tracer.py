"""The spans that the code marks for `--profile`."""

from contextlib import AbstractContextManager
from typing import Literal, cast

from engine.schedule.plan import Plan

Span = AbstractContextManager[object]
StreamName = Literal["forward", "schedule", "copy"]


class _Untimed:
    """As `nullcontext`, but a step enters a dozen, and this builtin takes any arguments without running Python."""

    __enter__ = __exit__ = "".format


_UNTIMED = cast(Span, _Untimed())


class Tracer:
    """This one records nothing, and reads no clock."""

    def host(self, name: str, pages: int | None = None) -> Span:
        return _UNTIMED

    def launch(self, plan: Plan, after_pause: bool) -> Span:
        """The host's span that begins a step."""
        return _UNTIMED

    def waiting(self, name: str) -> Span:
        """The host has nothing to do, so the trace may be written on the way in."""
        return _UNTIMED

    def queued(self, stream: StreamName, name: str, count: int | None = None) -> Span:
        """The work that is queued within it: `count` copies, or else a part of the latest step."""
        return _UNTIMED

    def close(self) -> None:
        pass


NO_TRACER = Tracer()
