"""llguidance and xgrammar behind one interface. For both, the id after the model's last token ends the text."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from time import thread_time
from typing import Any, Literal, Protocol

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine.grammar.errors import GrammarError
from engine.request import Grammar

Program = tuple[Literal["lark", "ebnf", "tag"], str]  # llguidance reads the first, and xgrammar the others

STACK_BYTES = 128 << 20  # of a thread that compiles: both libraries recurse along a grammar's rules
# llguidance's limits count work, so no load can trip them.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000, initial_lexer_fuel=20_000_000, step_lexer_fuel=2_000_000, step_max_items=2_000_000
)
# It does not say how large a lexer has grown. A slow mask may add about this much, and a quick one next to nothing.
_WARM_SECONDS, _BYTES_PER_SECOND = 0.001, 200 << 20
_DEAD_END = "NoExtension"
# Sets of tokens that a mask takes whole. These suit JSON's strings, and also a regular expression's dot.
_SLICES = [rf'[^"\\\x00-\x1f\x7f\u2028\u2029]{count}' for count in ("{1,10}", "{1,30}", "+")]
_EBNF_FORMAT = re.compile(r'"type"\s*:\s*"grammar"')


class Parser(Protocol):
    def accept(self, token: int) -> bool: ...

    def rollback(self, count: int) -> None: ...

    def mask(self) -> np.ndarray: ...


def allows(mask: np.ndarray, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


class Vocabulary:
    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces

    @cached_property
    def llguidance(self) -> LLTokenizer:
        tokens = [piece or b"\xff<%d>" % id for id, piece in enumerate([*self.pieces, b""])]  # 0xff: no text matches it
        fields = {"tokens": tokens, "eos_token_id": len(self.pieces), "bos_token_id": None, "__call__": lambda *_: []}
        return LLTokenizer(TokenizerWrapper(type("Tokens", (), fields)()), slices=_SLICES)

    @cached_property
    def xgrammar(self) -> Any:
        import xgrammar  # takes a second, and only EBNF needs it

        tokens = xgrammar.TokenizerInfo([*self.pieces, b""], stop_token_ids=len(self.pieces))
        return xgrammar.GrammarCompiler(tokens, max_threads=1, cache_enabled=False)

    def compile(self, program: Program, grew: Callable[[int], None]) -> tuple[Callable[[], Parser], int]:
        """What makes a parser, and about how many bytes that holds until it calls `grew`. This releases the GIL."""
        language, text = program
        if language == "lark":
            compile = partial(llguidance_matcher, self.llguidance, text)
            return partial(_Llguidance, _Lexer(compile(), compile, grew)), 100_000 + 100 * len(text)
        compiled = (self.xgrammar.compile_structural_tag if language == "tag" else self.xgrammar.compile_grammar)(text)
        return lambda: _Xgrammar(compiled, len(self.pieces) // 32 + 1), compiled.memory_size_bytes


BYTES = Vocabulary([bytes([byte]) for byte in range(256)])


def llguidance_matcher(tokens: LLTokenizer, lark: str) -> LLMatcher:
    # Forcing would allow only one way to split a fixed text into tokens.
    matcher = LLMatcher(tokens, '%llguidance {"no_forcing": true}\n' + lark, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        problem = "it needs over 65,000 symbols" if "u16::MAX" in matcher.get_error() else matcher.get_error()
        raise GrammarError(f"cannot be compiled: {complaint(problem)}")
    return matcher


def has_ebnf(grammar: Grammar) -> bool:
    return grammar.kind == "ebnf" or (grammar.kind == "structural_tag" and bool(_EBNF_FORMAT.search(grammar.source)))


def complaint(error: object) -> str:
    """One line, without the places in our grammar or in C++ that the libraries add."""
    if isinstance(error, UnicodeDecodeError):  # xgrammar quotes only the first byte of an unexpected character
        error = error.object.decode(errors="replace")
    text = re.sub(
        r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?|at \d+\(\d+\): |(?s:\n( *\d+ \||<state>|<backtrace>).*)",
        "",
        str(error),
    )
    return " ".join(text.split())[:300] or type(error).__name__


@dataclass
class _Lexer:
    """A matcher's copies share its lexer, which grows with their masks. One that passes a limit breaks it for all."""

    start: LLMatcher
    compile: Callable[[], LLMatcher]
    grew: Callable[[int], None]


class _Llguidance:
    def __init__(self, lexer: _Lexer) -> None:
        self._lexer, self._matcher = lexer, lexer.start.deep_copy()
        self._tokens: list[int] = []

    def accept(self, token: int) -> bool:
        def take(matcher: LLMatcher) -> bool:
            if not (accepted := matcher.try_consume_tokens([token])):
                matcher.compute_bitmask()  # a broken lexer refuses every token, and only a mask reports it
            return bool(accepted)

        if accepted := self._run(take):
            self._tokens.append(token)
        return bool(accepted)

    def rollback(self, count: int) -> None:
        del self._tokens[-count:]
        self._matcher.rollback(count)
        self._matcher.compute_bitmask()  # or it would keep the last draft's mask, and may give it for other tokens

    def mask(self) -> np.ndarray:
        started = thread_time()
        mask = np.frombuffer(self._run(LLMatcher.compute_bitmask), np.int32)
        if (seconds := thread_time() - started) > _WARM_SECONDS:
            self._lexer.grew(int(seconds * _BYTES_PER_SECOND))
        return np.zeros_like(mask) if self._matcher.is_error() else mask  # at a dead end

    def _run(self, call: Callable[[LLMatcher], Any]) -> Any:
        """An error may come from what other masks left in the lexer, so only one from a new lexer counts."""
        result = call(self._matcher)
        if self._matcher.is_error():  # another request may have replaced the lexer already
            result = self._retry(self._lexer.start, call)
        if self._matcher.is_error():
            self._lexer.grew(sys.maxsize)
            result = self._retry(start := self._lexer.compile(), call)
            if self._matcher.is_error() and _DEAD_END not in self._matcher.get_error():
                raise GrammarError(f"the grammar is too ambiguous: {complaint(self._matcher.get_error())}")
            self._lexer.start = start
        return result

    def _retry(self, start: LLMatcher, call: Callable[[LLMatcher], Any]) -> Any:
        self._matcher = start.deep_copy()
        self._matcher.consume_tokens(self._tokens)
        return call(self._matcher)


class _Xgrammar:
    def __init__(self, compiled: Any, words: int) -> None:
        import xgrammar

        self._matcher, self._mask = xgrammar.GrammarMatcher(compiled), np.zeros((1, words), np.int32)

    def accept(self, token: int) -> bool:
        return bool(self._matcher.accept_token(token))

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def mask(self) -> np.ndarray:
        self._matcher.fill_next_token_bitmask(self._mask)
        return self._mask[0]
