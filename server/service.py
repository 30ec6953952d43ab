"""What every API works with."""

import time
from dataclasses import dataclass, field

from disagg.routing.adapter_loader import AdapterLoader
from disagg.routing.fleet import Fleet, Overloaded, Unavailable
from disagg.routing.router import Router
from disagg.routing.updater import Updater
from engine.errors import RequestError
from engine.settings import Settings
from server.errors import UnknownModel
from server.limits import MAX_CHOICES
from server.model import ServedModel
from server.monitoring.metrics import Metrics
from server.monitoring.tracer import Span
from server.store.interface import Store
from server.store.memory import MemoryStore
from server.turns import Turns


@dataclass
class Service:
    settings: Settings
    model: ServedModel
    router: Router
    metrics: Metrics
    updater: Updater
    adapter_loader: AdapterLoader
    turns: Turns = field(default_factory=Turns)
    store: Store = field(default_factory=MemoryStore)
    launched: bool = False  # every worker that was started with the router has been ready
    closing: bool = False  # a signal has come, and only open requests are served
    open_exchanges: int = 0  # HTTP requests being answered, other than for health and metrics
    open_logprobs: int = 0
    held_places: int = 0  # in the queue, for choices that are being parsed, tokenized or submitted
    held_tokens: int = 0  # in the prompts of all open choices

    @property
    def fleet(self) -> Fleet:
        return self.router.fleet

    @property
    def context_length(self) -> int:
        """The model's own, until a worker has joined."""
        return self.fleet.context_length or self.model.config.max_positions

    @property
    def adapters(self) -> dict[str, str]:
        """The id of each one's content, by its name."""
        return self.fleet.control.state.adapters

    def adapter_id(self, name: str, field: str) -> str:
        """Of the content that has this name now; empty for no name. Raises UnknownModel or Unavailable."""
        if not name or name in self.adapters:
            return name and self.adapters[name]
        if name in self.fleet.awaited_adapters:
            raise Unavailable(f"the adapter {name!r} is still loading")
        others = f" and {len(self.adapters)} adapters, which /v1/models lists" if self.adapters else ""
        raise UnknownModel(field, f"{name[:200]!r} does not exist; this server has {self.model.name!r}{others}")

    def check_model_name(self, name: str | None) -> None:
        """It is the base model's or an adapter's."""
        self.adapter_id(self.model.adapter_of(name), "model")

    def check_choice_count(self, count: int, field: str) -> None:
        """A request that could not fit an empty queue is itself at fault, since retrying it would never help."""
        limit = min(MAX_CHOICES, self.settings.admission.max_queued_requests)
        if count > limit:
            raise RequestError(field, f"asks for {count} choices (prompts times n); the limit is {limit}")

    def check_room(self, places: int, tokens: int) -> None:
        limits = self.settings.admission
        if places > 0 and (taken := self.fleet.open_requests + self.held_places) + places > limits.max_queued_requests:
            raise Overloaded(f"{taken} requests are open, of at most {limits.max_queued_requests}")
        if tokens > 0 and (taken := self.held_tokens) + tokens > limits.max_queued_tokens:
            raise Overloaded(f"open requests hold {taken} prompt tokens, of at most {limits.max_queued_tokens}")


@dataclass
class Ticket:
    """One call's share of the queue."""

    service: Service
    id: str  # names the call in every process's log
    arrived: float = field(default_factory=time.monotonic)
    places: int = 0
    tokens: int = 0
    span: Span | None = None

    def hold(self, places: int, tokens: int) -> None:
        """Places for choices not yet submitted, and prompt tokens. Raises Overloaded."""
        self.service.check_room(places - self.places, tokens - self.tokens)
        self.service.held_places += places - self.places
        self.service.held_tokens += tokens - self.tokens
        self.places, self.tokens = places, tokens
