"""The overlap, the FutureMap's check and the WAR barrier, each shown by holding the forward stream back."""

import threading

import pytest

from engine.execute.staging import MissedPublish
from engine.request import Request, SamplingParams
from tests.engines import generate, mixed_jobs, replies_of, running

DEADLINE = 30
pytestmark = pytest.mark.parametrize("device", ["cpu", "reference"])


@pytest.mark.parametrize("overlap", [True, False])
def test_a_step_is_launched_before_the_previous_one_finishes(tiny, device, overlap):
    """Each step is held until the host waits for it, so only overlap can put a second launch before that."""
    with running(tiny, device=device, disable_overlap_schedule=not overlap) as engine:
        launch, steps, gates, previous_was_running = engine.executor.launch, [], [], []

        def held_launch(plan, after_pause):
            gates.append(gate := threading.Event())
            engine.device.forward_stream.call(lambda: gate.wait(DEADLINE))
            steps.append(step := launch(plan, after_pause))
            if len(steps) > 1:
                previous_was_running.append(not steps[-2].publish_ready.wait(0))
            result = step.result
            step.result = lambda on_wait: (gate.set(), result(on_wait))[1]
            return step

        engine.executor.launch = held_launch
        job = ([1, 2, 3], SamplingParams(max_new_tokens=6, seed=1))
        replies = generate(engine, [job])
    assert previous_was_running == [overlap] * 5
    assert [step.plan.work[0].start for step in steps] == [0, None, None, None, None, None]
    assert replies == replies_of(tiny, [job], device=device)


def test_a_dropped_publish_trips_the_length_check(tiny, device):
    with running(tiny, device=device, disable_graph=True) as engine:
        engine.scheduler.add(Request("a", [1, 2, 3], 3, SamplingParams(max_new_tokens=20)))
        futures = engine.executor.futures
        for _ in range(3):
            engine.loop.step()
        futures.publish = lambda: None
        engine.loop.step()
        del futures.publish
        with pytest.raises(MissedPublish):
            for _ in range(2):
                engine.loop.step()


def test_without_the_event_the_barrier_falls_back_to_a_fence(tiny, device):
    jobs = mixed_jobs(count=5, longest=30, new_tokens=12)
    with running(tiny, device=device, max_running_requests=2) as engine:
        run = engine.executor.draft_runner.run
        engine.executor.draft_runner.run = lambda steps: (run(steps), None)[1]
        replies = generate(engine, jobs)
    assert engine.executor.counters["war_barrier_fence"] > 0
    assert engine.executor.counters["war_barrier_event"] == 0
    assert replies == replies_of(tiny, jobs, device=device)


def test_with_no_step_in_flight_there_is_nothing_to_wait_for(tiny, device):
    with running(tiny, device=device) as engine:
        for prompt in ([1], [2]):
            generate(engine, [(prompt, SamplingParams(max_new_tokens=1))])
            assert engine.device.forward_stream.record().wait(DEADLINE)
    assert not engine.executor.counters


def test_the_host_gets_a_turn_between_a_launch_and_its_wait(tiny, device):
    """A worker asks for the fills that it has just planned in that turn, however soon the step in flight ends."""
    with running(tiny, device=device) as engine:
        engine.scheduler.add(Request("a", [1, 2, 3], 3, SamplingParams(max_new_tokens=20)))
        engine.loop.step()
        engine.executor.wait_until_idle()
        committed_at_each_turn = []
        engine.loop.step(lambda: committed_at_each_turn.append(engine.scheduler.counters["steps"]))
    assert committed_at_each_turn == [0]


def test_pages_are_copied_only_after_the_drafter_of_a_committed_step_has_written_its_part(tiny, device):
    with running(tiny, device=device) as engine:
        executor, gate = engine.executor, threading.Event()
        run = executor.draft_runner.run

        def held_run(steps):
            engine.device.forward_stream.call(lambda: gate.wait(DEADLINE))
            return run(steps)

        executor.draft_runner.run = held_run
        engine.scheduler.add(Request("a", [1] * 20, 20, SamplingParams(max_new_tokens=1)))
        engine.loop.step()
        engine.loop.settle()
        executor._watchdog = lambda: gate.set  # the drafter goes on once the host finds that it must wait
        executor.read_pages([0])
        had_to_wait = gate.is_set()
        gate.set()
    assert had_to_wait


def test_a_step_waits_for_pages_that_the_host_did_not_wait_for(tiny, device):
    with running(tiny, device=device) as engine:
        executor, gate = engine.executor, threading.Event()
        engine.device.copy_stream.call(lambda: gate.wait(DEADLINE))
        executor.write_pages([3], memoryview(bytearray(b"\x11" * executor.page_bytes)))
        next_work = engine.device.forward_stream.record()
        had_to_wait = not next_work.wait(0.1)
        gate.set()
        assert had_to_wait and next_work.wait(DEADLINE)
        assert bytes(executor.read_pages([3])) == b"\x11" * executor.page_bytes
