"""A compile process: it rewrites a grammar, tries one that could crash or hang, and may die doing so."""

import importlib
import os
import resource
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

import msgspec
import psutil

from engine.grammar.errors import GrammarError
from engine.grammar.keeper import fork_keeper
from engine.grammar.libraries import BYTES, STACK_BYTES, Parser, Vocabulary, complaint, has_ebnf
from engine.grammar.programs import programs
from engine.request import Grammar

MEMORY_BYTES = 1 << 30  #: Memory to compile a grammar
COMPILED_BYTES = 64 << 20  #: A compiled EBNF grammar
SAFE_CHARACTERS = 1 << 16  # of Lark: too few to overflow a stack, and llguidance's own limits bound the rest
Tried = str | tuple[Callable[[], Parser], int]  # Lark, which the worker compiles again, or what xgrammar has compiled


def serve(niceness: int, worker: socket.socket) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES // 2)  # so that a grammar too deep for the worker crashes here
    sys.setrecursionlimit(10_000)
    # Niceness is a thread's own, and keepers must not inherit it: the worker's loop waits for their masks.
    link, thread = Connection(worker.detach()), ThreadPoolExecutor(1, initializer=os.nice, initargs=(niceness,))
    vocabulary = Vocabulary(msgspec.msgpack.decode(link.recv_bytes()))
    while grammar := msgspec.msgpack.decode(link.recv_bytes(), type=Grammar):
        _answer(link, thread.submit(_outcome, grammar, vocabulary).result())


def _answer(link: Connection, outcome: list[Tried] | str) -> None:
    """Why the grammar is refused, or its programs. A number is the size of one whose keeper's link follows."""
    if isinstance(outcome, str):
        link.send_bytes(msgspec.msgpack.encode(outcome))
        return
    _limit_memory(1 << 60)  # one request must not use up what a keeper has for all
    link.send_bytes(msgspec.msgpack.encode([each if isinstance(each, str) else each[1] for each in outcome]))
    for each in outcome:
        if not isinstance(each, str):
            with fork_keeper(each[0]) as keeper:
                send_handle(link, keeper.fileno(), 0)


def _outcome(grammar: Grammar, vocabulary: Vocabulary) -> list[Tried] | str:
    try:
        return list(_tried(grammar, vocabulary))
    except GrammarError as error:
        return str(error)
    except RecursionError:
        return "it is nested too deeply"
    except Exception as error:
        exhausted = isinstance(error, MemoryError) or "bad_alloc" in str(error)
        return f"it needs over {MEMORY_BYTES >> 20} MiB to compile" if exhausted else complaint(error)


def _tried(grammar: Grammar, vocabulary: Vocabulary) -> Iterator[Tried]:
    if ebnf := has_ebnf(grammar):
        _limit_memory(1 << 60)
        importlib.import_module("xgrammar")  # its libraries take much address space
    _limit_memory(psutil.Process().memory_info().vms + MEMORY_BYTES)
    for language, text in programs(grammar):
        if language == "lark":
            if ebnf or len(text) > SAFE_CHARACTERS:
                BYTES.compile((language, text), lambda _: None)[0]().mask()
            yield text
        else:
            start, size = vocabulary.compile((language, text), lambda _: None)
            if size > COMPILED_BYTES:
                raise GrammarError(f"it compiles to more than the limit of {COMPILED_BYTES >> 20} MiB")
            yield start, size


def _limit_memory(size: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (size if hard < 0 else min(size, hard), hard))
