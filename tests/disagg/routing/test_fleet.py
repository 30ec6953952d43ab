"""The router's decisions, with no socket and a clock set by hand."""

import pytest
from msgspec.structs import replace

from disagg import wire
from disagg.routing.fleet import HOLD_SECONDS, Overloaded, Unavailable
from disagg.routing.record import Submission
from engine.errors import RequestError
from engine.request import Finish, RequestOutput, SamplingParams, Token
from tests.disagg.routing.bench import IDENTITY, PARAMS, Bench, ids, output

MASKED = replace(PARAMS, mask="selected")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("checkpoint", "weights-b"),
        ("model", "other"),
        ("dtype", "float32"),
        ("page_size", 32),
        ("device", "cpu/x"),
        ("drafter", "other"),
        ("numerics_version", 3),
    ],
)
def test_a_worker_that_differs_is_refused_with_both_values(name, value):
    bench = Bench("a")
    bench.join("b", identity=replace(IDENTITY, **{name: value}))
    worker, refusal = bench.last(wire.Refused)
    assert (worker, bench.members) == ("b", ["a"])
    assert f"{name.replace('_', ' ')} is {value}, but the fleet's is {getattr(IDENTITY, name)}" in str(refusal)


def test_a_worker_must_have_the_routers_tokenizer():
    bench = Bench()
    bench.join("a", tokenizer="other")
    assert "tokenizer.json is other, but the router's is words" in str(bench.last(wire.Refused)[1])


@pytest.mark.parametrize("version", [1, 2, 7])
def test_another_protocol_version_is_refused_in_a_form_that_any_version_reads(version):
    """Workers of protocol 1 have numerics version 1."""
    bench = Bench()
    bench.fleet.receive("b", bytes([version]) + b"whatever that version says", 0)
    with pytest.raises(wire.Refused, match=f"protocol version is {version}, but the fleet's is 3"):
        wire.decode(wire.encode(bench.last(wire.Refused)[1]), wire.to_worker)


def test_garbage_is_dropped_and_counted():
    bench = Bench("a")
    for frame in (b"", b"\x03", b"\x03\xc1", wire.encode(wire.Abort("x"))):
        bench.fleet.receive("a", frame, 0)
    assert (bench.fleet.counters["dropped_messages"], bench.members) == (4, ["a"])


def test_the_length_limit_is_the_least_of_the_workers_until_a_request_is_admitted():
    bench = Bench("a")
    bench.join("gone", context=4)
    bench.closed.add("gone")
    bench.tick()
    bench.join("b", context=8)
    assert bench.submit().request.params.max_new_tokens == 5
    bench.join("c", context=7)
    assert "context length is 7, but the fleet's is 8" in str(bench.last(wire.Refused)[1])


def test_admission():
    bench = Bench(max_queued_requests=2)
    bench.join("p", "prefill")
    with pytest.raises(Unavailable):
        bench.submit()
    bench.join("a")
    first = bench.submit()
    with pytest.raises(RequestError, match="rid"):
        bench.submit()
    bench.submit("second")
    with pytest.raises(Overloaded):
        bench.submit("third")
    bench.fleet.end(first, Finish("abort"))
    again = bench.submit()
    bench.report("a", output(first, 3, 9))
    assert ids(first) == ids(again) == []


def test_a_repeated_output_is_dropped_and_a_gap_forces_a_rebootstrap():
    bench = Bench("a")
    record = bench.submit()
    bench.report("a", output(record, 3, 7), output(record, 3, 7), output(record, 5, 9), output(record, 4, 8))
    request = bench.last(wire.Submit)[1].request
    assert (ids(record), request.tokens, request.attempt) == ([7], [1, 2, 3, 7], 1)


def test_a_closed_socket_moves_a_request_with_its_tokens_and_its_place_in_line():
    bench = Bench("a", "b")
    record, other = bench.submit(), bench.submit("other")
    bench.report("a", output(record, 3, 7, 8), counters={"steps": 2})
    late = output(record, 5, 9)
    bench.closed.add("a")
    bench.tick()
    worker, submit = bench.last(wire.Submit)
    assert (worker, submit.request.tokens, submit.request.prompt_length) == ("b", [1, 2, 3, 7, 8], 3)
    assert submit.request.arrival < other.request.arrival
    bench.report("a", late)
    bench.report("b", output(record, 5, 4, finish=Finish("stop")), counters={"steps": 1})
    assert (ids(record), record.failovers, bench.fleet.counters["steps"]) == ([7, 8, 4], 1, 3)
    assert bench.last(wire.Rejoin) == ("a", wire.Rejoin(1))


