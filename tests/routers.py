"""A fleet of several real routers and workers."""

import signal
import tempfile
from contextlib import ExitStack

from tests.fleet import LAUNCH_SECONDS, Command, Fleet


class Routers(ExitStack):
    """`with Routers(model, etcd.url, 2) as fleet:` starts `fleet.routers`, each a `Fleet`, and no worker yet.

    Every process has a weights folder of its own, as if on its own host. A router keeps its folder when it restarts.
    """

    def __init__(self, model, store, count=2, *flags):
        """The flags are for every router."""
        super().__init__()
        self._model, self._flags = model, ("--state-store", store, *flags)
        self.folder = self.enter_context(tempfile.TemporaryDirectory(prefix="baton-test-"))
        self.endpoints = [f"ipc://{self.folder}/router{index}" for index in range(count)]
        self.routers, self.workers = [None] * count, []

    def __enter__(self):
        try:
            for index in range(len(self.endpoints)):
                self.start_router(index)
        except BaseException:
            self.close()
            raise
        return self

    def start_router(self, index, *flags):
        own = "--worker-endpoint", self.endpoints[index], "--weights-dir", f"{self.folder}/weights{index}"
        self.routers[index] = self.enter_context(Fleet(self._model, *self._flags, *own, *flags, command="router"))
        return self.routers[index]

    def kill_router(self, index):
        self.routers[index].process.send_signal(signal.SIGKILL)
        self.routers[index].process.wait(30)

    def start_worker(self, *flags, routers=None):
        """It dials the routers of these indices, or all. It does not wait."""
        endpoints = ",".join(self.endpoints if routers is None else [self.endpoints[index] for index in routers])
        flags = "--model-path", self._model, "--router", endpoints, "--threads", 1, *flags
        self.workers.append(self.enter_context(Command("worker", *flags)))
        return self.workers[-1]

    def wait_for(self, *states):
        """Until every router that runs has ranks in just these states, such as "ready"."""
        for router in self.routers:
            if router.process.poll() is None:
                router.wait_until(lambda r=router: _states(r) == sorted(states), LAUNCH_SECONDS)


def _states(router):
    return sorted(rank["state"] for rank in router.workers())
