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
        self.length = 0  # tokens that it has read. Unlike the record's, they end at a stop string.
        self.offsets: list[int] = []  # where each of those begins in the text
        self.ending: Finish | None = None  # once it has read that far
        self.tokens: list[Token] = []  # those that it has given in deltas
        self.finish: Finish | None = None  # once a delta has had it
        self.matched: str | int | None = None  # then, the stop string or stop token
        self.pinned_cached_tokens: int | None = None  # what an earlier run of the request has told its client
        self.elapsed = 0.0  # from the request's arrival to the latest reading
        self.ended_under = ""  # the version of the weights that the fleet had then
        self._detokenizer = req.detokenizer or Detokenizer(tokenizer, req.text, req.prompt)
        self._text = StringIO()  # adding to a string would copy it for each token
        self._scorer = scorer
        self._pieces: list[str] = []  # the text of each token that is read but not given, and then of the end
        self._matched: str | int | None = None

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @property
    def cached_tokens(self) -> int:
        return self.record.stats.cached_tokens if self.pinned_cached_tokens is None else self.pinned_cached_tokens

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
        return self.ending is None and (len(self.record.tokens) > self.length or self.record.finish is not None)

    def read(self) -> None:
        """Take all the news from the record. A choice whose deltas must wait still ends at its stop string."""
        detokenizer, pieces = self._detokenizer, self._pieces
        tokens, finish = self.record.tokens[self.length :], self.record.finish
        if self._scorer and not self.scores:  # it ended unscored, and tokens must not come without the prompt's rows
            tokens, finish = [], self._scorer.finish
        ends_on_stop_token = finish is not None and finish.reason == "stop"
        if self.req.resumed and not (self.length or tokens) and (ends_on_stop_token or detokenizer.matched):
            self._matched, finish = self.req.resumed[-1] if ends_on_stop_token else detokenizer.matched, Finish("stop")
        for token in tokens:
            self.length += 1
            self.offsets.append(detokenizer.length)
            if ends_on_stop_token and self.length == len(self.record.tokens):
                self._matched = token.id
                if not self.req.text.keep_stop:
                    pieces.append("")
                    break
            pieces.append(detokenizer.push(token.id))
            if detokenizer.matched:
                self._matched, finish = detokenizer.matched, Finish("stop")
                break
        if finish is not None:
            if finish.reason != "abort" and self.length:  # else it belongs to another part of the reply
                pieces.append(detokenizer.flush())
                if detokenizer.matched:
                    self._matched, finish = detokenizer.matched, Finish("stop")
            self.ending = finish

    def advance(self, until: int | None = None, with_events: bool = True) -> Delta:
        """Give what it has read, up to a number of tokens in which the end counts as one more.

        Without events, leave them for `whole`.
        """
        start = len(self.tokens)
        if until is None or until > self.length:
            until, text, self._pieces = self.length, "".join(self._pieces), []
            self.finish, self.matched = self.ending, self._matched
        else:
            text = "".join(self._pieces[: until - start])
            del self._pieces[: until - start]
        self.tokens += (tokens := self.record.tokens[start:until])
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
        sum(choice.cached_tokens for choice in firsts),
        sum(len(choice.tokens) for choice in choices),
        sum(reasoning) if reasoning else None,
    )
