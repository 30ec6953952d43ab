"""The seeds reach each tier and each fault of a store, and catch a bug in the tiers."""

import re

import pytest

from baton.sim.faults.seeds import run_seeds
from baton.sim.faults.stage import KINDS
from baton.sim.faults.tiers import Tiers
from disagg.tiers.lane import Lane
from disagg.tiers.stored_pages import StoredPages
from tests.baton.sim.faults.test_seeds import plant

SEEDS = [seed for seed in range(1000) if Tiers(seed).has_store]
EVENTS = (
    *("store dies", "store freezes", "store freezes for good", "store is full"),
    *("store loses pages", "store damages pages", "kv_store_damaged_pages", "kv_store_failures"),
    *(f"{kind}: kv_{tier}_restored_tokens" for kind in KINDS for tier in ("host", "store")),
)
BUGS = {
    "a record is not checked": (
        *(StoredPages._checked, "page_format.decode(record, self.identity, key, size)", "record.rjust(size)[-size:]"),
        "reads a page|reads a window|goes on from a recurrent state",  # by the kind of model that meets it first
    ),
    "a read has no deadline": (Lane.advance, "now > job.deadline", "False", "never came to rest"),
    "a store that has failed is never probed": (Lane.advance, "self._recover(now)", "pass", "not used again"),
}


@pytest.mark.slow
def test_seeds_with_a_store_pass_and_meet_each_of_its_faults():
    seen, failures = run_seeds(SEEDS[:100])
    assert failures == {}
    assert [name for name in EVENTS if not seen[name]] == []


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *change, symptom = BUGS[bug]
    plant(monkeypatch, *change)
    [(seed, failure)] = run_seeds(SEEDS, most_failures=1).failures.items()
    print(f"seed {seed}: {failure}")
    assert failure.startswith("Violation") and re.search(symptom, failure)
