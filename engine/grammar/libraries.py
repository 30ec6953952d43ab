"""llguidance and xgrammar behind one interface. For both, the id after the model's last token ends the text."""

import re
from collections.abc import Callable
from functools import cached_property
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
# Sets of tokens that a mask takes whole. These suit JSON's strings, and also a regular expression's dot.
_SLICES = [rf'[^"\\\x00-\x1f\x7f\u2028\u2029]{count}' for count in ("{1,10}", "{1,30}", "+")]
# xgrammar has no limits, and an ambiguous grammar's masks grow with the reply, so a request has a budget of CPU time.
RESERVE_SECONDS, MASK_SECONDS, TOKEN_SECONDS = 1.0, 0.003, 0.0005
_EBNF_FORMAT = re.compile(r'"type"\s*:\s*"grammar"')


class Parser(Protocol):
    def accept(self, token: int) -> bool: ...

    def rollback(self, count: int) -> None: ...

    def mask(self) -> np.ndarray: ...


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

    def compile(self, program: Program) -> tuple[Callable[[], Parser], int]:
        """What makes a parser, and about how many bytes that holds. The libraries release the GIL."""
        language, text = program
        if language == "lark":
            start = llguidance_matcher(self.llguidance, text)
            return lambda: _Llguidance(start), 100_000 + 100 * len(text)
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
    text = re.sub(
        r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?|at \d+\(\d+\): |(?s:\n( *\d+ \||<state>|<backtrace>).*)",
        "",
        str(error),
    )
    return " ".join(text.split())[:300] or type(error).__name__


class _Llguidance:
    def __init__(self, start: LLMatcher) -> None:
        self._start, self._matcher = start, start.deep_copy()
        self._tokens: list[int] = []

    def accept(self, token: int) -> bool:
        if accepted := self._run(lambda matcher: matcher.try_consume_tokens([token])):
            self._tokens.append(token)
        return bool(accepted)

    def rollback(self, count: int) -> None:
        del self._tokens[-count:]
        self._matcher.rollback(count)
        self._matcher.compute_bitmask()  # or it would keep the last draft's mask, and may give it for other tokens

    def mask(self) -> np.ndarray:
        return np.frombuffer(self._run(LLMatcher.compute_bitmask), np.int32)

    def _run(self, call: Callable[[LLMatcher], Any]) -> Any:
        """An error is for good, and may come from what earlier masks and drafts left behind. A new matcher decides."""
        result = call(self._matcher)
        if self._matcher.is_error():
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._tokens)
            result = call(self._matcher)
        if self._matcher.is_error():
            raise GrammarError(
                f"the grammar has a dead end, or is too ambiguous: {complaint(self._matcher.get_error())}"
            )
        return result


class _Xgrammar:
    def __init__(self, compiled: Any, words: int) -> None:
        import xgrammar

        self._matcher, self._mask = xgrammar.GrammarMatcher(compiled), np.zeros((1, words), np.int32)
        self._seconds = RESERVE_SECONDS

    def accept(self, token: int) -> bool:
        return self._run(TOKEN_SECONDS, self._matcher.accept_token, token)

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def mask(self) -> np.ndarray:
        self._run(MASK_SECONDS, self._matcher.fill_next_token_bitmask, self._mask)
        return self._mask[0]

    def _run(self, allowance: float, call: Callable[[Any], bool], argument: Any) -> bool:
        started = thread_time()
        result = call(argument)
        self._seconds = min(self._seconds + allowance - (thread_time() - started), RESERVE_SECONDS)
        if self._seconds < 0:
            raise GrammarError("the grammar is too slow to match, as an ambiguous one is")
        return result