def test_a_slow_step_is_no_death_but_a_device_that_finishes_nothing_is():
    bench = Bench("slow", "stuck", "silent", "idle")
    for second in range(12):
        bench.report("slow", progress=second)
        bench.report("stuck", progress=5)
        bench.report("idle")
        bench.tick(1)
    assert bench.members == ["slow", "idle"]


def test_with_no_worker_left_a_request_is_held_for_a_bounded_time():
    bench = Bench("a")
    record = bench.submit()
    bench.closed |= {"a"}
    bench.tick()
    bench.tick(HOLD_SECONDS - 1)
    bench.join("b")
    assert bench.last(wire.Submit)[0] == "b"
    bench.closed |= {"b"}
    bench.tick()
    assert record.finish is None
    bench.tick(HOLD_SECONDS + 1)
    assert record.finish.reason == "error"


def test_a_request_at_two_crashes_runs_alone_and_fails_after_two_more_without_its_neighbours():
    bench = Bench("a")
    before, killer, after = (bench.submit(id) for id in ("before", "killer", "after"))
    company = []
    for session in range(2, 6):
        while not killer.worker:  # a neighbour is being tried first
            bench.report("a", output(before, before.position, 7))
        company.append([record.id for record in (before, killer, after) if record.worker])
        bench.join("a", session=session)
    assert company == [["before", "killer", "after"]] * 2 + [["killer"]] * 2
    assert (killer.finish.reason, before.finish, after.finish) == ("error", None, None)
    assert (after.request.alone, before.worker) == (True, None)
    bench.report("a", output(after, 3, 7))
    assert before.worker is after.worker is not None


def test_a_suspect_empties_every_rank_of_one_worker_and_the_others_go_on():
    bench = Bench("first")
    suspect = bench.submit("suspect")
    bench.join("first", session=2)
    bench.join("a.0", worker="a"), bench.join("a.1", worker="a"), bench.join("b")
    others = [bench.submit(str(index)) for index in range(4)]
    bench.closed.add("first")
    bench.tick()
    assert suspect.worker.info.worker == "a"
    assert {record.worker.id for record in others} == {"b"}


def test_a_drain_moves_requests_at_once_and_is_no_crash():
    bench = Bench("a", "b")
    record = bench.submit()
    bench.hear("a", wire.Leaving())
    assert (record.worker.id, record.failovers, record.crashes) == ("b", 1, 0)
    bench.join("a", session=2)
    assert {each.id: each.state for each in bench.fleet.membership.statuses()} == {"a": "draining", "b": "ready"}
    assert bench.submit("new").worker.id == "b"


def test_resumed_tokens_count_towards_the_limit_and_may_have_ended_the_request():
    bench = Bench("a")
    params = SamplingParams(max_new_tokens=3, stop_token_ids=(9,))
    assert bench.fleet.submit(Submission("full", [1], params, "", [4, 5, 6])).finish == Finish("length")
    assert bench.fleet.submit(Submission("stopped", [1], params, "", [4, 9])).finish == Finish("stop")
    with pytest.raises(RequestError, match="resume_ids"):
        bench.fleet.submit(Submission("bad", [1], params, "", [50]))
    record = bench.fleet.submit(Submission("open", [1], params, "", [4]))
    bench.report("a", output(record, 2, 5))
    bench.join("a", session=2)
    request = bench.last(wire.Submit)[1].request
    assert (ids(record), request.tokens, request.prompt_length) == ([5], [1, 4, 5], 1)


def test_masks_past_the_budget_end_the_request_and_none_is_cut_short():
    bench = Bench("a", max_mask_bytes=30)
    record, token = bench.submit(params=MASKED), Token(7, -1.0, mask=bytes(8), mask_logprobs=bytes(4))
    bench.report("a", RequestOutput(record.request.id, 0, 3, [token] * 3))
    assert record.tokens == [token] * 2
    assert (record.finish.reason, "--max-mask-bytes" in record.finish.message) == ("refused", True)
    assert bench.last(wire.Abort)[1].id == record.request.id


