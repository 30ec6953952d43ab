"""One seed's fleet, and what its clients and faults all need to know."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from random import Random

from baton.sim.cluster import Cluster
from baton.sim.faults.rules import Rules
from baton.sim.hooks import Hooks
from baton.sim.layout import FlatCosts, Layout, Link, RouterCosts, Workers
from baton.sim.models import VOCAB
from baton.sim.rank import Rank
from baton.sim.router import SimulatedRouter
from engine.limits import Limits
from engine.loop import POLL_SECONDS
from engine.settings import Role, Settings

CONTEXT = 40
TIMEOUT = 1.0
PATIENCE = 50.0  # seconds in which a healed fleet must send a token or come to rest
KINDS = ("full attention", "window", "recurrent")  # of model; the seeds take turns
POISON = "poison"  # the cache salt of a request that kills each worker that admits it


def with_rolling_pages(limits: Limits, kind: str, window: int, rng: Random) -> Limits:
    """From the fewest that will do, to plenty."""
    limits = replace(limits, window=window if kind == "window" else 0)
    return replace(limits, rolling_pages=limits.rolling_per_row + rng.choice((0, 1, 4, 12, 60)))


def random_layout(seed: int, rng: Random) -> Layout:
    page_size, drafts = rng.choice((1, 2, 4, 4, 8)), rng.choice((0, 0, 1, 3))
    least, sizes = Limits(CONTEXT, 0, page_size, 1, 1, drafts), Random(f"{seed}/rolling pages")
    kind, window = KINDS[seed % len(KINDS)], sizes.choice((2, 7, 13))

    def workers(role: Role, count: int) -> Workers:
        pages = least.pages_for(least.row_length + rng.choice((0, 0, 12, 60)))
        limits = Limits(CONTEXT, pages, page_size, rng.choice((2, 4, 8)), rng.choice((5, 12, 64)), drafts)
        costs = FlatCosts(step=rng.choice((0.004, 0.03, 2.4 * POLL_SECONDS)), token=5e-4, turn=rng.choice((1e-4, 5e-3)))
        link = Link(rng.choice((1e-4, 1e-4, 0.008)), rng.choice((1e9, 1e11)))
        ranks = 2 if count == 1 and role != "prefill" and rng.random() < 0.5 else 1
        limits = limits if kind == "full attention" else with_rolling_pages(limits, kind, window, sizes)
        return Workers(role, count, limits, costs, ranks, rng.random() < 0.7, link)

    prefills, decodes = rng.choice((0, 1, 1, 2)), rng.choice((1, 1, 2))
    settings = Settings.of(
        worker_timeout=TIMEOUT,
        priority_head_start=2,
        disaggregation_transfer_backend="nixl" if seed % 5 == 4 else "zmq",
        local_prefill_tokens=rng.choice((0, 0, 10)),
        max_queued_requests=rng.choice((4, 64, 64)),
        disable_overlap_schedule=rng.random() < 0.15,
        disable_radix_cache=rng.random() < 0.05,
        speculative_algorithm="NGRAM" if drafts else None,
        speculative_num_steps=rng.choice((None, drafts)) or None,
    )
    return Layout(
        (workers("decode" if prefills else "null", decodes), workers("prefill", prefills)),
        settings,
        page_bytes=rng.choice((1 << 10, 1 << 20, 1 << 24, 1 << 25)),  # so a message or a credit covers few or many
        router=RouterCosts(0, 0, 0, rng.choice((0.0, 5e-4)), 0, 0),  # for a message
        proposal=0.8,
        drafts_by_floor=seed % 4 == 1,
        vocab_size=VOCAB,
        seed=seed,
        rolling_page_bytes=0 if kind == "full attention" else sizes.choice((1 << 10, 1 << 20, 1 << 25)),
        routers=Random(f"{seed}/routers").choice((1, 1, 2, 2, 3)),
        lease_seconds=TIMEOUT,
    )


class Stage:
    def __init__(self, seed: int, log: Callable[[str], object] | None, hooks: Hooks) -> None:
        self.rng, self.log = Random(seed), log
        self.cluster = Cluster(random_layout(seed, self.rng), checked=True, hooks=hooks)
        self.rules = Rules(self.cluster)
        self.seen: Counter[str] = Counter()  # faults that struck, and mechanisms that ran
        self.open_faults = self.poisonings = 0
        self.blows = 0  # other faults that may cost a worker
        self.struck: list[str] = []  # for each of those that should cost only one router's requests, its address
        self.has_aborted = False  # a call was made that ends running requests

    def note(self, event: str, kind: str | None = None) -> None:
        if kind:
            self.seen[kind] += 1
        if self.log:
            self.log(f"{self.cluster.clock.now:9.5f}  {event}")

    def later(self, delay: float, heal: Callable[[], object]) -> None:
        """A fault is open until then."""

        def end() -> None:
            self.open_faults -= 1
            heal()

        self.open_faults += 1
        self.cluster.clock.after(delay, end)

    def duration(self) -> float:
        """Well within the timeout, about as long, or well beyond."""
        return self.rng.choice((0.1, 0.3, 1.4, 2.0)) * self.rng.uniform(0.5, 1) * TIMEOUT

    @property
    def running(self) -> list[SimulatedRouter]:
        return [router for router in self.cluster.routers if router.is_running]

    def router(self) -> SimulatedRouter | None:
        """Any that runs."""
        return self.rng.choice(self.running) if self.running else None

    def strike(self, router: SimulatedRouter, event: str, kind: str) -> None:
        self.note(f"{router.address} {event}", kind)
        self.blows += 1
        self.struck.append(router.address)

    def victim(self) -> Rank | None:
        self.blows += 1
        return self.rng.choice(list(self.cluster.ranks.values())) if self.cluster.ranks else None
