"""Seeded faults lose no request, change no token and leak no page; and a bug that does is caught."""

import inspect
import os
import subprocess
import sys
import textwrap
from functools import cache

import pytest

from baton.sim.faults.seeds import main, run_seeds
from baton.sim.faults.trial import Trial
from disagg.routing.cancels import Cancels
from disagg.routing.committer import Committer
from disagg.routing.control import Control
from disagg.routing.fleet import Fleet
from disagg.routing.follower import Follower
from disagg.routing.record import Record
from disagg.transfer.payloads import Payloads
from disagg.transfer.receiver import KvReceiver
from disagg.transfer.sender import KvSender
from disagg.weights.steps import Silence, Step
from disagg.workers.adapters import AdapterShelf
from disagg.workers.reconciler import Reconciler
from disagg.workers.routers import Routers
from disagg.workers.session import Session
from disagg.workers.tenancy import Tenancy
from engine.loop import Loop
from engine.schedule.expert_cache import ExpertCache
from engine.schedule.prefix_cache import PrefixCache
from engine.schedule.rolling_pages import RollingPages
from engine.schedule.rolling_prefix_cache import RollingPrefixCache
from engine.schedule.scheduler import Scheduler

SEEDS = 300
FAULTS = (
    *("lost", "late", "repeated", "partitioned", "killed", "frozen", "drained", "poisoned", "router restart"),
    *("slow step", "wedged", "unsaved call", "abandoned pause"),
    *("pause: abort", "pause: retract", "pause: in_place", "flush", "update", "refused update", "abort"),
    *(
        "router frozen",
        "router cut off",
        "cut off from the store",
        "state store down",
        "state store frozen",
        "state store wiped",
    ),
    *("release", "resume memory", "released under requests"),
    *("racing updates", "abort through another router", "undrain", "role"),
    *("load an adapter", "refused load an adapter", "unload an adapter"),
)
MECHANISMS = (
    *("rebootstraps", "failovers", "cached_tokens", "kv_transfer_bytes", "kv_lent_bytes", "spec_accepted_tokens"),
    *("guard_syncs", "idle rank in a lockstep", "kept in place", "crossed an update", "resumed"),
    *("update outlived every process", "whole step", "step ended by the next", "step ended by silence"),
    *("overloaded", "unavailable", "ended: stop", "ended: length", "ended: abort", "ended: error"),
    *("overtook", "overtook after a move", "resumed on another router", "dead router dropped"),
    *("experts of cached pages", "experts after a retraction", "experts after a failover", "experts across an update"),
    *("kv_direct_bytes", "kv_failed_reads"),
    *("passed a request that waits for its adapter", "outlived its adapter", "outlived its adapter and moved"),
    *("call without the store", "call of unknown outcome"),
    *(
        f"{kind}: {event}"
        for kind in ("window", "recurrent")
        for event in ("cached_tokens", "rebootstraps", "failovers", "kv_transfer_bytes", "kv_lent_bytes")
    ),
)

