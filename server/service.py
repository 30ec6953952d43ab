"""What every route works with."""

from dataclasses import dataclass, field

from starlette.requests import Request

from disagg.routing.fleet import Fleet
from disagg.routing.router import Router
from engine.errors import RequestError
from engine.settings import Settings
from server.limits import MAX_CHOICES, MAX_REQUEST_TOKENS
from server.model import ServedModel
from server.monitoring.metrics import Metrics
from server.protocol.responses import HttpError
from server.turns import Turns


@dataclass
class OpenLogprobs:
    count: int = 0


@dataclass
class Service:
    settings: Settings
    model: ServedModel
    router: Router
    metrics: Metrics
    turns: Turns = field(default_factory=Turns)
    open_logprobs: OpenLogprobs = field(default_factory=OpenLogprobs)
    launched: bool = False  # every worker that was started with the router has been ready
    closing: bool = False  # a signal has come, and only open requests are served
    open_exchanges: int = 0  # HTTP requests being answered, other than for health and metrics

    @property
    def fleet(self) -> Fleet:
        return self.router.fleet

    @property
    def request_token_limit(self) -> int:
        return min(MAX_REQUEST_TOKENS, self.settings.admission.max_queued_tokens)

    def check_model_name(self, name: str | None) -> None:
        if name and name not in (self.model.name, "default"):  # SGLang's clients send that when they have no name
            message = f"model {name[:200]!r} does not exist; this server has {self.model.name!r}"
            raise HttpError(404, message, "model", "model_not_found")

    def check_choice_count(self, count: int, field: str) -> None:
        """A request that could not fit an empty queue gets a 400, since retrying a 429 would never help."""
        limit = min(MAX_CHOICES, self.settings.admission.max_queued_requests)
        if count > limit:
            raise RequestError(field, f"asks for {count} choices (prompts times n); the limit is {limit}")


def service_of(request: Request) -> Service:
    return request.app.state.service
