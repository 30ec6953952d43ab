"""Control calls, with workers that follow when the test says so."""

import pytest
from msgspec.structs import replace

from disagg import wire
from disagg.routing.control import Call
from disagg.routing.fleet import HOLD_SECONDS
from disagg.weights.errors import OutcomeUnknown, UpdateFailed
from tests.disagg.routing.bench import IDENTITY, Bench, ids, output

GOOD = wire.Prepared("file", "digest")


def test_a_call_returns_when_every_rank_has_followed_or_is_lost_and_never_waits_for_a_newcomer():
    bench = Bench("a", "b")
    bench.join("newcomer", applied=wire.AppliedState())
    outcome = bench.call(bench.fleet.control.pause("in_place"))
    bench.follow("a")
    assert outcome == []
    bench.closed.add("b")
    bench.tick()
    assert outcome == [None]


def test_a_repeated_pause_spares_the_requests_that_wait_and_they_never_time_out():
    bench = Bench("a")
    running = bench.submit("running")
    bench.call(bench.fleet.control.pause("retract"))
    bench.follow("a")
    waiting = bench.submit("waiting")
    bench.call(bench.fleet.control.pause("abort"))
    bench.closed.add("a")
    bench.tick(), bench.tick(2 * HOLD_SECONDS)
    assert (running.finish.reason, waiting.finish, waiting.worker) == ("abort", None, None)
    bench.join("b")
    bench.call(bench.fleet.control.resume())
    assert waiting.worker.id == "b"


def test_an_update_moves_no_request_until_all_are_ready_and_places_none_until_all_have_loaded():
    bench = Bench("a", "b")
    record = bench.submit()
    outcome = bench.call(bench.fleet.control.update("file", "v1"))
    bench.follow("a", prepared=GOOD)
    bench.report("a", output(record, 3, 7))
    late = output(record, 4, 8)
    bench.follow("b", prepared=GOOD)
    bench.report("a", late)
    bench.follow("a")
    assert (record.worker, outcome) == (None, [])
    bench.follow("b")
    bench.report(record.worker.id, output(record, 4, 9))
    assert (ids(record), record.versions, outcome) == ([7, 9], [("default", 0), ("v1", 1)], [None])


@pytest.mark.parametrize(
    ("second", "why"),
    [(wire.Prepared("file", error="disk full"), "disk full (on b)"), (wire.Prepared("file", "x"), "different bytes")],
)
def test_one_rank_that_cannot_take_an_update_keeps_all_on_the_old_weights(second, why):
    bench = Bench("a", "b")
    record = bench.submit()
    outcome = bench.call(bench.fleet.control.update("file", "v1"))
    bench.follow("a", prepared=GOOD), bench.follow("b", prepared=second)
    assert why in str(outcome[0])
    assert (bench.fleet.control.state.weights, record.request.attempt) == (wire.Weights(), 0)


@pytest.mark.parametrize("error", ["", "the disk failed"])
def test_an_update_that_all_have_examined_is_saved_only_once_its_file_is_on_the_disk(error):
    bench, is_writing = Bench("a"), True

    def syncing():
        while is_writing:
            yield
        if error:
            raise UpdateFailed(error)

    outcome = bench.call(bench.fleet.control.update("file", "v1", syncing=syncing()))
    bench.follow("a", prepared=GOOD), bench.tick()
    assert bench.fleet.weight_version == "default"
    is_writing = False
    bench.tick()
    assert (bench.fleet.weight_version, list(map(str, outcome))) == (("default", [error]) if error else ("v1", []))
    assert not bench.fleet.control.state.staging


def test_ranks_that_vote_together_enter_and_leave_service_together():
    bench = Bench()
    bench.join("a.0", worker="a", voters=2)
    assert not bench.fleet.has_workers
    bench.join("a.1", worker="a", voters=2)
    assert len(bench.fleet.membership.ready()) == 2
    outcome = bench.call(bench.fleet.control.flush())
    bench.closed.add("a.1")
    bench.tick()
    assert (outcome, bench.members) == ([None], [])


def test_an_update_waits_a_bounded_time_for_a_worker():
    bench = Bench("a")
    outcome = bench.call(bench.fleet.control.update("file", "v1"))
    bench.closed.add("a")
    bench.tick()
    assert outcome == []
    bench.tick(HOLD_SECONDS + 1)
    assert str(outcome[0]) == "no worker is ready"


def test_a_drain_outlasts_a_broken_connection_and_ends_with_its_worker():
    bench = Bench("a")
    bench.call(bench.fleet.control.drain("a"))
    bench.closed.add("a")
    bench.tick()
    bench.closed.clear()
    bench.join("a", session=2)
    assert [each.state for each in bench.fleet.membership.statuses()] == ["draining"]
    bench.hear("a", wire.Leaving())
    assert bench.store.desired.drained == ()


