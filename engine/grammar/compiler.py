"""Turns grammars into matchers without blocking its caller: a bounded cache in front of a pool of compile processes."""

import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

import msgspec
import numpy as np
import psutil

from engine.grammar.budget import Budget, TimedParser
from engine.grammar.errors import GrammarError
from engine.grammar.keeper import Keeper
from engine.grammar.libraries import STACK_BYTES, Parser, Vocabulary, complaint, has_ebnf
from engine.grammar.matcher import Matcher
from engine.grammar.spelling import Spelling
from engine.process.child import Child, stop
from engine.request import Grammar
from engine.weights.tokenizer import load_tokenizer, vocabulary_file

COMPILE_SECONDS = 20.0  #: CPU time to compile a grammar
QUICK_SECONDS = 1.0  # of CPU time, so that load is never taken for the grammar's fault
CACHE_BYTES = 256 << 20  #: A worker's cache of grammars
MOST_KEEPERS = 128  #: Different EBNF grammars that a worker holds at once. More wait, and may delay long compiles.
GROWTH_BYTES = 256 << 20  # of a compile process, which has caches of its own, before it is replaced
_POLL_SECONDS = 0.05
Program = str | Keeper  # Lark, or what holds a grammar that xgrammar has compiled
Start = Callable[[Budget], Parser]


class Compiled(NamedTuple):
    start: Callable[[], Matcher]
    size: int
    keepers: list[Keeper]


@dataclass
class _Lane:
    seconds: float
    niceness: int
    threads: ThreadPoolExecutor = field(default_factory=partial(ThreadPoolExecutor, 4, "grammar"))
    queue: dict[Grammar, None] = field(default_factory=dict)  # unlike the threads' own, it can be left
    idle: list["_Process"] = field(default_factory=list)


