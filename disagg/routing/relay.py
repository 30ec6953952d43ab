"""Passes parts of a weight file from whoever has it, the router or a worker, to whoever asks. No I/O and no clock."""

from collections.abc import Callable

from msgspec.structs import replace

from disagg import wire
from disagg.routing.membership import Membership


class WeightRelay:
    def __init__(self, membership: Membership, send: Callable[[str, wire.Message], object]) -> None:
        self.read_own: Callable[[wire.ReadWeights], wire.WeightBytes | None] = lambda request: None
        self.take_own: Callable[[wire.WeightBytes], object] = lambda chunk: None  # what the router itself asked for
        self._membership, self._send = membership, send

    def ask(self, request: wire.ReadWeights) -> None:
        """Pass it to a worker that has the file."""
        members = self._membership.members.values()
        if holder := next((each for each in members if each.applied.weights.file == request.file), None):
            self._send(holder.id, request)

    def receive(self, sender: str, message: wire.ReadWeights | wire.WeightBytes) -> None:
        if sender not in self._membership.members:
            return
        match message:
            case wire.ReadWeights() if chunk := self.read_own(message):
                self._send(sender, chunk)
            case wire.ReadWeights():
                self.ask(replace(message, asker=sender))
            case wire.WeightBytes() if message.asker:
                self._send(message.asker, message)
            case wire.WeightBytes():
                self.take_own(message)
