"""The back end that moves a rank's pages. ZMQ's sockets are there under either, and carry what the other cannot."""

from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from disagg.transfer.fabric import Fabric
from disagg.transfer.group_fabric import Answer, GroupFabric, answer
from disagg.transfer.nixl_fabric import NixlFabric, check_nixl
from engine.settings import FleetSettings, Settings

if TYPE_CHECKING:
    from engine.execute.executor import DeviceExecutor

_READS_PER_TIMEOUT = 4  # a rank cannot report while it reads


def check_backend(settings: FleetSettings) -> None:
    """Raises LaunchError."""
    if settings.disaggregation_transfer_backend == "nixl":
        check_nixl()


def open_fabric(settings: Settings, executor: "DeviceExecutor", cleanup: ExitStack) -> Fabric | None:
    """Raises LaunchError."""
    from engine.execute.pool_memory import PoolMemory
    from engine.parallel.tensor_parallel import LeadingExecutor

    if settings.fleet.disaggregation_transfer_backend != "nixl":
        return None
    pools = PoolMemory(executor.space.kv.pages, executor.space.rolling.pages, executor.settle_pages)
    own = cleanup.enter_context(closing(NixlFabric(pools, settings.fleet.worker_timeout / _READS_PER_TIMEOUT)))
    if isinstance(executor, LeadingExecutor):
        return GroupFabric(own, settings.parallel.group_size, executor.ask_all)
    return own


def followers_answer(settings: Settings, executor: "DeviceExecutor", rank: int, cleanup: ExitStack) -> Answer | None:
    """To what its leader's fabric asks. Raises LaunchError."""
    fabric = open_fabric(settings, executor, cleanup)
    return partial(answer, fabric, rank) if fabric else None
