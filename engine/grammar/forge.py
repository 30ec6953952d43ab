"""The compile processes. One reads the vocabulary, and then forks a child for each socket that the worker hands it.

So a compile starts in milliseconds, runs beside the others, and takes nothing with it when it dies. Each process ends
when its socket closes: that is how the worker cancels one, and why none outlives the worker.
"""

import json
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from engine.grammar.budget import Budget
from engine.grammar.errors import GrammarError
from engine.grammar.link import Answer, receive, send
from engine.grammar.matcher import Matcher, Vocabulary
from engine.grammar.native import compiled, complaint, library
from engine.grammar.priority import QUICK_SECONDS, give_way
from engine.grammar.sources import translate
from engine.grammar.spelling import Spelling
from engine.model.tokenizer import load_tokenizer
from engine.request import Grammar

MEMORY_BYTES = 1 << 30  # that one compile may add to its process
COMPILED_BYTES = 64 << 20
_RAW_VOCABULARY = 0


def main(descriptor: str, tokenizer_file: str, vocab_size: str, end_token_ids: str, marker_ids: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # xgrammar's binding imports it if it can
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the worker decides
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=int(descriptor))
    try:
        vocabulary = _vocabulary(tokenizer_file, int(vocab_size), json.loads(end_token_ids), json.loads(marker_ids))
    except Exception as error:  # the libraries raise nothing narrower
        send(control, Answer(refusal=f"the model's tokenizer.json cannot be used for grammars: {complaint(error)}"))
        return
    send(control, Answer(str(vocabulary.native.serialize_json()), silent_ids=list(vocabulary.silent_ids)))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(link, vocabulary)
                finally:
                    os._exit(0)


def _vocabulary(tokenizer_file: str, size: int, end_token_ids: list[int], marker_ids: list[int]) -> Vocabulary:
    """xgrammar never allows a token without text, so control tokens are given none, markers apart."""
    spelling = Spelling(load_tokenizer(Path(tokenizer_file).parent).backend)
    control_ids = {*spelling.special_ids.difference(marker_ids), *end_token_ids}
    pieces = [b"" if id in control_ids else spelling.bytes_of(id) for id in range(size)]
    silent_ids = [id for id, piece in enumerate(pieces) if not piece and id not in end_token_ids]
    native = library().TokenizerInfo(pieces, _RAW_VOCABULARY, size, end_token_ids, False)
    return Vocabulary(native, size, frozenset(end_token_ids), frozenset(silent_ids))


def _serve(link: socket.socket, vocabulary: Vocabulary) -> None:
    grammar = receive(link, Grammar)
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    # On a thread, as in the worker: a grammar that would overflow that stack must overflow this one.
    trial = threading.Thread(target=_answer, args=(link, grammar, vocabulary))
    trial.start()
    # The worker writes nothing more, so the socket turns readable only by closing. xgrammar releases the GIL.
    watcher = select.poll()
    watcher.register(link, select.POLLIN)
    if not watcher.poll(QUICK_SECONDS * 1000):
        give_way(trial.native_id or 0)
        watcher.poll()


def _answer(link: socket.socket, grammar: Grammar, vocabulary: Vocabulary) -> None:
    try:
        answer = _try(grammar, vocabulary)
    except GrammarError as error:
        answer = Answer(refusal=str(error))
    except RecursionError:
        answer = Answer(refusal="it is nested too deeply")
    except Exception as error:
        exhausted = isinstance(error, MemoryError) or "bad_alloc" in str(error)
        answer = Answer(refusal=f"it needs over {MEMORY_BYTES >> 20} MiB to compile" if exhausted else complaint(error))
    with suppress(OSError):
        send(link, answer)


def _try(grammar: Grammar, vocabulary: Vocabulary) -> Answer:
    text = translate(grammar)
    started = time.process_time()
    native = compiled(text, grammar.kind == "structural_tag", vocabulary.native)
    if native.memory_size_bytes() > COMPILED_BYTES:
        raise GrammarError(f"it compiles to more than the limit of {COMPILED_BYTES >> 20} MiB")
    # A grammar that matches nothing, or whose first mask is too slow, fails here and is refused.
    Matcher(native, vocabulary, Budget()).fill(np.zeros((1, -(-vocabulary.size // 32)), np.int32), ())
    return Answer(text, time.process_time() - started)


if __name__ == "__main__":
    with suppress(ConnectionError):  # the worker has died, and a traceback here would pass for the cause
        main(*sys.argv[1:])
