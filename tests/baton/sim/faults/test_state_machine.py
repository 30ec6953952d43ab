"""Whatever is done to a fleet, and in whatever order, no request is lost or changed and no page leaks."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from baton.sim.faults.trial import Trial

STEPS = st.sampled_from((0, 0.1, 0.5, 1, 3))  # after each action, so that the next one finds work at every stage
CALLS = ("abort", "flush", "update", "pause: abort", "pause: retract", "pause: in_place", "train: in_place")
LOSSES = ("kill", "freeze", "drain", "partition", "restart a router", "freeze a router")
seen = Counter()


class Machine(RuleBasedStateMachine):
    """The trial checks its rules at every step, and each token as it comes."""

    trial, losses = None, 0

    @initialize(fleet=st.integers(0, 999))
    def start(self, fleet):
        self.trial = Trial(fleet)
        self.trial.cluster.__enter__()

    @rule(count=st.integers(1, 3), steps=STEPS)
    def submit(self, count, steps):
        for _ in range(count):
            self.trial.clients.request()
        self.trial.let_run(steps)

    @rule(steps=STEPS)
    def follow_up(self, steps):
        self.trial.clients.follow_up()
        self.trial.let_run(steps)

    @rule(name=st.sampled_from(CALLS), steps=STEPS)
    def call(self, name, steps):
        self.trial.faults()[name]()
        self.trial.let_run(steps)

    @rule(steps=STEPS)
    def resume(self, steps):
        self.trial.calls.resume()
        self.trial.let_run(steps)

    @rule(steps=STEPS)
    def train_under_a_stream(self, steps):
        self.call("train: in_place", steps)

    @precondition(lambda self: self.losses < 3)
    @rule(name=st.sampled_from(LOSSES), steps=STEPS)
    def lose_a_process(self, name, steps):
        self.losses += 1
        self.call(name, steps)

    def teardown(self):
        if self.trial:
            try:
                self.trial.heal()
            finally:
                self.trial.cluster.close()
            seen.update(self.trial.seen)


@pytest.mark.slow
def test_no_order_of_calls_and_faults_loses_a_request_changes_a_token_or_leaks_a_page():
    options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Machine, settings=settings(max_examples=150, stateful_step_count=30, **options))
    mechanisms = (
        "rebootstraps",
        "failovers",
        "kv_transfer_bytes",
        "refused update",
        "kept in place",
        "crossed an update",
    )
    assert min(seen[name] for name in (*mechanisms, "abort", "flush")) >= 10, str(seen)
