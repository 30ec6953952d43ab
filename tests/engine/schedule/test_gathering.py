"""On shared cores, a burst of remote prompts starts together."""

import pytest

from engine.limits import Limits
from engine.request import Request, SamplingParams
from engine.schedule.draft_length import DraftLength
from engine.schedule.scheduler import Scheduler

PAGE = 16


def add(scheduler, length, new_tokens=32, emitted=0):
    number = len(scheduler.seqs)
    scheduler.add(Request(str(number), [number] * length, length - emitted, SamplingParams(new_tokens), number))


def burst(lengths, shared=True, **request):
    scheduler = Scheduler(Limits(4096, 2000, PAGE, 64, 512), "weights", DraftLength(0), shares_cores=lambda: shared)
    scheduler.cache.transfer_threshold = 64
    for length in lengths:
        add(scheduler, length, **request)
    assert rows(scheduler) == 0 and len(scheduler.cache.transfers) == len(lengths)
    return scheduler


def transfer_next(scheduler):
    transfer = next(iter(scheduler.cache.transfers.values()))
    scheduler.cache.filled(transfer, len(transfer.pages))


def rows(scheduler):
    return len(scheduler.plan().tables)


@pytest.mark.parametrize(
    ("lengths", "options", "first_step"),
    [
        ([128] * 16, {}, 8),
        ([128] * 3, {}, 2),
        ([128] * 64, {}, 16),
        ([128] * 2, {}, 1),
        ([128] * 16, {"shared": False}, 1),
        ([128] * 16, {"new_tokens": 15}, 1),
        ([128] * 16, {"emitted": 1}, 1),
        ([128, 2048 + 1, 128], {}, 2),
        ([128, 2048 + PAGE + 1, 128], {}, 1),
    ],
)
def test_how_many_rows_the_first_step_has(lengths, options, first_step):
    scheduler = burst(lengths, **options)
    for _ in range(first_step):
        assert rows(scheduler) == 0
        transfer_next(scheduler)
    assert rows(scheduler) == first_step


def test_a_local_prompt_starts_at_once_and_nothing_waits_beside_a_running_stream():
    scheduler = burst([128] * 16)
    transfer_next(scheduler)
    add(scheduler, 40)
    assert rows(scheduler) == 2
    transfer_next(scheduler)
    assert rows(scheduler) == 3


def test_later_arrivals_cannot_stretch_the_wait():
    scheduler = burst([128, 513, 513])
    transfer_next(scheduler)
    waited = 0
    while not rows(scheduler):
        add(scheduler, 513), add(scheduler, 513)
        transfer_next(scheduler)
        waited += 512
    assert waited == 2048


def test_the_wait_ends_with_the_prefill_worker():
    scheduler = burst([128] * 16)
    transfer_next(scheduler)
    assert rows(scheduler) == 0
    scheduler.cache.transfer_threshold = None
    for transfer in list(scheduler.cache.transfers.values()):
        scheduler.cache.abandon(transfer)
    assert rows(scheduler) == 5
