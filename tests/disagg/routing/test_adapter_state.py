"""Adapters as desired state: all ranks or none, and never beside a release that lacks them."""

import pytest

from disagg import wire
from disagg.routing.desired import Adapters, RouterStatus
from tests.disagg.routing.bench import Bench


def load(bench, id="a"):
    return bench.call(bench.fleet.control.revise_adapters(lambda old: old._replace(served={"sql": id}), id))


def vouch(bench, *workers, error=""):
    bench.follow(*workers, prepared=wire.Prepared(bench.fleet.control.state.ticket, "" if error else "a", error))


def test_one_rank_that_refuses_keeps_an_adapter_from_all():
    bench = Bench("one", "other")
    outcome = load(bench)
    vouch(bench, "one"), vouch(bench, "other", error="its rank is too high")
    assert "too high (on other)" in str(outcome[0])
    assert not any(message.state.adapters for _, message in bench.sent) and not bench.fleet.control.state.staging
    outcome = load(bench)
    assert not outcome  # the verdicts on the first attempt do not count
    vouch(bench, "one", "other"), bench.follow("one")
    assert not outcome and bench.store.desired.adapters == {"sql": "a"}
    bench.follow("other")
    assert outcome == [None]


def test_a_worker_of_the_last_release_and_an_adapter_are_never_in_one_fleet():
    bench = Bench("new")
    bench.join("old", takes_adapters=False)
    assert "worker old is of a release that has no LoRA" in str(load(bench)[0])
    bench.closed.add("old"), bench.tick()
    load(bench), vouch(bench, "new")
    bench.join("old", session=2, takes_adapters=False)
    assert bench.members == ["new"] and "no LoRA adapters" in str(bench.last(wire.Refused)[1])


def test_a_launch_forgets_only_what_no_call_has_replaced():
    adapters = Adapters({"kept": "1", "replaced": "9", "called": "4"}, {"kept": "1", "replaced": "2", "gone": "3"})
    assert adapters.forgetting(adapters.launched) == Adapters({"replaced": "9", "called": "4"}, {})


@pytest.mark.parametrize(
    ("given", "others", "outdated"),
    [
        ({"a": "1", "b": "2"}, [], []),
        ({"a": "9"}, [], ["a", "b"]),
        ({"a": "9"}, [("starting", True)], ["a", "b"]),  # all start together, and no host may have the old file
        ({"a": "9"}, [("starting", True), ("ready", True)], ["b"]),
        ({}, [], ["a", "b"]),
        ({}, [("ready", False)], ["a", "b"]),
        ({}, [("ready", False), ("starting", True)], []),
    ],
)
def test_what_a_launch_forgets_depends_on_the_other_routers(given, others, outdated):
    routers = [RouterStatus("id", "url", "host", "1", state, 0, "", has_flag) for state, has_flag in others]
    assert Adapters({}, {"a": "1", "b": "2"}).outdated(given, routers) == outdated
