"""Hands the routers' requests to the scheduler, each as soon as its grammar is compiled."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec.structs import replace

from engine.errors import RequestError
from engine.request import Finish, Grammar, Request, RequestOutput, check_request
from engine.schedule.constraint import Constraint, Matcher, finish_for
from engine.schedule.scheduler import Scheduler

log = logging.getLogger(__name__)

Compile = Callable[[Grammar], Future[Any]]  # of a Matcher; futures are invariant
_CATCH_UP_SECONDS = 0.05


class Admission:
    def __init__(
        self,
        scheduler: Scheduler,
        compile: Compile,
        vocab_size: int,
        clock: Callable[[], float] = lambda: 0.0,
        has_experts: bool = True,
    ) -> None:
        self.queued: list[tuple[str, float]] = []  # requests that have left the queue, and their seconds in it
        self.compiling: dict[str, tuple[Request, Future[Matcher]]] = {}
        self._behind: dict[str, Constraint] = {}  # of those that have compiled, and not yet seen all their tokens
        self._scheduler, self._compile, self._vocab_size = scheduler, compile, vocab_size
        self._answers: list[RequestOutput] = []
        self._clock, self._has_experts = clock, has_experts

    def submit(self, request: Request) -> None:
        self.abort(request.id)
        log.debug("request %r: attempt %d arrived with %d tokens", request.id, request.attempt, len(request.tokens))
        try:
            self._check(request)
        except RequestError as error:
            self._answer(request, Finish("error", f"the worker got a request that no router would admit: {error}"))
            return
        if request.params.grammar:
            self.compiling[request.id] = request, self._compile(request.params.grammar)
        else:
            self._accept(request, None)

    def abort(self, id: str) -> None:
        if id in self.compiling:
            self.compiling.pop(id)[1].cancel()
            self._behind.pop(id, None)
        self._scheduler.abort(id)

    def fail_adapter(self, adapter: str, why: str) -> None:
        for seq in [each for each in self._scheduler.waiting if each.params.adapter == adapter]:
            self._scheduler.abort(seq.request.id)
            self._answer(seq.request, Finish("error", f"the worker could not get the request's adapter: {why}"))

    def advance(self) -> None:
        """Resumed requests take turns to catch up, and stop in time for this rank to be heard from."""
        deadline = self._clock() + _CATCH_UP_SECONDS
        for request, future in [entry for entry in self.compiling.values() if entry[1].done()]:
            if len(request.tokens) > request.prompt_length and self._clock() >= deadline:
                continue
            del self.compiling[request.id]
            if error := future.exception():
                self._answer(request, Finish("refused", str(error)))
                continue
            constraint = self._behind.pop(request.id, None) or Constraint(future.result(), self._vocab_size)
            try:
                has_caught_up = self._catch_up(constraint, request, deadline)
            except Exception as error:  # a grammar that allowed these tokens before allows them again
                self._answer(request, finish_for(error, request, len(request.tokens), "resume_ids"))
                continue
            if has_caught_up:
                self._accept(request, constraint)
            else:
                self.compiling[request.id], self._behind[request.id] = (request, future), constraint

    def take_outputs(self) -> list[RequestOutput]:
        answers, self._answers = self._answers, []
        return answers + self._scheduler.take_outputs()

    def _catch_up(self, constraint: Constraint, request: Request, deadline: float) -> bool:
        while not constraint.catch_up(request.tokens, request.prompt_length, most=1):
            if self._clock() >= deadline:
                return False
        return True

    def _check(self, request: Request) -> None:
        """Kernels trust what they are given, so one bad message could end this worker and all its requests."""
        tokens, params, context_length = request.tokens, request.params, self._scheduler.limits.context_length
        if params.max_new_tokens is not None and params.max_new_tokens < params.min_new_tokens < 2**31:
            params = replace(params, min_new_tokens=0)  # the router cuts only the maximum to what the context has left
        check_request(tokens[: max(0, request.prompt_length)], params, self._vocab_size, context_length)
        reply, room = tokens[request.prompt_length :], context_length - request.prompt_length
        most = room if params.max_new_tokens is None else min(room, params.max_new_tokens)
        if reply and not (len(reply) < most and 0 <= min(reply) <= max(reply) < self._vocab_size):
            raise RequestError("resume_ids", "is too long, or has a token id outside the vocabulary")
        if request.prompt_length > len(tokens):
            raise RequestError("prompt", "is cut short")
        if params.choice < 0:
            raise RequestError("n", "is negative")
        if params.experts_from is not None and not self._has_experts:
            raise RequestError("return_routed_experts", "needs a model that has experts")

    def _accept(self, request: Request, constraint: Constraint | None) -> None:
        on_start = None if request.attempt else partial(self._leaves_queue, request.id, self._clock())
        self._scheduler.add(request, constraint=constraint, on_start=on_start)
        self._answer(request, None)

    def _leaves_queue(self, id: str, since: float) -> None:
        self.queued.append((id, self._clock() - since))

    def _answer(self, request: Request, finish: Finish | None) -> None:
        self._answers.append(RequestOutput(request.id, request.attempt, len(request.tokens), finish=finish))
