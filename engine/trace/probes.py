"""Which parts of an engine are spans of its trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from engine.assemble import Engine
from engine.device.interface import Stream
from engine.schedule.plan import Plan
from engine.settings import ObservabilitySettings
from engine.trace.tracer import Arguments, Tracer


@contextmanager
def trace_engine(engine: Engine, settings: ObservabilitySettings, rank: str) -> Iterator[Tracer]:
    assert settings.profile
    loop, scheduler, executor = engine.loop, engine.scheduler, engine.executor
    tracer = Tracer(settings.profile, settings.profile_megabytes * 10**6, rank, engine.device)
    step = {"step": 0}  # the latest to be launched

    def begin_step(plan: Plan, after_pause: bool) -> Arguments:
        step.update(step=step["step"] + 1, rows=len(plan.work), tokens=plan.tokens, after_pause=int(after_pause))
        return dict(step)

    def part_of_step(*_: object) -> tuple[Stream, Arguments]:
        return engine.device.forward_stream, dict(step)

    def count_pages(pages: Sequence[int], *_: object) -> Arguments:
        return {"pages": len(pages)}

    def copied_pages(pool: object, pages: Sequence[int], *_: object) -> tuple[Stream, Arguments]:
        return engine.device.copy_stream, {"count": len(pages)}

    tracer.time_calls(loop, "step", "step")
    tracer.time_calls(scheduler, "plan", "plan")
    tracer.time_calls(loop, "vote", "vote")
    tracer.time_calls(executor, "launch", "launch", begin_step)
    tracer.time_calls(loop, "_guard", "guard")
    tracer.time_calls(scheduler, "masks", "masks")
    tracer.time_calls(executor, "sample", "launch sample")
    tracer.time_waits(executor, "wait", "wait")
    tracer.time_calls(executor, "collect", "collect")
    tracer.time_calls(scheduler, "commit", "commit")
    tracer.time_calls(executor, "read_pages", "KV send", count_pages)
    tracer.time_calls(executor, "write_pages", "KV receive", count_pages)
    tracer.time_queued_work(executor, "_forward", "forward pass", part_of_step)
    tracer.time_queued_work(executor, "_sample", "sample and publish", part_of_step)
    tracer.time_queued_work(executor.draft_runner, "run", "draft and stash", part_of_step)
    tracer.time_queued_work(executor, "_queue_copies", "copies", lambda stream, pairs: (stream, {"count": len(pairs)}))
    for method in ("download_rows", "upload_rows"):
        tracer.time_queued_work(engine.device.copy_stream, method, "copies", copied_pages)
    try:
        yield tracer
    finally:
        with suppress(RuntimeError):  # the device has failed, and that error is already on its way
            tracer.close()
