"""A request's place in every queue: its number of arrival, moved by its priority.

A place never changes and arrivals only grow, so only so many later requests can come before any one. Workers see
nothing but places, and the one that they call the oldest is the one with the lowest.
"""

import math


def place_of(number: int, priority: int, head_start: int) -> int:
    """The scale is logarithmic: clients write 1 or 10**9, and neither may keep another waiting for long."""
    shift = round(head_start * math.log2(1 + abs(priority)))
    return number + (shift if priority > 0 else -shift)
