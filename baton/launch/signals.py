"""Ctrl-C, SIGTERM and a closed terminal, handled so that no moment of a launch is a bad one."""

import os
import signal
from types import FrameType


class StopSignal:
    """Ends the process at once, until `defer()` says that there is something to clean up first.

    It never raises: an exception could land between starting a process and noting its id.
    """

    def __init__(self, early_code: int = 0) -> None:
        self._early_code = early_code
        self.received = False
        self.urgent = False  # anything but a first SIGTERM, which lets open requests finish
        self._deferred = False
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # respect nohup
            signal.signal(signal.SIGHUP, self._handle)

    def defer(self) -> None:
        self._deferred = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._deferred:
            os._exit(self._early_code)  # a normal exit would wait for the threads of a download
        self.urgent = self.received or number != signal.SIGTERM
        self.received = True
