"""A plain run's replies, which every other set-up of an engine must repeat bit for bit.

The models have their full width and vocabulary, and few layers, so that each set-up loads in seconds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.gpu_run.models import engine_of, model
from benchmarks.gpu_run.stage import Stage
from engine.assemble import Engine
from engine.families.config import load_config
from engine.parts.routing_layout import RoutingLayout
from engine.request import Grammar, SamplingParams
from tests.engines import Reply, generate, mixed_jobs

Jobs = list[tuple[list[int], SamplingParams]]
DRAFTS = {"speculative_num_steps": 2}


class Baseline:
    def __init__(self, stage: Stage, kind: str) -> None:
        self.stage, self.kind = stage, kind
        self.folder = self.model(seed=0)
        self.jobs = _jobs(stage, has_experts := bool(RoutingLayout.of(load_config(self.folder))))
        with self.engine() as engine:
            self.replies = replies = generate(engine, self.jobs)
            assert engine.loop.counters["guard_syncs"] and any(reply.experts for reply in replies) == has_experts
        assert {reply.finish and reply.finish.reason for reply in replies} <= {"length", "stop"}
        assert len({token.logprob for reply in replies for token in reply.tokens}) > len(self.jobs)

    def model(self, seed: int) -> Path:
        return model(self.stage, self.kind, 1 if self.stage.rehearses else 3, seed)

    @contextmanager
    def engine(self, folder: Path | None = None, **settings: Any) -> Iterator[Engine]:
        tokens, page_size = (512, 4) if self.stage.rehearses else (1 << 17, 16)
        with engine_of(folder or self.folder, **{"max_total_tokens": tokens, "page_size": page_size} | settings) as it:
            yield it

    def repeat(self, engine: Engine) -> list[Reply]:
        assert_equal(replies := generate(engine, self.jobs), self.replies)
        return replies

    def check(self, name: str, settings: dict[str, Any], evidence: str | None = None) -> None:
        """`evidence` is a counter that shows the mechanism at work."""
        with self.stage.check(f"{self.kind}: {name}"), self.engine(**settings) as engine:
            self.repeat(engine)
            assert not evidence or engine.scheduler.counters[evidence], f"the run had no {evidence}"


def assert_equal(replies: list[Reply], expected: list[Reply]) -> None:
    wrong = [index for index, (ours, theirs) in enumerate(zip(replies, expected, strict=True)) if ours != theirs]
    if wrong:
        ours, theirs = (
            [*each.scores, *each.tokens, each.finish, each.experts] for each in (replies[wrong[0]], expected[wrong[0]])
        )
        at, pair = next((at, pair) for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1])
        raise AssertionError(f"replies {wrong} differ. The first does at its entry {at}:\n{pair[0]!r}\n{pair[1]!r}")


def _jobs(stage: Stage, has_experts: bool) -> Jobs:
    """The last two are long and repetitive enough for any drafter to be right at times."""
    count, longest, new_tokens = (2, 16, 3) if stage.rehearses else (80, 3000, 40)
    jobs = mixed_jobs(count, longest=longest, new_tokens=new_tokens)
    if has_experts:
        jobs[1::4] = [(prompt, replace(params, experts_from=0)) for prompt, params in jobs[1::4]]
    digits = SamplingParams(3, seed=1, stop_token_ids=(0,), grammar=Grammar("regex", "[0-9]{40}", (0,)))
    biased = SamplingParams(4 * new_tokens, seed=99, logit_bias={5: 50, 6: 50})
    # Short prompts with long replies are admitted together, and then outgrow a small pool.
    growing = [([seed], SamplingParams(longest // 5, seed=seed)) for seed in range(0 if stage.rehearses else 12)]
    return [*jobs, *growing, (jobs[1][0], digits), ([5, 6, 6, 5], biased), ([6, 6, 5, 5, 6], biased)]
