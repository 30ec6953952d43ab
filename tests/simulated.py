"""A simulated engine to step by hand, for testing schedulers and transfers by the thousand."""

import random
from dataclasses import replace

from baton.sim.device import Timing
from baton.sim.engine import SimulatedEngine
from baton.sim.layout import Layout
from baton.sim.models import CheckedModel, Resolved, hashes_of, token_after
from engine.request import Finish, Token
from engine.schedule.draft_length import DraftLength
from engine.schedule.plan import Plan
from engine.settings import Settings
from tests.engines import Reply

LAYOUTS = {overlap: Layout((), Settings.of(disable_overlap_schedule=not overlap)) for overlap in (False, True)}


class RandomDraftLength(DraftLength):
    def __init__(self, most, rng):
        super().__init__(most)
        self.choose = lambda rows, backlog: rng.randint(0, most)


class DraftedModel(CheckedModel):
    """It also keeps a drafter's KV, and fails on verifying a draft that was made without all of it."""

    def __init__(self, limits):
        super().__init__(limits)
        self.draft_kv = [[None] * limits.page_size for _ in range(limits.pages)]
        self.backlog = self.followed = 0  # positions
        self._drafted_well = set()

    def run(self, plan, rows, masks):
        super().run(replace(plan, work=[]), Resolved([], [], []), {})
        starts = {work.row: start for work, start in zip(plan.work, rows.starts, strict=True)}
        assert plan.backlog_tokens <= self._limits.step_tokens or len(plan.work) == 1
        assert all(work.length <= self._limits.step_tokens for work in plan.backlog)
        self.backlog += plan.backlog_tokens
        for work in plan.backlog:
            end = work.start + work.length
            self._follow(work.row, work.start, min(end, starts[work.row]), end)
        outcomes = super().run(Plan(plan.work, draft_steps=plan.draft_steps), rows, masks)
        for work, start, outcome in zip(plan.work, rows.starts, outcomes, strict=True):
            assert work.row in self._drafted_well or not outcome.drafted
            self._drafted_well.discard(work.row)
            end = start + (len(outcome.tokens) if work.start is None else work.length)
            self.followed += (end - start) * bool(plan.draft_steps)
            if plan.draft_steps and self._follow(work.row, start, end, end + work.samples * plan.draft_steps):
                self._drafted_well.add(work.row)
        return outcomes

    def write_pages(self, pages, data, rolling):
        super().write_pages(pages, data, rolling)
        for page in () if rolling else pages:
            self.draft_kv[page] = [None] * self._limits.page_size

    def _follow(self, number, start, end, reach):
        """Whether what it read was sound. What it writes from `end` on never is."""
        row, size = self._rows[number], self._limits.page_size
        is_sound = [slot for page in row.table for slot in self.draft_kv[page]][:start] == row.hashes[:start]
        for at in range(start, reach):
            self.draft_kv[row.table[at // size]][at % size] = row.hashes[at] if is_sound and at < end else None
        return is_sound


def simulated_engine(limits, seed=0, overlap=True, lengths=None):
    rng = random.Random(seed)
    lengths = lengths or RandomDraftLength(limits.drafts, rng)
    model = DraftedModel(limits) if limits.drafts else CheckedModel(limits)
    return SimulatedEngine(LAYOUTS[overlap], limits, model, rng, Timing(), draft_length=lengths)


def expected_reply(prompt, params, context_length):
    reply, tokens = Reply(), list(prompt)
    if params.score_from:
        hashes = hashes_of(prompt)
        reply.scores = [
            Token(prompt[at], token_after(hashes[at - 1], 0).logprob) for at in range(params.score_from, len(prompt))
        ]
    while len(reply.tokens) != params.max_new_tokens and len(tokens) < context_length:
        reply.tokens.append(token_after(hashes_of(tokens)[-1], params.seed))
        tokens.append(reply.tokens[-1].id)
        if tokens[-1] in params.stop_token_ids:
            reply.finish = Finish("stop")
            return reply
    reply.finish = Finish("length")
    return reply
