"""A slow compile gives way to the forward pass. A quick one does not, or a busy host would make it slow."""

import os
import sys

QUICK_SECONDS = 0.25
NICENESS = 5  # a quarter of a busy core; with less, a grammar that needs a second would near the time limit


def give_way(thread_id: int) -> None:
    """For good: only a privileged process may raise a priority again."""
    if sys.platform == "linux":  # elsewhere a thread has no niceness of its own
        os.setpriority(os.PRIO_PROCESS, thread_id, max(NICENESS, os.getpriority(os.PRIO_PROCESS, thread_id)))
