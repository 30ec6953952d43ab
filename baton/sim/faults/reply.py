"""What a client has been given, which it checks against the model as it comes."""

from dataclasses import dataclass, field

from baton.sim.faults.rules import require, weights_number
from baton.sim.models import experts_of, hash_on, hashes_of, token_after
from disagg import wire
from disagg.routing.record import Record
from engine.request import SamplingParams, Token


@dataclass(eq=False)
class Reply:
    id: str
    prompt: list[int]
    params: SamplingParams
    context_length: int
    tokens: list[int] = field(default_factory=list)
    has_ended: bool = False
    is_scored: bool = False

    def __post_init__(self) -> None:
        self._hashes = hashes_of(self.prompt, self.params.adapter)
        self._weights: list[int] = []  # that gave each token

    def take(self, record: Record) -> None:
        """Each token must be what the weights in its label give."""
        require(not self.has_ended, f"request {self.id} changed after its end")
        fresh = record.position - len(self._hashes)
        require(fresh >= 0, f"request {self.id} lost tokens")
        for token in record.tokens[len(record.tokens) - fresh :]:
            require(not self._due_end(), f"request {self.id} went on past its end")
            right = token_after(self._hashes[-1], self.params.seed, weights_number(record.versions[-1][0]))
            require(token == right, f"request {self.id} got a wrong token")
            self.tokens.append(token.id)
            self._weights.append(weights_number(record.versions[-1][0]))
            self._hashes.append(hash_on(self._hashes[-1], token.id))
        reason = record.finish.reason if record.finish else None
        if not self.is_scored and (self.tokens or reason in ("stop", "length")):
            self.is_scored = True
            scores = self._scores(weights_number(record.scored_by or wire.Weights().version))
            require(record.scores == scores, f"request {self.id} got wrong prompt logprobs")
        if self.params.experts_from is not None and (record.tokens or reason == "length"):
            require(record.experts == self._experts(record), f"request {self.id} got wrong routed experts")
        if reason in ("stop", "length") or (self.tokens and not reason):
            require(reason == self._due_end(), f"request {self.id} ended with {reason}, not {self._due_end()}")
        self.has_ended = bool(reason)

    def _due_end(self) -> str | None:
        if self.tokens and self.tokens[-1] in self.params.stop_token_ids:
            return "stop"
        is_full = len(self.tokens) == self.params.max_new_tokens or len(self._hashes) >= self.context_length
        return "length" if is_full else None

    def _experts(self, record: Record) -> bytes:
        """A position's are those of the weights that gave the next token. The prompt's go with the first."""
        last, resumed = len(self.prompt) - 1, len(self.tokens) - len(record.tokens)
        positions = range(last + resumed if resumed else self.params.experts_from or 0, last + len(self.tokens))
        # Without a token there is no label, so the first row must tell.
        weights = self._weights or [
            int.from_bytes(record.experts[:4], "little") ^ self._hashes[min(positions.start, last)]
        ]
        return b"".join(experts_of(self._hashes[at], weights[max(0, at - last)]) for at in positions)

    def _scores(self, weights: int) -> list[Token]:
        scored = range(self.params.score_from or len(self.prompt), len(self.prompt))
        return [Token(self.prompt[at], token_after(self._hashes[at - 1], 0, weights).logprob) for at in scored]
