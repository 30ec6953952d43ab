"""Requests go where their prefix is, within reason."""

from msgspec.structs import replace

from engine.request import Finish
from tests.disagg.routing.bench import PARAMS, Bench, output

HISTORY = [7] * 40


def finish(bench, record, *reply):
    worker = record.worker.id
    bench.report(worker, output(record, record.position, *reply, finish=Finish("stop")))
    return worker


def test_a_conversation_returns_to_its_rank_and_a_stranger_or_another_tenant_does_not():
    bench = Bench("a", "b")
    bench.submit("elsewhere")
    home = finish(bench, bench.submit(prompt=HISTORY[:9]), *HISTORY[9:])  # its pages are made of its reply
    assert home == "b"
    assert [bench.submit(id, prompt=[*HISTORY, 1]).worker.id for id in "xyz"] == ["b"] * 3
    assert bench.submit("tenant", prompt=[*HISTORY, 1], salt="other").worker.id == "a"


def test_a_shared_prefix_does_not_pile_requests_on_one_rank():
    bench = Bench("a", "b")
    workers = [bench.submit(str(index), prompt=[*HISTORY, index]).worker.id for index in range(20)]
    assert (workers.count("a"), workers.count("b")) == (10, 10)


def test_a_rank_whose_pool_is_full_is_passed_over():
    bench = Bench("a", "b")
    assert finish(bench, bench.submit(prompt=HISTORY), 1) == "a"
    bench.submit("other", prompt=HISTORY)
    bench.report("a", queued=1, pages_in_use=95)
    assert bench.submit(prompt=HISTORY).worker.id == "b"


def test_the_samples_of_a_prompt_stay_together():
    bench = Bench("a", "b")
    workers = {bench.submit(str(n), replace(PARAMS, choice=n), HISTORY[:20]).worker.id for n in range(16)}
    assert workers == {"a"}


def test_of_ranks_that_are_as_busy_the_one_that_is_using_the_adapter_gets_it():
    bench = Bench("a", "b")
    workers = [bench.submit(str(n), replace(PARAMS, adapter=id)).worker.id for n, id in enumerate("xyyxyy")]
    assert "".join(workers) == "abbaba"


def test_a_flush_makes_the_router_forget_too():
    bench = Bench("a", "b")
    bench.submit(prompt=HISTORY)
    bench.call(bench.fleet.control.flush())
    assert bench.submit("again", prompt=HISTORY).worker.id == "b"


def test_a_rank_with_no_room_for_another_recurrent_state_is_passed_over():
    bench = Bench("a", "b")
    assert finish(bench, bench.submit(prompt=HISTORY), 1) == "a"
    bench.submit("other", prompt=HISTORY)
    bench.report("a", queued=1, running=3, pages_in_use=5, rolling_pages_in_use=7, rolling_pages_total=10)
    assert bench.submit(prompt=HISTORY).worker.id == "b"