def test_a_new_router_adopts_the_newest_weights_whoever_comes_first():
    newer, older = wire.Weights("v2", "b", "2", staged_at=20), wire.Weights("v1", "a", "1", 10, labelled_at=30)
    bench = Bench("fresh")
    bench.join(
        "newer", applied=wire.AppliedState(99, newer), identity=replace(IDENTITY, checkpoint="launched with others")
    )
    bench.join("older", applied=wire.AppliedState(98, older))
    assert bench.last(wire.Heartbeat)[1].state.weights == newer
    assert bench.submit().worker is None
    bench.hear("fresh", wire.ReadWeights("b", 0))
    assert bench.last(wire.ReadWeights) == ("newer", wire.ReadWeights("b", 0, asker="fresh"))
    bench.follow("fresh")
    assert [each.state for each in bench.fleet.membership.statuses()] == ["ready", "starting", "starting"]


def test_an_update_that_reaches_a_new_router_before_its_workers_does_not_keep_them_out():
    bench, theirs = Bench(), wire.Weights("v1", "a", "1", staged_at=20)
    outcome = bench.call(bench.fleet.control.update("file", "v2"))
    bench.join("a", applied=wire.AppliedState(99, theirs))
    state = bench.last(wire.Heartbeat)[1].state
    assert (state.weights, state.staged_file) == (theirs, "file")
    bench.follow("a", prepared=GOOD), bench.follow("a")
    assert (outcome, bench.fleet.control.state.weights.version, bench.fleet.has_workers) == ([None], "v2", True)


def test_an_undrained_worker_serves_again_but_only_once_it_has_the_weights():
    bench = Bench("a", "b")
    control = bench.fleet.control
    bench.call(control.drain("a")), bench.follow("a", "b")
    outcome = bench.call(control.undrain("a"))
    bench.follow("b")
    assert outcome == []
    bench.follow("a")
    assert (outcome, len(bench.fleet.membership.ready()), bench.store.desired.drained) == ([None], 2, ())

    bench.call(control.drain("a")), bench.call(control.update("file", "v1"))
    bench.follow("b", prepared=GOOD), bench.follow("b")
    bench.call(control.undrain("a")), bench.follow("b")
    assert [each.state for each in bench.fleet.membership.statuses()] == ["starting", "ready"]
    bench.follow("a")
    assert len(bench.fleet.membership.ready()) == 2


@pytest.mark.parametrize("has_checked", [False, True])
def test_a_drain_overtakes_an_update_that_its_worker_holds_up(has_checked):
    bench = Bench("a", "slow", "other")
    control = bench.fleet.control
    update, flush = bench.call(control.update("file", "v1")), bench.call(control.flush())
    bench.follow("a", "other", *["slow"] * has_checked, prepared=GOOD)
    assert bench.call(control.drain("other"), overtakes=True) == [None]
    assert (update, control.state.staged_file) == ([], None if has_checked else "file")
    assert bench.call(control.drain("slow"), overtakes=True) == [None]
    bench.follow("a")
    assert (update, flush, bench.store.desired.weights.version) == ([None], [], "v1")
    assert bench.store.desired.drained == ("other", "slow")


def test_an_update_with_every_worker_drained_does_not_hold_up_the_undrain():
    bench = Bench("a")
    bench.call(bench.fleet.control.drain("a"))
    assert str(bench.call(bench.fleet.control.update("file", "v1"))[0]) == "every worker is drained"


def test_a_role_moves_requests_outlasts_the_router_and_leaves_someone_to_decode():
    bench = Bench()
    bench.join("a", endpoint="kv-a")
    record = bench.submit()
    bench.join("b")
    outcome = bench.call(bench.fleet.control.set_role("a", "prefill"))
    bench.follow("a", "b")
    assert (outcome, record.worker.id, bench.last(wire.Heartbeat)[1].prefill_endpoints) == ([None], "b", ["kv-a"])
    assert "no other worker could decode" in str(bench.call(bench.fleet.control.set_role("b", "prefill"))[0])
    again = Bench("a", "b", store=bench.store)
    assert [each.role for each in again.fleet.membership.statuses()] == ["prefill", "decode"]
    again.hear("a", wire.Leaving())
    assert again.store.desired.roles == {}


def test_a_router_whose_clock_is_behind_passes_the_serial_of_its_workers_and_keeps_its_own_state():
    bench = Bench()
    bench.call(bench.fleet.control.pause("in_place"))
    bench.join("a", applied=wire.AppliedState(900, heard=wire.State(900)))
    assert bench.last(wire.Heartbeat)[1].state.serial > 900 and bench.fleet.paused


def test_routers_with_a_file_each_refuse_to_share_a_worker():
    bench = Bench("a")
    bench.applied["a"] = wire.AppliedState(900, heard=wire.State(900))
    bench.report("a")
    assert "only through etcd" in str(bench.last(wire.Refused)[1])


def test_a_call_that_breaks_is_never_said_to_have_succeeded():
    bench, outcome = Bench(), []
    with pytest.raises(ZeroDivisionError):
        bench.fleet.call(Call(bench.fleet.control.revise_adapters(lambda old: 1 / 0), outcome.append))
    assert bench.call(bench.fleet.control.flush()) == [None] and [type(each) for each in outcome] == [OutcomeUnknown]
