"""What happens while adapters go into their slots."""

from contextlib import closing
from threading import Event

from engine.assemble import assemble
from engine.request import SamplingParams
from engine.settings import Settings
from tests.adapters import opened, plain_adapter, with_adapters
from tests.engines import generate, running

JOB = [5, 9, 14], SamplingParams(1, score_from=1)


def test_a_rank_reports_progress_while_it_fills_a_slot(target, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.lora.slots._KEEP_ALIVE_SECONDS", 0)
    settings, reports = Settings.of(model_path=str(target), device="cpu", max_total_tokens=256), []
    with closing(assemble(settings, keep_alive=reports.append)) as engine:
        jobs = with_adapters([JOB], [opened(engine, plain_adapter(target, tmp_path))])
        generate(engine, jobs * 2)
        assert reports == sorted(set(reports))
        assert len(reports) == 2 * 7 * engine.config.depth, "each matrix is matched, and then laid out"


def test_a_slot_is_not_refilled_under_a_step_in_flight(target, tmp_path):
    with running(target, max_loras_per_batch=1, disable_radix_cache=True) as engine:
        ids = [opened(engine, plain_adapter(target, tmp_path, seed, rank)) for seed, rank in enumerate((20, 3))]
        other, own = with_adapters([JOB] * 2, ids[::-1])
        expected = [generate(engine, [job]) for job in (other, own)]
        launch, slots, gate, was_held = engine.executor.launch, engine.executor.slots, Event(), []

        def launch_and_evict(plan, after_pause):
            engine.executor.launch = launch
            engine.device.forward_stream.call(lambda: was_held.append(gate.wait(60)))
            step = launch(plan, after_pause)
            slots.assign([plan.work[0].row], ids[1:])
            gate.set()
            return step

        engine.executor.launch = launch_and_evict
        assert generate(engine, [own]) == expected[1] and was_held == [True] and slots.fills == 3
        assert generate(engine, [other]) == expected[0], "what the larger adapter left in the slot was read"
