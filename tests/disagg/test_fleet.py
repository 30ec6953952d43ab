"""The router's decisions, with no socket and a clock set by hand."""

import pytest
from msgspec.structs import replace

from disagg import wire
from disagg.fleet import HOLD_SECONDS, MOST_FRUITLESS_MOVES, Fleet, Overloaded, Unavailable
from engine.errors import RequestError
from engine.request import Burst, Finish, SamplingParams, Token
from engine.settings import Settings

PROFILE = wire.Profile("weights-a", "bfloat16", 16, "cpu/avx2")
PARAMS = SamplingParams(max_new_tokens=10)


class Bench:
    def __init__(self, *workers, **settings):
        self.sent, self.closed, self.now = [], set(), 0.0
        self.fleet = Fleet(Settings(**settings), "words", self._send)
        for worker in workers:
            self.join(worker)

    def _send(self, worker, message):
        self.sent.append((worker, message))
        return worker not in self.closed

    def hear(self, worker, message):
        self.fleet.receive(worker, wire.encode(message), self.now)

    def join(
        self,
        worker,
        role="decode",
        session=1,
        profile=PROFILE,
        context=100,
        stats=None,
        endpoint=None,
        tokenizer="words",
    ):
        self.hear(
            worker,
            wire.Register(
                session,
                wire.Seat(worker, 1, role, 0, (1,)),
                profile,
                tokenizer,
                50,
                context,
                stats or wire.Stats(),
                endpoint,
            ),
        )

    def report(self, worker, *bursts, session=1, progress=None, counters=None):
        self.hear(worker, wire.Report(session, wire.Stats(counters=counters or {}), progress, list(bursts)))

    def submit(self, id="r", params=PARAMS):
        return self.fleet.submit(id, [1, 2, 3], params, "", self.now)

    def tick(self, seconds=0.25):
        self.now += seconds
        self.fleet.tick(self.now)

    def last(self, kind):
        return [(worker, message) for worker, message in self.sent if isinstance(message, kind)][-1]

    @property
    def members(self):
        return list(self.fleet.membership.members)


def burst(record, start, *ids, finish=None):
    return Burst(record.request.id, record.request.attempt, start, [Token(id, -1.0) for id in ids], finish=finish)


def ids(record):
    return [token.id for token in record.tokens]


@pytest.mark.parametrize(
    ("name", "value"), [("model", "weights-b"), ("dtype", "float32"), ("page_size", 32), ("instruction_set", "cpu/x")]
)
def test_a_worker_that_differs_is_refused_with_both_values(name, value):
    bench = Bench("a")
    bench.join("b", profile=replace(PROFILE, **{name: value}))
    worker, refusal = bench.last(wire.Refused)
    assert (worker, bench.members) == ("b", ["a"])
    assert f"{name.replace('_', ' ')} is {value}, but the fleet's is {getattr(PROFILE, name)}" in str(refusal)


def test_a_worker_must_have_the_routers_tokenizer():
    bench = Bench()
    bench.join("a", tokenizer="other")
    assert "tokenizer.json is other, but the router's is words" in str(bench.last(wire.Refused)[1])


def test_another_protocol_version_is_refused_in_a_form_that_any_version_reads():
    bench = Bench()
    bench.fleet.receive("b", bytes([7]) + b"whatever version 7 says", 0)
    with pytest.raises(wire.Refused, match="protocol version is 7, but the fleet's is 1"):
        wire.decode(wire.encode(bench.last(wire.Refused)[1]), wire.to_worker)


def test_garbage_is_dropped_and_counted():
    bench = Bench("a")
    for frame in (b"", b"\x01", b"\x01\xc1", wire.encode(wire.Abort("x"))):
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
    bench.report("a", burst(first, 3, 9))
    assert ids(first) == ids(again) == []


def test_a_repeated_burst_is_dropped_and_a_gap_forces_a_rebootstrap():
    bench = Bench("a")
    record = bench.submit()
    bench.report("a", burst(record, 3, 7), burst(record, 3, 7), burst(record, 5, 9), burst(record, 4, 8))
    request = bench.last(wire.Submit)[1].request
    assert (ids(record), request.tokens, request.attempt) == ([7], [1, 2, 3, 7], 1)


def test_a_closed_socket_moves_a_request_with_its_tokens_and_its_place_in_line():
    bench = Bench("a", "b")
    record, other = bench.submit(), bench.submit("other")
    bench.report("a", burst(record, 3, 7, 8), counters={"steps": 2})
    late = burst(record, 5, 9)
    bench.closed.add("a")
    bench.tick()
    worker, submit = bench.last(wire.Submit)
    assert (worker, submit.request.tokens, submit.request.prompt_length) == ("b", [1, 2, 3, 7, 8], 3)
    assert submit.request.arrival < other.request.arrival
    bench.report("a", late)
    bench.report("b", burst(record, 5, 4, finish=Finish("stop")), counters={"steps": 1})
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


def test_a_request_that_never_outlives_a_worker_is_failed():
    bench = Bench("a")
    record = bench.submit()
    for session in range(2, MOST_FRUITLESS_MOVES + 3):
        assert record.finish is None
        bench.join("a", session=session)
    assert record.finish.reason == "error"


def test_heartbeats_list_the_live_prefill_workers():
    bench = Bench("a")
    bench.join("p", "prefill", endpoint="ipc://p")
    assert bench.last(wire.Heartbeat)[1].prefill_endpoints == ["ipc://p"]
    bench.closed.add("p")
    bench.tick()
    assert bench.last(wire.Heartbeat) == ("a", wire.Heartbeat([]))