# A method, a piece of its source, what replaces that, and what the failure says.
BUGS = {
    "a repeated output is appended again": (
        *(Fleet._take_output, "output.start == record.position", "output.start <= record.position"),
        "request r",
    ),
    "a request whose matcher is lost is not given back": (
        *(Tenancy.hand_out, "self._give_back(output.id)", "self.remove(output.id)"),
        "never came to rest",
    ),
    "a page that straddles an update is named": (
        *(PrefixCache.seal, "[] if table.mixed else ", ""),
        "KV of other weights",
    ),
    "pages may arrive while a step in flight still writes to them": (
        *(KvReceiver.begin, "has_credit=between_steps", "has_credit=True"),
        "page",
    ),
    "no pages are reserved for the step in flight": (
        *(Scheduler._decode, " + sum(in_flight)", ""),
        "writes past the pages",
    ),
    "a window is freed a page too soon": (
        *(RollingPages.trim, "- self._depth", "- self._depth + bool(self._window)"),
        "row",
    ),
    "a snapshot that straddles an update is named": (
        *(RollingPages.seal, "[] if table.mixed else ", ""),
        "not what its name says",
    ),
    "a request goes on without its rolling pages": (
        *(RollingPrefixCache.catch_up, "self._follow(table) and super().catch_up(", "PrefixCache.catch_up(self, "),
        "whose rolling pages it lacks",
    ),
    "rolling pages are never freed": (
        *(RollingPages.trim, "< oldest", "< 0"),
        "lie behind",
    ),
    "a boundary that drafts may pass has no entry": (
        *(Scheduler._decode, "table, latest_start + length)", "table, latest_start + 1)"),
        "never given",
    ),
    "a transfer leaves its rolling pages unwritten": (
        *(Payloads.write, "if table and", "if False and"),
        "not its",
    ),
    "a recurrence starts from its slot and not from the snapshot": (
        *(Scheduler._map, "work.start or 0", "0"),
        "recurrent state",
    ),
    "a closed transfer keeps its pages": (
        *(KvSender._drop, "self._scheduler.abort(order.seq.request.id)", "pass"),
        "never came to rest",
    ),
    "an offer is not held": (
        *(KvSender._offer_pages, "offers.hold(order.peer, order.transfer, stop, pages, now)", "pass"),
        "on offer",
    ),
    "a request that is moved loses its priority": (
        *(Record.next_attempt, "alone=", "arrival=self.number, alone="),
        "lost its place",
    ),
    "a cached page has other experts than it was computed with": (
        *(ExpertCache.seal, "self._pages[name] = page", "self._pages[name] = bytes(len(page))"),
        "wrong routed experts",
    ),
    "a lost command goes unnoticed": (
        *(Session.accepts, "command.number != self.commands", "False"),
        "never came to rest",
    ),
    "masks are built before the previous step is committed": (
        *(Loop.step, "any(guards)", "False"),
        "matcher",
    ),
    "a control call returns when one rank has followed": (
        *(Follower._have_all_followed, "return all(", "return any("),
        "returned before",
    ),
    "an update is not saved": (
        *(Committer.commit, "elif desired.lasting", "elif desired.weights == self.state.weights and desired.lasting"),
        "a restart forgot the fleet's state",
    ),
    "a call waits for no other router": (
        *(Committer.await_followers, "peer.serial < serial", "False"),
        "returned before",
    ),
    "a router ignores the state that a rank has heard of": (
        *(Control.notice, "self._follower.hear(heard)", "pass"),
        "over the KV of other weights",
    ),
    "a rank follows whichever router spoke last": (
        *(Reconciler.hear, "state.serial > self._wanted.serial and ", ""),
        "went back",
    ),
    "a change does not build on the last": (
        *(Control.flush, "self.state.flushes + 1", "self.state.flushes ^ 1"),
        "undid another's",
    ),
    "a pause retracts nothing on other routers": (
        *(Follower._enter, "new.retractions != old.retractions or ", ""),
        "a pause left requests",
    ),
    "tokens are labelled with the launch weights": (
        *(Fleet._take_report, "message.applied.weights.version", "wire.Weights().version"),
        "wrong token",
    ),
    "a rank that starts afresh with one router drops every router's requests": (
        *(Tenancy.evict, "session.requests", "self._owned"),
        "never came to rest",
    ),
    "a dead router's requests stay": (
        *(Routers.review, "now - session.heard_at > self._timeout", "False"),
        "dead router",
    ),
    "an abort is not passed on": (
        *(Cancels.is_news, "return True", "return False"),
        "outlived its abort",
    ),
    "a repeated tensor does not end a step": (
        *(Step.ends_before, "else self._names)", "else set())"),
        "a mix of two steps",
    ),
    "released pages keep their names": (
        *(Scheduler.vacate, "pool.forget()", "pass"),
        "while it was released",
    ),
    "an adapter is left out of page names": (
        *(Scheduler._chain_start, "request.params.adapter", '""'),
        "page",
    ),
    "a prefill worker computes with the base model": (
        *(KvSender.receive, "adapter=message.adapter", 'adapter=""'),
        "page",
    ),
    "a rank closes an adapter that requests still use": (
        *(AdapterShelf.advance, "union(in_use, ", "union("),
        "not open",
    ),
    "a pause has no deadline": (
        *(Silence.ends_hold, "self._trainer_timeout", "1e9"),
        "never came to rest",
    ),
}


