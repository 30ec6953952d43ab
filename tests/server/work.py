"""Measures of work that, unlike time, do not depend on the machine."""

import sys
import tracemalloc


def calls_made(work):
    """To functions in Python and in C."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def bytes_taken(work):
    """The most that it had allocated at one time."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
