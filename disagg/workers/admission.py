"""Hands the routers' requests to the scheduler, each as soon as its grammar is compiled."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from engine.grammar.errors import GrammarError
from engine.request import Finish, Grammar, Request, RequestOutput
from engine.schedule.constraint import Constraint, Matcher
from engine.schedule.scheduler import Scheduler

log = logging.getLogger(__name__)

Compile = Callable[[Grammar], Future[Any]]  # of a Matcher; futures are invariant


class Admission:
    def __init__(
        self,
        scheduler: Scheduler,
        compile: Compile,
        vocab_size: int,
        clock: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.queued: list[tuple[str, float]] = []  # requests that have left the queue, and their seconds in it
        self.compiling: dict[str, tuple[Request, Future[Matcher]]] = {}
        self._scheduler, self._compile, self._vocab_size = scheduler, compile, vocab_size
        self._answers: list[RequestOutput] = []
        self._clock = clock

    def submit(self, request: Request) -> None:
        self.abort(request.id)
        log.debug("request %r: attempt %d arrived with %d tokens", request.id, request.attempt, len(request.tokens))
        if request.params.grammar:
            self.compiling[request.id] = request, self._compile(request.params.grammar)
        else:
            self._accept(request, None)

    def abort(self, id: str) -> None:
        if id in self.compiling:
            self.compiling.pop(id)[1].cancel()
        self._scheduler.abort(id)

    def fail_adapter(self, adapter: str, why: str) -> None:
        for seq in [each for each in self._scheduler.waiting if each.params.adapter == adapter]:
            self._scheduler.abort(seq.request.id)
            self._answer(seq.request, Finish("error", f"the worker could not get the request's adapter: {why}"))

    def advance(self) -> None:
        for request, future in [entry for entry in self.compiling.values() if entry[1].done()]:
            del self.compiling[request.id]
            if error := future.exception():
                self._answer(request, Finish("refused", str(error)))
                continue
            constraint = Constraint(future.result(), self._vocab_size)
            try:
                constraint.catch_up(request.tokens, request.prompt_length)
            except GrammarError as error:  # tokens that the fleet sampled would pass
                self._answer(request, Finish("refused", str(error), "resume_ids"))
            else:
                self._accept(request, constraint)

    def take_outputs(self) -> list[RequestOutput]:
        answers, self._answers = self._answers, []
        return answers + self._scheduler.take_outputs()

    def _accept(self, request: Request, constraint: Constraint | None) -> None:
        on_start = None if request.attempt else partial(self._leaves_queue, request.id, self._clock())
        self._scheduler.add(request, constraint=constraint, on_start=on_start)
        self._answer(request, None)

    def _leaves_queue(self, id: str, since: float) -> None:
        self.queued.append((id, self._clock() - since))

    def _answer(self, request: Request, finish: Finish | None) -> None:
        self._answers.append(RequestOutput(request.id, request.attempt, len(request.tokens), finish=finish))
