"""An operator who loads, reloads and unloads adapters while the other faults strike."""

from collections.abc import Callable
from itertools import count
from random import Random

from baton.sim.faults.calls import Calls
from baton.sim.faults.stage import Stage
from disagg.routing.desired import Adapters

_NAMES = "a", "b", "c"  # more than a rank has slots


def has_adapters(seed: int) -> bool:
    return seed % 7 == 6


class AdapterCalls:
    """An adapter's id is the number of its content. One that is negative is refused."""

    def __init__(self, stage: Stage, calls: Calls) -> None:
        self._stage, self._calls = stage, calls
        self._rng, self._numbers = Random(f"{stage.cluster.layout.seed}/adapters"), count(1)

    def begin(self) -> None:
        """Otherwise most requests would come before any adapter."""
        ids = {name: str(next(self._numbers)) for name in _NAMES}
        self._revise("load adapters", lambda adapters: adapters._replace(served=adapters.served | ids))
        routers, clock = self._stage.cluster.routers, self._stage.cluster.clock
        clock.run(lambda: not any(router.fleet.control.calls for router in routers), clock.now + 1)

    def strike(self) -> None:
        name, draw = self._rng.choice(_NAMES), self._rng.random()
        if draw < 0.06:
            self._revise("unload an adapter", lambda adapters: adapters.without([name]))
        elif draw < 0.2:
            number = next(self._numbers)
            id = str(self._rng.choice((number, number, number, -number, 1)))
            self._revise("load an adapter", lambda adapters: adapters._replace(served=adapters.served | {name: id}), id)

    def _revise(self, call: str, revise: Callable[[Adapters], Adapters], new: str | None = None) -> None:
        self._calls.call(call, lambda control: control.revise_adapters(revise, new))
