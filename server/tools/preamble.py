"""Tells the search for stop strings where a thinking model's answer begins."""

from server.protocol.events import Output
from server.tools.formats import ReasoningFormat
from server.tools.parser import Expected, ReplyParser


class ReasoningPreamble:
    def __init__(self, format: ReasoningFormat, opened: bool, stops: tuple[str, ...]) -> None:
        self._parser = ReplyParser(Expected(format, opened, separate=False))  # its content is the text, unchanged
        self._stopping_closer = format.closer if format.closer in stops else ""  # asks for the reasoning alone
        self._given = 0

    def split(self, text: str, last: bool) -> tuple[str, str]:
        parser = self._parser
        if parser.answer_start is not None:
            return "", text
        text = Output.of(parser.feed(text, last)).content
        start = parser.answer_start
        if self._stopping_closer and parser.reasoning_end:
            start = parser.reasoning_end - len(self._stopping_closer)
        edge = len(text) if start is None else max(0, start - self._given)
        self._given += len(text)
        return text[:edge], text[edge:]