def test_routed_experts_count_towards_the_budget_of_masks():
    bench = Bench("a", max_mask_bytes=30)
    record = bench.submit(params=SamplingParams(experts_from=0))
    for position in (3, 4):
        bench.report("a", RequestOutput(record.request.id, 0, position, [Token(7, -1.0)], experts=bytes(18)))
    assert (len(record.tokens), len(record.experts)) == (1, 18)
    assert (record.finish.field, "--max-mask-bytes" in record.finish.message) == ("return_routed_experts", True)


def test_past_the_budget_of_all_masks_the_largest_request_ends_and_a_closed_one_frees_its_share():
    bench, token = Bench("a", max_total_mask_bytes=60), Token(7, -1.0, mask=bytes(10))
    done, large, small = (bench.submit(id, MASKED) for id in ("done", "large", "small"))
    bench.report("a", RequestOutput(done.request.id, 0, 3, [token] * 5, finish=Finish("stop")))
    bench.fleet.close(done)
    bench.report(
        "a", RequestOutput(large.request.id, 0, 3, [token] * 4), RequestOutput(small.request.id, 0, 3, [token] * 2)
    )
    assert large.finish is None
    bench.report("a", RequestOutput(small.request.id, 0, 5, [token]))
    assert ("--max-total-mask-bytes" in large.finish.message, small.finish) == (True, None)


def test_an_abort_reaches_the_samples_of_a_request_and_no_namesake():
    bench = Bench("a")
    records = [
        bench.fleet.submit(Submission(id, [1], PARAMS, aliases=names)) for id, names in (("r_0", ["r"]), ("r_1", []))
    ]
    bench.fleet.abort("r"), bench.fleet.abort("r")
    assert [record.id for record in records if record.finish] == ["r_0"]


def test_an_output_of_an_earlier_attempt_is_dropped_though_it_fits():
    bench = Bench("a")
    record = bench.submit()
    late = output(record, 3, 7)
    bench.call(bench.fleet.control.pause("retract")), bench.follow("a"), bench.call(bench.fleet.control.resume())
    bench.report("a", late, output(record, 3, 8))
    assert ids(record) == [8]


def test_heartbeats_list_the_live_prefill_workers():
    bench = Bench("a")
    bench.join("p", "prefill", endpoint="ipc://p")
    assert bench.last(wire.Heartbeat)[1].prefill_endpoints == ["ipc://p"]
    bench.closed.add("p")
    bench.tick()
    assert bench.last(wire.Heartbeat)[1].prefill_endpoints == []


def test_a_group_that_falls_silent_is_given_up_once_and_the_others_still_get_their_heartbeat():
    bench = Bench("other")
    bench.join("a.0", worker="a", voters=2), bench.join("a.1", worker="a", voters=2)
    bench.now = 11
    bench.report("other")
    bench.sent.clear()
    bench.tick()
    assert (bench.members, [worker for worker, _ in bench.sent]) == (["other"], ["other"])


@pytest.mark.parametrize("notice", [Bench.tick, lambda bench: bench.submit("next")])
def test_the_death_of_a_worker_with_two_ranks_is_one_crash(notice):
    bench = Bench()
    bench.join("a.0", worker="a"), bench.join("a.1", worker="a")
    records = [bench.submit(id) for id in "xy"]
    bench.closed |= {"a.0", "a.1"}
    notice(bench)
    assert (bench.members, [record.crashes for record in records]) == ([], [1, 1])


def test_ranks_that_die_one_after_another_are_one_crash():
    bench = Bench()
    for rank in range(8):
        bench.join(f"a.{rank}", worker="a")
    record = bench.submit()
    for _ in range(8):
        bench.closed.add(record.worker.id)
        bench.tick()
        assert (record.crashes, record.finish) == (1, None)
    bench.join("b")
    assert (record.worker.id, record.request.alone) == ("b", False)


def test_a_rank_that_is_lost_again_is_another_crash():
    bench = Bench()
    bench.join("a.0", worker="a"), bench.join("a.1", worker="a")
    record = bench.submit()
    for session in range(2, 10):
        if not record.finish:
            bench.join(record.worker.id, worker="a", session=session)
    assert record.finish.reason == "error"
