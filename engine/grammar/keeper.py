"""xgrammar's parsers, in a process of their own. One mask can take minutes, and only a kill stops it.

A compile process forks a keeper, which holds the compiled grammar and only forks the process that has its parsers.
A timer kills that one when a request's budget ends, and the other requests replay their tokens in the next.
"""

import gc
import os
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from time import monotonic, thread_time

import msgspec
import numpy as np

from engine.grammar.budget import CALL_SECONDS, TOO_SLOW, Budget
from engine.grammar.errors import GrammarError, MatcherLostError
from engine.grammar.libraries import Parser, allows
from engine.process.fork_server import set_name

PROCESS_BYTES = 8 << 20  # of the two processes' own, beside the compiled grammar
_PATIENCE = 4  # times a call's CPU time, after which its process is taken for frozen


class _Call(msgspec.Struct, array_like=True):
    parser: int
    kept: int  # of the tokens that it has
    tokens: list[int]  # to follow those
    wants_mask: bool
    seconds: float
    closed: list[int]  # parsers that can go


class _Answer(msgspec.Struct, array_like=True):
    length: int  # its tokens now, up to the first that it refused
    mask: bytes
    seconds: float


_decode_call, _decode_answer = msgspec.msgpack.Decoder(_Call).decode, msgspec.msgpack.Decoder(_Answer).decode


def fork_keeper(start: Callable[[], Parser]) -> Connection:
    """The keeper ends when the last copy of this link is closed."""

    def keep(link: Connection) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        calls = Connection(recv_handle(link))
        while True:
            child = _fork("ebnf parsers", partial(_serve, start), calls)
            try:
                calls = Connection(recv_handle(link))
            finally:  # it may be frozen
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a keeper
    ours, theirs = Pipe()
    _fork("ebnf keeper", keep, theirs)
    return ours


def _fork(name: str, run: Callable[[Connection], None], link: Connection) -> int:
    with link:
        if child := os.fork():
            return child
        try:
            gc.disable()  # it would copy the shared pages, and close descriptors whose numbers are used again
            os.closerange(3, link.fileno())  # or the parent's peers would not see it end
            os.closerange(link.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            set_name(name)
            run(link)
        finally:
            os._exit(0)


def _serve(start: Callable[[], Parser], link: Connection) -> None:
    parsers: dict[int, tuple[Parser, int]] = {}
    while True:
        call = _decode_call(link.recv_bytes())
        for each in call.closed:
            parsers.pop(each, None)
        parser, length = parsers.get(call.parser) or (start(), 0)
        signal.setitimer(signal.ITIMER_PROF, call.seconds)
        started = thread_time()
        if length > call.kept:
            parser.rollback(length - call.kept)
        length = call.kept
        for token in call.tokens:
            if not parser.accept(token):
                break
            length += 1
        answer = _Answer(length, parser.mask().tobytes() if call.wants_mask else b"", thread_time() - started)
        signal.setitimer(signal.ITIMER_PROF, 0)
        parsers[call.parser] = parser, length
        link.send_bytes(msgspec.msgpack.encode(answer))


class Keeper:
    """A worker's side. Both processes end once nothing refers to this."""

    def __init__(self, link: Connection, compiled_bytes: int) -> None:
        self._link, self.size = link, compiled_bytes + PROCESS_BYTES
        self._calls: Connection | None = None
        self._known: set[int] = set()  # the parsers that the process has
        self._ids, self._closed, self._lock = count(), list[int](), threading.Lock()

    @property
    def has_died(self) -> bool:
        return self._link.poll()  # it never writes

    def parser(self, budget: Budget) -> Parser:
        parser = _RemoteParser(self, id := next(self._ids), budget)
        weakref.finalize(parser, self._closed.append, id)
        return parser

    def follow(self, id: int, tokens: list[int], kept: int, wants_mask: bool, budget: Budget) -> _Answer:
        """Bring a parser to `tokens`, of which it has seen the first `kept`."""
        with self._lock:
            for _ in range(2):  # the process may have been killed, or frozen, by another
                with suppress(EOFError, OSError):
                    if kept and id not in self._known:
                        self._replay(id, tokens[:kept])
                    return self._call(id, kept, tokens[kept:], wants_mask, budget)
                self._drop()
        raise MatcherLostError("the processes that match it have died")

    def _replay(self, id: int, tokens: list[int]) -> None:
        """These were paid for the first time. If they take long, they must take turns with the loop's steps."""
        try:
            self._call(id, 0, tokens, False, Budget())
        except GrammarError:
            raise MatcherLostError("the process that matches it has died") from None

    def _call(self, id: int, kept: int, tokens: list[int], wants_mask: bool, budget: Budget) -> _Answer:
        if not self._calls:
            self._calls, theirs = Pipe()
            with theirs:
                send_handle(self._link, theirs.fileno(), 0)
        closed = [self._closed.pop() for _ in range(len(self._closed))]
        self._known.difference_update(closed)
        seconds, started = budget.left + CALL_SECONDS, monotonic()
        self._calls.send_bytes(msgspec.msgpack.encode(_Call(id, kept, tokens, wants_mask, seconds, closed)))
        if not self._calls.poll(_PATIENCE * seconds):
            raise TimeoutError
        try:
            answer = _decode_answer(self._calls.recv_bytes())
        except EOFError:
            if monotonic() - started < seconds:
                raise
            self._drop()
            raise GrammarError(TOO_SLOW) from None
        self._known.add(id)
        budget.spend(answer.seconds)
        return answer

    def _drop(self) -> None:
        self._calls, self._known = None, set()


class _RemoteParser:
    def __init__(self, keeper: Keeper, id: int, budget: Budget) -> None:
        self._keeper, self._id, self._budget = keeper, id, budget
        self._tokens: list[int] = []
        self._kept = 0  # of those, which the process has seen
        self._mask: np.ndarray | None = None  # after them all. It spares the next token a call.

    def accept(self, token: int) -> bool:
        mask, self._mask = self._mask, None
        self._tokens.append(token)
        if allows(mask, token) if mask is not None else self._follow(False).length == len(self._tokens):
            return True
        self._tokens.pop()
        return False

    def rollback(self, count: int) -> None:
        del self._tokens[-count:]
        self._kept, self._mask = min(self._kept, len(self._tokens)), None

    def mask(self) -> np.ndarray:
        if (answer := self._follow(True)).length < len(self._tokens):
            raise RuntimeError("xgrammar refused a token that its mask allowed")
        self._mask = np.frombuffer(answer.mask, np.int32)
        return self._mask

    def _follow(self, wants_mask: bool) -> _Answer:
        answer = self._keeper.follow(self._id, self._tokens, self._kept, wants_mask, self._budget)
        self._kept = answer.length
        return answer
