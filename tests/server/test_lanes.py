"""Short work does not queue behind long. Work here waits for a signal, so nothing is timed."""

import asyncio
import threading

import pytest

from tests.fleet import REPLY_SECONDS
from tests.server.dialects import served_model


@pytest.fixture
def offload(tmp_path):
    return served_model(tmp_path, "plain").offload


def order_of(offload, sizes):
    """The order in which work runs that is all queued while the first is running."""
    queued, order = threading.Event(), []

    def work(size):
        assert queued.wait(REPLY_SECONDS)
        order.append(size)

    async def run():
        tasks = [asyncio.create_task(offload(size, lambda size=size: work(size))) for size in sizes]
        await asyncio.sleep(0)
        queued.set()
        await asyncio.gather(*tasks)

    asyncio.run(run())
    return order


def test_a_short_chat_is_served_while_a_hundred_long_texts_wait(offload):
    release = threading.Event()

    async def run():
        long = [asyncio.create_task(offload(250_000, lambda: release.wait(REPLY_SECONDS))) for _ in range(100)]
        await asyncio.sleep(0)
        try:
            for size in (3000, 60_000):
                assert await asyncio.wait_for(offload(size, lambda: "served"), REPLY_SECONDS / 2) == "served"
            assert not any(task.done() for task in long)
        finally:
            release.set()
        await asyncio.gather(*long)

    asyncio.run(run())


def test_shorter_work_passes_a_crowd_of_a_similar_size(offload):
    assert order_of(offload, [16_000] * 100 + [3000]).index(3000) <= 1


def test_a_stream_of_short_work_cannot_hold_long_work_back_for_ever(offload):
    order, queued = [], threading.Event()

    async def stream():
        while "long" not in order and len(order) < 1000:
            await offload(3000, lambda: queued.wait(REPLY_SECONDS) and order.append("short"))

    async def run():
        streams = [asyncio.create_task(stream()) for _ in range(8)]
        long = asyncio.create_task(offload(15_000, lambda: order.append("long")))
        await asyncio.sleep(0)
        queued.set()
        await asyncio.gather(long, *streams)

    asyncio.run(run())
    assert 8 <= order.index("long") < 60


def test_an_error_reaches_its_caller_and_cancelled_work_is_skipped(offload):
    release, ran = threading.Event(), []

    async def run():
        first = asyncio.create_task(offload(3000, lambda: release.wait(REPLY_SECONDS) / 0))
        second = asyncio.create_task(offload(3000, lambda: ran.append(2)))
        await asyncio.sleep(0)
        second.cancel()
        await asyncio.wait([second])
        release.set()
        with pytest.raises(ZeroDivisionError):
            await first
        await offload(3000, lambda: ran.append(3))

    asyncio.run(run())
    assert ran == [3]
