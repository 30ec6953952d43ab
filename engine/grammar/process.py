"""A compile process: it rewrites a grammar, tries one that could crash or hang, and may die doing so."""

import importlib
import os
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import msgspec
import psutil

from engine.grammar.errors import GrammarError
from engine.grammar.libraries import BYTES, STACK_BYTES, Program, Vocabulary, complaint, has_ebnf
from engine.grammar.programs import programs
from engine.request import Grammar

MEMORY_BYTES = 1 << 30  #: Memory to compile a grammar
COMPILED_BYTES = 64 << 20  #: A compiled EBNF grammar
SAFE_CHARACTERS = 1 << 16  # of Lark: too few to overflow a stack, and llguidance's own limits bound the rest


def serve(niceness: int, worker: socket.socket) -> None:
    os.nice(niceness)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES // 2)  # so that a grammar too deep for the worker crashes here
    sys.setrecursionlimit(10_000)
    link, thread = Connection(worker.detach()), ThreadPoolExecutor(1)
    vocabulary = Vocabulary(msgspec.msgpack.decode(link.recv_bytes()))
    while grammar := msgspec.msgpack.decode(link.recv_bytes(), type=Grammar):
        thread.submit(_answer, link, grammar, vocabulary).result()


def _answer(link: Connection, grammar: Grammar, vocabulary: Vocabulary) -> None:
    answer: list[Program] | str  # or why it is refused
    try:
        answer = _tried(grammar, vocabulary)
    except GrammarError as error:
        answer = str(error)
    except RecursionError:
        answer = "it is nested too deeply"
    except Exception as error:
        exhausted = isinstance(error, MemoryError) or "bad_alloc" in str(error)
        answer = f"it needs over {MEMORY_BYTES >> 20} MiB to compile" if exhausted else complaint(error)
    link.send_bytes(msgspec.msgpack.encode(answer))


def _tried(grammar: Grammar, vocabulary: Vocabulary) -> list[Program]:
    if ebnf := has_ebnf(grammar):
        _limit_memory(1 << 60)
        importlib.import_module("xgrammar")  # its libraries take much address space
    _limit_memory(psutil.Process().memory_info().vms + MEMORY_BYTES)
    found = programs(grammar)
    for language, text in found:
        if ebnf or language != "lark" or len(text) > SAFE_CHARACTERS:
            start, size = (BYTES if language == "lark" else vocabulary).compile((language, text), lambda _: None)
            if language != "lark" and size > COMPILED_BYTES:
                raise GrammarError(f"it compiles to more than the limit of {COMPILED_BYTES >> 20} MiB")
            start().mask()
    return found


def _limit_memory(size: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (size if hard < 0 else min(size, hard), hard))
