"""When a rank that shares its cores with a prefill worker waits for more of a burst of requests before it starts.

A step of few rows is bound by memory, so it costs nearly what a full one does. Starting each few as they are filled
would take cores from the rest of the burst, and repeat those steps for every wave.
"""

from itertools import islice

from engine.schedule.prefix_cache import PrefixCache
from engine.schedule.sequence import Lease

ENOUGH_ROWS = 16  # about where a CPU's step becomes bound by arithmetic
SHORTEST_REPLY = 16  # tokens; a shorter one has few steps to share
LONGEST_WAIT = 2048  # tokens filled for others after the first request is ready


def is_worth_waiting(running: list[Lease], cache: PrefixCache) -> bool:
    """It never stalls a request that has begun, nor one that needed no fill, nor a majority."""
    if not cache.fills or any(lease.mapped for lease in running):
        return False
    ready = [lease for lease in running if cache.catch_up(lease)]
    wanted = min(ENOUGH_ROWS, -(-len(running) // 2)) - len(ready)
    if not ready or wanted <= 0 or not all(map(_may_wait, ready)):
        return False
    waited = sum(lease.shared - lease.found for lease in ready[1:])
    awaited = sum(len(fill.pages) for fill in islice(cache.fills.values(), wanted))
    return (waited + awaited) * cache.page_size <= LONGEST_WAIT


def _may_wait(lease: Lease) -> bool:
    job, was_filled = lease.job, lease.found < lease.shared <= lease.sealed
    is_new = len(job.tokens) == job.request.prompt_length
    return was_filled and is_new and job.limit - len(job.tokens) >= SHORTEST_REPLY
