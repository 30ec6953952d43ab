"""Plants the faults named in TEST_FAULTS in every Python process that has this folder on its path."""

import json
import os
import time
from pathlib import Path

from engine import loop
from engine.schedule.constraint import Constraint
from engine.schedule.plan import Plan
from engine.schedule.scheduler import Planned, Scheduler

FAULTS = os.environ.get("TEST_FAULTS", "").split()
DOOMED = 250  # the matcher of a prompt that starts with this token fails after its fifth token
failed_here = False

if "matcher" in FAULTS:
    masks = Constraint.masks

    def failing_masks(self, tokens, prompt_length, drafts):
        global failed_here
        if tokens[0] == DOOMED and len(tokens) >= prompt_length + 5:
            failed_here = True
            raise RuntimeError("planted fault")
        return masks(self, tokens, prompt_length, drafts)

    Constraint.masks = failing_masks

if "slow-masks" in FAULTS:
    quick_masks = Constraint.masks

    def slow_masks(self, tokens, prompt_length, drafts):
        time.sleep(0.4)
        return quick_masks(self, tokens, prompt_length, drafts)

    Constraint.masks = slow_masks

if "no-guard" in FAULTS or "skip-forward" in FAULTS:
    step = loop.Loop.step

    def faulty_step(self, *arguments):
        vote = self.vote

        def tampered(mine):
            votes = vote(mine)
            if "no-guard" in FAULTS:
                return [each._replace(guard=False) for each in votes]
            return [each._replace(tokens=0) for each in votes] if failed_here and not mine.tokens else votes

        self.vote = tampered
        try:
            return step(self, *arguments)
        finally:
            self.vote = vote

    loop.Loop.step = faulty_step

if "turnstile" in FAULTS:  # a worker takes only as many steps as a file allows its role
    from disagg.workers import rank

    plan, steps_taken, roles, health = Scheduler.plan, 0, [], rank.Health

    def note_role(fleet, name):
        roles.append(fleet.disaggregation_mode)
        return health(fleet, name)

    def gated_plan(self):
        global steps_taken
        allowed = json.loads(Path(os.environ["TEST_TURNSTILE"]).read_text())[roles[0]]
        planned = plan(self) if steps_taken < allowed else Planned(Plan(), [])
        steps_taken += bool(planned.tables)
        return planned

    Scheduler.plan, rank.Health = gated_plan, note_role

if "slow-rank" in FAULTS:  # the second rank of a worker is late to learn of each new state
    from disagg.workers import rank
    from disagg.workers.reconciler import Reconciler

    hear, first_heard, ranks, join = Reconciler.hear, {}, [], rank._meet

    def note_rank(size, place):
        ranks.append(place.rank)
        return join(size, place)

    def hear_late(self, state):
        is_late = ranks == [1] and time.monotonic() < first_heard.setdefault(state.serial, time.monotonic()) + 0.3
        if not is_late:
            hear(self, state)

    Reconciler.hear, rank._meet = hear_late, note_rank

if "endless-collective" in FAULTS:  # as on a GPU, where one that lacks a peer waits with no deadline
    from engine.parallel import group

    def wait_for_ever(self, parts):
        while not self.failure:
            time.sleep(0.01)

    group.RankGroup.all_gather, group.share_board = wait_for_ever, lambda rendezvous: None

if "poison" in FAULTS:
    healthy_plan = Scheduler.plan

    def poisoned_plan(self):
        if any(table.seq.tokens[0] == DOOMED for table in self.running):
            os._exit(1)
        return healthy_plan(self)

    Scheduler.plan = poisoned_plan
