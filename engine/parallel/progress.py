"""How much a whole team has got done, so that a rank can tell a slow peer from a wedged one."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

POLL_SECONDS = 0.25


class TeamProgress:
    """Each rank writes its own count to a shared file, from a thread, since its loop may be the one that waits."""

    def __init__(self, path: Path, rank: int, ranks: int, own: Callable[[], int]) -> None:
        with path.open("ab") as file:
            file.truncate(8 * ranks)
        self._counts = np.memmap(path, np.int64, "r+")
        threading.Thread(target=self._publish, args=(rank, own), daemon=True).start()

    def __call__(self) -> int:
        return int(self._counts.sum())

    def _publish(self, rank: int, own: Callable[[], int]) -> None:
        while True:
            self._counts[rank] = own()
            time.sleep(POLL_SECONDS)