def plant(monkeypatch, method, right, wrong):
    source, module = textwrap.dedent(inspect.getsource(method)), inspect.getmodule(method)
    assert source.count(right) == 1, "the code that this bug goes into has changed"
    defined = {}
    exec(source.replace(right, wrong), vars(module), defined)
    monkeypatch.setattr(getattr(module, method.__qualname__.split(".")[0]), method.__name__, defined[method.__name__])


@cache
def first_third():
    return run_seeds(range(SEEDS // 3))


def test_the_first_seeds_pass():
    assert first_third().failures == {}


@pytest.mark.slow
def test_a_few_hundred_seeds_pass_and_meet_every_fault_and_mechanism():
    first, second = first_third(), run_seeds(range(SEEDS // 3, SEEDS))
    seen = first.seen + second.seen
    assert first.failures | second.failures == {}
    assert {name: seen[name] for name in FAULTS + MECHANISMS if seen[name] < 3} == {}


def test_a_lone_routers_drain_may_return_before_the_pause_that_it_overtook():
    assert run_seeds([1649, 1674, 1999, 4931]).failures == {}


@pytest.mark.slow
def test_faults_strike_while_a_burst_is_gathered(monkeypatch):
    monkeypatch.setattr("engine.schedule.gathering.SHORTEST_REPLY", 1)  # few of the seeds' replies are long enough
    seen, failures = run_seeds(range(0, SEEDS, 2))
    assert failures == {}
    assert seen["gathered a burst"] >= 3


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.slow
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *change, symptom = BUGS[bug]
    plant(monkeypatch, *change)
    failures = (failure for seed in range(SEEDS) for failure in run_seeds([seed]).failures.values())
    assert any(failure.startswith("Violation") and symptom in failure for failure in failures)


def test_a_failing_seed_replays_exactly(monkeypatch, capsys):
    plant(monkeypatch, *BUGS["no pages are reserved for the step in flight"][:3])
    assert main(["--seeds", "20"]) == 1
    lines = capsys.readouterr().out.splitlines()
    seed = lines[-1].removeprefix("failed; replay one with --seed ")
    failure = next(line for line in lines if line.startswith(f"seed {seed}: ")).partition(": ")[2]
    first, second = ((main(["--seed", seed]), capsys.readouterr().out) for _ in range(2))
    assert first == second
    assert first[0] == 1 and "Submit(" in first[1] and first[1].endswith(f"{failure}\nseed {seed} failed\n")


@pytest.mark.slow
def test_several_processes_meet_what_one_does(capsys):
    one, two = ((main(["--seeds", "25", "--jobs", jobs]), capsys.readouterr().out) for jobs in "12")
    assert one == two and one[1].endswith("all 25 seeds passed\n")


def test_keeping_a_log_changes_nothing():
    assert all(Trial(seed).run() == Trial(seed, log=len).run() for seed in range(5))


@pytest.mark.slow
def test_the_events_are_the_same_whatever_the_hash_seed():
    code = "from baton.sim.faults.trial import Trial\nfor seed in range(15): Trial(seed, print).run()"
    first, second = (
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, timeout=120
        )
        for seed in "12"
    )
    assert first.returncode == 0 and first.stdout.count(b"\n") > 1000
    assert first.stdout == second.stdout


@pytest.mark.parametrize("arguments", ["--seeds 0", "--seed -1", "--seed 1 --seeds 5", "--jobs 0"])
def test_a_run_of_no_seeds_is_an_error_and_no_pass(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
