"""A reader's cursor over the router's record of one request: tokens go in, text and an ending come out."""

import time
from io import StringIO
from typing import NamedTuple

from disagg.routing.stream import Stream
from engine.request import Finish, Token
from server.generation.sampling import TokenizedRequest
from server.monitoring.metrics import Latencies
from server.text.detokenizer import Detokenizer
from server.text.tokenizer import Tokenizer


class Span(NamedTuple):
    """A run of a choice's tokens, and the text that they made final."""

    start: int
    tokens: list[Token]
    text: str


class Choice:
    def __init__(
        self,
        index: int,
        req: TokenizedRequest,
        stream: Stream,
        tokenizer: Tokenizer,
        latencies: Latencies,
        arrived: float,
        scorer: Stream | None = None,
    ) -> None:
        """`scorer` is another sample of the prompt, which scores it for this one too."""
        self.index = index
        self.req = req
        self.stream = stream
        self.tokens: list[Token] = []  # unlike the stream's, these end at a stop string
        self.offsets: list[int] = []  # where each token begins in the text
        self.finish: Finish | None = None
        self.matched: str | int | None = None  # the stop string or stop token
        self.elapsed = 0.0  # from the request's arrival to the latest span
        self._detokenizer = req.detokenizer or Detokenizer(tokenizer, req.text, req.prompt)
        self._text = StringIO()  # adding to a string would copy it for each token
        self._latencies = latencies
        self._arrived = arrived
        self._scorer = scorer

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @property
    def scores(self) -> list[Token]:
        return (self._scorer or self.stream).scores

    @property
    def scored_by(self) -> str | None:
        """The version of the weights that scored the prompt. An update may fall between two samples' first tokens."""
        return (self._scorer or self.stream).scored_by

    def whole(self) -> Span:
        return Span(0, self.tokens, self.text)

    async def wait(self) -> None:
        """Until there is news."""
        if self._scorer and not self.scores:
            await self._scorer.wait(0)
        await self.stream.wait(len(self.tokens))

    async def advance(self) -> Span:
        """Wait for news, and take all of it. Call this until `finish` is set."""
        start, detokenizer = len(self.tokens), self._detokenizer
        await self.wait()
        tokens, finish, text = self.stream.tokens[start:], self.stream.finish, ""
        if self._scorer and not self.scores:  # it ended unscored, and tokens must not come without the prompt's rows
            tokens, finish = [], self._scorer.finish
        ends_on_stop_token = finish is not None and finish.reason == "stop"
        if self.req.resumed and not (start or tokens) and (ends_on_stop_token or detokenizer.matched):
            self.matched, finish = self.req.resumed[-1] if ends_on_stop_token else detokenizer.matched, Finish("stop")
        for count, token in enumerate(tokens, 1):
            self.offsets.append(detokenizer.length)
            if ends_on_stop_token and count == len(tokens):
                self.matched = token.id
                if not self.req.text.keep_stop:
                    break
            text += detokenizer.push(token.id)
            if detokenizer.matched:
                self.matched, finish, tokens = detokenizer.matched, Finish("stop"), tokens[:count]
                break
        if finish is not None:
            if finish.reason != "abort" and (self.tokens or tokens):  # else it belongs to another part of the reply
                text += detokenizer.flush()
                if detokenizer.matched:
                    self.matched, finish = detokenizer.matched, Finish("stop")
            self.finish = finish
            self.stream.close()
        self.tokens += tokens
        self._text.write(text)
        self._clock(start, len(tokens))
        return Span(start, tokens, text)

    def _clock(self, start: int, count: int) -> None:
        before, self.elapsed = self.elapsed, time.monotonic() - self._arrived
        if count and not start:
            self._latencies.first_token.observe(self.elapsed)
        elif count:
            self._latencies.inter_token.observe((self.elapsed - before) / count, count)
        if self.finish is not None:
            self._latencies.request.observe(self.elapsed)
