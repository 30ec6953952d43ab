"""What a decode rank gains by choosing its prefill worker from the whole fleet's backlog. It runs in the simulator.

python -m benchmarks.prefill_choice

The other two rules are its own backlog alone, and the least backlog in the fleet, which herds.
"""

import random
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, quantiles
from unittest.mock import patch

from baton.sim.cluster import Cluster
from baton.sim.layout import FlatCosts, Layout, Workers
from benchmarks.rounds import header, row
from benchmarks.servers import parser_for
from disagg.routing.record import Record, Submission
from disagg.transfer import receiver
from disagg.transfer.choice import PrefillChoice
from engine.limits import Limits
from engine.request import SamplingParams

PAGE, TOKEN_SECONDS = 64, 5e-5  # a prefill worker computes 20,000 tokens a second
SYSTEM_TOKENS, LENGTHS, QUESTION_TOKENS = 64, (1024, 2048, 4096, 12288), 512
LOADS = "unrelated prompts", "one system prompt", "shared documents", "conversations"


class OwnBacklog(PrefillChoice):
    def choose(self, usable: list[str], names: list[bytes], first: int) -> str:
        turn = int.from_bytes(names[0]) % len(usable)
        return min(usable[turn:] + usable[:turn], key=self.own.__getitem__)


class LeastBacklog(PrefillChoice):
    def choose(self, usable: list[str], names: list[bytes], first: int) -> str:
        return min(usable, key=lambda each: self._others.get(each, 0) + self.own[each])


RULES = {"own backlog": OwnBacklog, "least in the fleet": LeastBacklog, "Baton": PrefillChoice}


@dataclass(frozen=True)
class Figures:
    mean: float  # seconds to the first token
    p99: float
    computed: float  # tokens, by the prefill workers
    lent: float  # bytes


def prompts_of(load: str, requests: int, rng: random.Random) -> list[list[int]]:
    def text(length: int) -> list[int]:
        return [rng.randrange(1 << 30)] * length

    system = [] if load == "unrelated prompts" else text(SYSTEM_TOKENS)
    if load in ("unrelated prompts", "one system prompt"):
        return [system + text(rng.choice(LENGTHS)) for _ in range(requests)]
    stems, prompts = [system + text(rng.choice(LENGTHS)) for _ in range(requests // 4)], []
    for _ in range(requests):
        index = rng.randrange(len(stems))
        prompts.append(stems[index] + text(QUESTION_TOKENS))
        if load == "conversations":
            stems[index] = prompts[-1][:24_000]
    return prompts


def simulate(rule: type[PrefillChoice], load: str, prefills: int, requests: int, seed: int = 0) -> Figures:
    """With three decode workers for each prefill worker. Unrelated prompts keep those 70% busy."""
    rng, waits = random.Random(seed), dict[str, float]()
    # Long replies make the router use all decode workers. With a small pool, only prefill workers keep a document.
    decode_pages, reply_tokens = (512, 4) if load == "shared documents" else (8192, 100)
    limits = Limits(32_000, 8192, PAGE, 64, 2048)
    workers = (
        Workers("prefill", prefills, limits, FlatCosts(0.01, TOKEN_SECONDS)),
        Workers("decode", 3 * prefills, replace(limits, pages=decode_pages), FlatCosts(0.04, TOKEN_SECONDS)),
    )
    rate = 0.7 * prefills / (fmean(LENGTHS) * (TOKEN_SECONDS + 0.01 / 2048))

    def note(began: float, record: Record) -> None:
        if record.tokens:
            waits.setdefault(record.id, cluster.clock.now - began)

    def refused(error: Exception) -> None:
        raise error

    with patch.object(receiver, "PrefillChoice", rule), Cluster(Layout(workers)) as cluster:
        time = cluster.clock.now
        for id, prompt in enumerate(prompts_of(load, requests, rng)):
            time += rng.expovariate(rate)
            submission = Submission(str(id), prompt, SamplingParams(reply_tokens))
            cluster.clock.at(time, partial(cluster.router.submit, submission, partial(note, time), refused))
        assert cluster.clock.run(lambda: len(waits) == requests, time + 3600)
        cluster.clock.run(deadline=cluster.clock.now + 1)  # for the last reports
        counters = cluster.counters()
    p99 = quantiles(waits.values(), n=100)[-1]
    return Figures(fmean(waits.values()), p99, counters["remote_prefill_tokens"], counters.get("kv_lent_bytes", 0))


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("--prefill-workers", type=int, default=16)
    parser.add_argument("--requests", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    header("Load", "Rule", "First token, mean s", "p99 s", "Million tokens computed", "GB lent")
    for load in LOADS:
        for name, rule in RULES.items():
            each = simulate(rule, load, options.prefill_workers, options.requests, options.seed)
            row(load, name, *(f"{cell:.2f}" for cell in (each.mean, each.p99, each.computed / 1e6, each.lent / 1e9)))


if __name__ == "__main__":
    main()
