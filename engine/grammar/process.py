"""A compile process: it rewrites a grammar and proves that it compiles, and takes nothing with it if it dies.

It ends when its socket closes, so none outlives its worker.
"""

import os
import resource
import signal
import sys
import threading
from multiprocessing.connection import Connection

import msgspec
import psutil

from engine.grammar.errors import GrammarError
from engine.grammar.libraries import BYTES, Program, Vocabulary, complaint
from engine.grammar.programs import programs
from engine.request import Grammar

MEMORY_BYTES, COMPILED_BYTES = 1 << 30, 64 << 20
Answer = list[Program] | str  # or why it is refused


def main(descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the worker decides
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(4 << 20)  # half of the worker's, so that a grammar too deep for that crashes here
    link = Connection(int(descriptor))
    try:
        vocabulary = Vocabulary(msgspec.msgpack.decode(link.recv_bytes()))
        while grammar := msgspec.msgpack.decode(link.recv_bytes(), type=Grammar):
            threading.Thread(
                target=lambda: link.send_bytes(msgspec.msgpack.encode(_answer(grammar, vocabulary)))
            ).start()
    finally:
        os._exit(0)


def _answer(grammar: Grammar, vocabulary: Vocabulary) -> Answer:
    try:
        if grammar.kind == "ebnf" or '"grammar"' in grammar.source:
            _limit_memory(1 << 60)
            assert vocabulary.xgrammar
        _limit_memory(psutil.Process().memory_info().vms + MEMORY_BYTES)
        found = programs(grammar)
        compiled = [(BYTES if each[0] == "lark" else vocabulary).compile(each) for each in found]
        if any(
            size > COMPILED_BYTES
            for (_, size), (language, _) in zip(compiled, found, strict=True)
            if language != "lark"
        ):
            return f"it compiles to more than the limit of {COMPILED_BYTES >> 20} MiB"
        return found if any(parser().mask().any() for parser, _ in compiled) else "it has a dead end at its start"
    except RecursionError:
        return "it is nested too deeply"
    except Exception as error:
        exhausted = isinstance(error, MemoryError) or "bad_alloc" in str(error)
        return (
            str(error)
            if isinstance(error, GrammarError)
            else f"it needs over {MEMORY_BYTES >> 20} MiB to compile"
            if exhausted
            else complaint(error)
        )


def _limit_memory(size: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (size if hard < 0 else min(size, hard), hard))


if __name__ == "__main__":
    main(*sys.argv[1:])
