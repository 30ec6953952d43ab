"""Routers that restart, freeze or are cut off, and a state store that fails."""

from functools import partial

from baton.sim.faults.clients import Clients
from baton.sim.faults.messages import Messages
from baton.sim.faults.stage import TIMEOUT, Stage
from baton.sim.router import SimulatedRouter
from disagg.routing.desired import Desired

_LONG_DOWNTIME = 2 * TIMEOUT


class RouterFaults:
    def __init__(self, stage: Stage, clients: Clients, messages: Messages) -> None:
        self._stage, self._cluster, self._clock, self._rng = stage, stage.cluster, stage.cluster.clock, stage.rng
        self._clients, self._messages = clients, messages

    def restart(self, router: SimulatedRouter | None = None) -> None:
        if not (router := router or self._stage.router()):
            return
        stage, downtime = self._stage, self._rng.choice((0.0, 0.3, 0.3, _LONG_DOWNTIME))
        stage.strike(router, "restarts", "router restart")
        left = router.fleet.control.state
        router.kill()
        self._clients.leave(router, self._rng.choice((0.0, downtime)))

        def start() -> None:
            if self._cluster.shared and self._cluster.shared.outages:  # a launch waits for the store
                stage.later(0.2, start)
                return
            ranks_are_well = stage.blows == len(stage.struck) and not stage.poisonings
            is_first_blow = stage.struck.count(router.address) == 1
            if self._cluster.shared and downtime == _LONG_DOWNTIME and ranks_are_well and is_first_blow:
                stage.note("its requests have been dropped", "dead router dropped")
                stage.rules.after_long_silence(router)
            stage.rules.after_restart(left, self._cluster.replace_router(router))

        stage.later(downtime, start)

    def restart_all(self) -> None:
        for router in self._cluster.routers:
            if router.is_up:
                self.restart(router)

    def lose_state(self) -> None:
        """The store is wiped, or a lone router moves to another host. Only the workers may know of an update."""
        self._stage.rules.forget_state()
        if self._cluster.shared:
            self._stage.note("the store is wiped", "state store wiped")
            self._cluster.shared.wipe()
            self._rng.choice((self.restart, self.restart_all, lambda: None))()
        else:
            self.restart()
            self._cluster.store.desired = Desired()

    def freeze(self) -> None:
        if router := self._stage.router():
            self._stage.strike(router, "is frozen", "router frozen")
            router.is_frozen = True
            self._stage.later(2 * self._stage.duration(), router.thaw)
            self._stage.later(self._stage.duration(), partial(self._clients.leave, router, 0.0))

    def cut_from_workers(self) -> None:
        if router := self._stage.router():
            self._stage.strike(router, "is cut off from every worker", "router cut off")
            ways = [(router.address, rank) for rank in self._cluster.ranks]
            self._messages.cut(ways + [way[::-1] for way in ways])

    def cut_from_store(self, seconds: float = 0.0) -> None:
        if (router := self._stage.router()) and (client := router.client):
            self._stage.note(f"{router.address} is cut off from the store", "cut off from the store")
            client.cuts += 1
            self._stage.later(seconds or 2 * self._stage.duration(), lambda: setattr(client, "cuts", client.cuts - 1))

    def stop_store(self) -> None:
        """No state can be saved for a while."""
        store, shared = self._cluster.store, self._cluster.shared
        if shared:
            self._stage.note("the store is down", "state store down")
            shared.outages += 1
            self._stage.later(self._stage.duration(), shared.recover)
        else:
            store.fault = OSError("disk full")
            self._stage.later(self._stage.duration(), lambda: setattr(store, "fault", None))

    def freeze_store(self) -> None:
        """What it is asked meanwhile, it does afterwards, when the asker may have given up."""
        if shared := self._cluster.shared:
            self._stage.note("the store is frozen", "state store frozen")
            shared.latency += (delay := self._stage.duration())
            self._stage.later(delay, lambda: setattr(shared, "latency", shared.latency - delay))
            self._stage.later(3 * delay, lambda: None)