class GrammarCompiler:
    """Starts no thread or process until it sees a grammar.

    The vocabulary is loaded at once, since that holds the GIL for long enough to pause a worker's streams.
    """

    def __init__(
        self, folder: Path, vocab_size: int, seconds: float = COMPILE_SECONDS, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self._vocab_size, self._cache_bytes = vocab_size, cache_bytes
        self._tokens = _load_tokens(folder, vocab_size)
        threading.stack_size(STACK_BYTES)  # only address space, for threads that never use it
        # A compile that turns out slow starts again in the second lane, so that it holds up no quick one.
        self._lanes = self._quick, self._slow = _Lane(QUICK_SECONDS, 0), _Lane(seconds, 5)
        self._lock = threading.Lock()
        self._waiting: dict[Grammar, list[Future[Matcher]]] = {}
        self._cache: OrderedDict[Grammar, Compiled] = OrderedDict()  # least recently used first
        self._keepers: WeakSet[Keeper] = WeakSet()  # those that the cache or a request holds
        self.cached_bytes = self.compiles = 0

    def matcher(self, grammar: Grammar) -> Future[Matcher]:
        """A fresh matcher, or a GrammarError. A compile is killed once all who wait for it have cancelled."""
        future: Future[Matcher] = Future()
        with self._lock:
            if grammar in self._cache and any(each.has_died for each in self._cache[grammar].keepers):
                self.cached_bytes -= self._cache.pop(grammar).size
            if grammar in self._cache:
                self._cache.move_to_end(grammar)
                future.set_result(self._cache[grammar].start())
                return future
            if grammar not in self._waiting:
                self._waiting[grammar], self.compiles = [], self.compiles + 1
                self._enqueue(grammar, self._slow if has_ebnf(grammar) else self._quick)  # xgrammar is slow to load
            self._waiting[grammar].append(future)
        future.add_done_callback(partial(self._leave, grammar))
        return future

    def close(self) -> None:
        with self._lock:
            futures = [future for waiters in self._waiting.values() for future in waiters]
        for future in futures:
            future.cancel()
        for lane in self._lanes:
            lane.threads.shutdown()
            while lane.idle:
                lane.idle.pop().close()
        self._cache.clear()  # which ends its keepers

    def _enqueue(self, grammar: Grammar, lane: _Lane) -> None:
        lane.queue[grammar] = None
        lane.threads.submit(self._serve_next, lane)

    def _leave(self, grammar: Grammar, future: Future[Matcher]) -> None:
        """So only open requests hold grammars, however long the lanes are busy."""
        with self._lock:
            if future in (waiters := self._waiting.get(grammar, [])):
                waiters.remove(future)
                if not waiters:
                    del self._waiting[grammar]
                    for lane in self._lanes:
                        lane.queue.pop(grammar, None)

    def _serve_next(self, lane: _Lane) -> None:
        with self._lock:
            if (grammar := next(iter(lane.queue), None)) is None:
                return
            del lane.queue[grammar]
            waiters = self._waiting[grammar]
        compiled, refusal = None, f"it did not compile within the limit of {lane.seconds:g} s"
        try:
            if not (compiled := self._compile(grammar, lane, lambda: bool(waiters))) and lane is self._quick:
                with self._lock:
                    if waiters:
                        self._enqueue(grammar, self._slow)
                return
        except BaseException as error:  # a panic in llguidance is no Exception, and the requests must not wait for ever
            refusal = str(error) if isinstance(error, GrammarError) else complaint(error)
        with self._lock:
            if self._waiting.get(grammar) is waiters and self._waiting.pop(grammar) and compiled:
                self._cache[grammar], self.cached_bytes = compiled, self.cached_bytes + compiled.size
            self._trim()
        for future in filter(Future.set_running_or_notify_cancel, waiters):
            if compiled:
                future.set_result(compiled.start())
            else:
                future.set_exception(GrammarError(refusal))

    def _grew(self, grammar: Grammar, added: int) -> None:
        with self._lock:
            if grammar in self._cache:
                size = self._cache[grammar].size + added
                self._cache[grammar] = self._cache[grammar]._replace(size=size)
                self.cached_bytes += added
                if size > self._cache_bytes // 2:  # or one grammar in constant use would push out all others
                    self.cached_bytes -= self._cache.pop(grammar).size
                self._trim()

    def _trim(self) -> None:
        while self.cached_bytes > self._cache_bytes:  # a live matcher keeps its own grammar
            self.cached_bytes -= self._cache.popitem(last=False)[1].size

    def _compile(self, grammar: Grammar, lane: _Lane, wanted: Callable[[], bool]) -> Compiled | None:
        if not grammar.end_token_ids:
            raise GrammarError("the model has no end-of-sequence token to finish a constrained reply with")
        if isinstance(self._tokens, str):
            raise GrammarError(self._tokens)
        vocabulary, silent = self._tokens
        while len(self._keepers) >= MOST_KEEPERS and has_ebnf(grammar):  # the cache holds far fewer, so some will go
            if not wanted():
                return None
            time.sleep(_POLL_SECONDS)
        with self._lock:
            process = lane.idle.pop() if lane.idle else None
        process = process if process and not process.child.has_ended() else _Process(vocabulary, lane.niceness)
        if (answer := process.ask(grammar, lane.seconds, wanted)) is None:
            return None
        lane.idle.append(process)
        if isinstance(answer, str):
            raise GrammarError(answer)
        keepers = [each for each in answer if isinstance(each, Keeper)]
        self._keepers.update(keepers)
        starts, sizes = zip(*(_load(each, vocabulary, partial(self._grew, grammar)) for each in answer), strict=True)
        if not any(parser.mask().any() for parser in _parsers(starts)):
            raise GrammarError("the grammar has a dead end, where it allows no token")
        ends = self._bits(set(grammar.end_token_ids))
        text = ~self._bits(silent.difference(grammar.marker_ids)) & ~ends
        size = sum(sizes) + len(grammar.source)
        return Compiled(lambda: Matcher(_parsers(starts), text, ends, self._vocab_size), size, keepers)

    def _bits(self, ids: set[int]) -> np.ndarray:
        flags = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        flags[[id for id in ids if id < len(flags)]] = True
        return np.packbits(flags, bitorder="little").view(np.int32)


def _load(program: Program, vocabulary: Vocabulary, grew: Callable[[int], None]) -> tuple[Start, int]:
    if isinstance(program, Keeper):
        return program.parser, program.size
    start, size = vocabulary.compile(("lark", program), grew)
    return partial(TimedParser, start), size


def _parsers(starts: Iterable[Start]) -> list[Parser]:
    budget = Budget()
    return [start(budget) for start in starts]


def _load_tokens(folder: Path, vocab_size: int) -> tuple[Vocabulary, set[int]] | str:
    """Also the ids that are never text unless they are markers, with a mask's spare bits. Or why there are none."""
    if not vocabulary_file(folder):
        return "the model has no tokenizer.json"
    try:
        spelling = Spelling(load_tokenizer(folder).backend)
        vocabulary = Vocabulary([spelling.bytes_of(id) for id in range(vocab_size)])
        _ = vocabulary.llguidance
    except Exception as error:  # the libraries raise nothing narrower
        return f"the model's tokenizer.json cannot be used for grammars: {complaint(error)}"
    empty = {id for id, piece in enumerate(vocabulary.pieces + [b""] * 31) if not piece}
    return vocabulary, empty | spelling.special_ids


class _Process:
    def __init__(self, vocabulary: Vocabulary, niceness: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.child = Child("grammar", "engine.grammar.process:serve", niceness, sockets=[theirs])
        self._link, self._first_size = Connection(ours.detach()), 0
        self._link.send_bytes(msgspec.msgpack.encode(vocabulary.pieces))

    def ask(self, grammar: Grammar, seconds: float, wanted: Callable[[], bool]) -> list[Program] | str | None:
        """None if it was killed, at the limit or because nobody waits any more."""
        try:
            process = psutil.Process(self.child.wait_for_pid())
            limit = sum(process.cpu_times()[:2]) + seconds
            self._link.send_bytes(msgspec.msgpack.encode(grammar))
            while not self._link.poll(_POLL_SECONDS):
                if not wanted() or sum(process.cpu_times()[:2]) > limit:
                    self.close()
                    return None
            answer = self._receive()
            size = process.memory_info().rss
            self._first_size = self._first_size or size
            if size > self._first_size + GROWTH_BYTES:
                self.close()
            return answer
        except (EOFError, OSError, psutil.Error):
            self.close()
            raise GrammarError("the process that was compiling it crashed, or ran out of memory") from None

    def _receive(self) -> list[Program] | str:
        answer = msgspec.msgpack.decode(self._link.recv_bytes(), type=list[str | int] | str)
        if isinstance(answer, str):
            return answer
        return [each if isinstance(each, str) else Keeper(Connection(recv_handle(self._link)), each) for each in answer]

    def close(self) -> None:
        stop([self.child])
        self._link.close()
