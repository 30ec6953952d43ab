"""A reader's cursor over the router's record of one request: tokens go in and events come out, with no I/O."""

from bisect import bisect_left
from io import StringIO

from msgspec import Struct

from disagg.routing.record import Record
from engine.request import Finish, Token
from server.generation.sampling import TokenizedRequest
from server.protocol.events import End, Event, Text, Usage
from server.text.detokenizer import Detokenizer
from server.text.tokenizer import Tokenizer


class Delta(Struct, frozen=True):
    """A run of a choice's tokens, and what they made final."""

    choice: "Choice"
    start: int
    tokens: list[Token]
    text: str  # as the model wrote it
    events: list[Event]


class Choice:
    def __init__(
        self, index: int, req: TokenizedRequest, record: Record, tokenizer: Tokenizer, scorer: Record | None = None
    ) -> None:
        """`scorer` is another sample of the prompt, which scores it for this one too."""
        self.index = index
        self.req = req
        self.record = record
        self.tokens: list[Token] = []  # unlike the record's, these end at a stop string
        self.offsets: list[int] = []  # where each token begins in the text
        self.finish: Finish | None = None
        self.matched: str | int | None = None  # the stop string or stop token
        self.elapsed = 0.0  # from the request's arrival to the latest delta
        self.ended_under = ""  # the version of the weights that the fleet had then
        self._detokenizer = req.detokenizer or Detokenizer(tokenizer, req.text, req.prompt)
        self._text = StringIO()  # adding to a string would copy it for each token
        self._scorer = scorer

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @property
    def scores(self) -> list[Token]:
        return (self._scorer or self.record).scores

    @property
    def scored_by(self) -> str | None:
        """The version of the weights that scored the prompt. An update may fall between two samples' first tokens."""
        return (self._scorer or self.record).scored_by

    @property
    def awaits_scores(self) -> bool:
        return self._scorer is not None and not (self._scorer.scores or self._scorer.finish)

    @property
    def has_news(self) -> bool:
        return self.finish is None and (len(self.record.tokens) > len(self.tokens) or self.record.finish is not None)

    def advance(self, with_events: bool = True) -> Delta:
        """Take all the news. Without events, leave them for `whole`."""
        start, detokenizer = len(self.tokens), self._detokenizer
        tokens, finish, text = self.record.tokens[start:], self.record.finish, ""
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
        self.tokens += tokens
        self._text.write(text)
        return Delta(self, start, tokens, text, self._events(text) if with_events else [])

    def whole(self) -> Delta:
        return Delta(self, 0, self.tokens, text := self.text, self._events(text))

    def _events(self, text: str) -> list[Event]:
        parser, finish = self.req.parser, self.finish
        if parser:
            events = parser.feed(text, finish is not None, cut=self.matched not in parser.expected.eos_ids)
        else:
            events = [Text(text)] if text else []
        if finish is not None:
            has_calls = finish.reason == "stop" and parser and parser.call_count and parser.calls_are_whole
            events.append(End("tool_calls" if has_calls else finish.reason, self.matched))
        return events


def usage_of(choices: list[Choice]) -> Usage:
    """So far. A prompt counts once, however many samples it has."""
    firsts = [choice for choice in choices if choice.req.params.choice == 0] or choices
    reasoning = [
        len(choice.tokens) if parser.reasoning_end is None else bisect_left(choice.offsets, parser.reasoning_end)
        for choice in choices
        if (parser := choice.req.parser) and parser.expected.reasoning
    ]
    return Usage(
        sum(len(choice.req.prompt) for choice in firsts),
        sum(choice.record.stats.cached_tokens for choice in firsts),
        sum(len(choice.tokens) for choice in choices),
        sum(reasoning) if reasoning else None,
    )
