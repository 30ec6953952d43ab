"""When a rank that shares its cores with a prefill worker waits for more of a burst of requests before it starts.

A step of few rows is bound by memory, so it costs nearly what a full one does. Starting each few as they are filled
would take cores from the rest of the burst, and repeat those steps for every wave.
"""

from itertools import islice

from engine.schedule.prefix_cache import PrefixCache
from engine.schedule.sequence import BlockTable

ENOUGH_ROWS = 16  # about where a CPU's step becomes bound by arithmetic
SHORTEST_REPLY = 16  # tokens; a shorter one has few steps to share
LONGEST_WAIT = 2048  # tokens filled for others after the first request is ready


def is_worth_waiting(running: list[BlockTable], cache: PrefixCache) -> bool:
    """It never stalls a request that has begun, nor one that needed no transfer, nor a majority."""
    if not cache.transfers or any(table.mapped for table in running):
        return False
    ready = [table for table in running if cache.catch_up(table)]
    wanted = min(ENOUGH_ROWS, -(-len(running) // 2)) - len(ready)
    if not ready or wanted <= 0 or not all(map(_may_wait, ready)):
        return False
    waited = sum(table.shared - table.found for table in ready[1:])
    awaited = sum(len(transfer.pages) for transfer in islice(cache.transfers.values(), wanted))
    return (waited + awaited) * cache.page_size <= LONGEST_WAIT


def _may_wait(table: BlockTable) -> bool:
    seq, was_filled = table.seq, table.found < table.shared <= table.sealed
    is_new = len(seq.tokens) == seq.request.prompt_length
    return was_filled and is_new and seq.limit - len(seq.tokens) >= SHORTEST_REPLY
