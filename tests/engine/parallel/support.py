from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from engine.device.cpu import CpuDevice
from engine.parallel.address import RendezvousAddress, listen_for_ranks
from engine.parallel.group import RankGroup
from engine.parallel.rendezvous import Rendezvous


@contextmanager
def ranks(count, deadline=60, spans_hosts=False, on_wait=lambda progress: None):
    """Each rank's group and device, all in this process."""
    listener = listen_for_ranks("127.0.0.1", 0)
    address = RendezvousAddress("127.0.0.1", listener.getsockname()[1], spans_hosts)
    addresses = [replace(address, listener=listener.detach()), *[address] * (count - 1)]

    def join(rank):
        return RankGroup(Rendezvous(addresses[rank], rank, count), deadline, on_wait)

    with ThreadPoolExecutor(count) as pool, ExitStack() as stack:
        yield [(group, stack.enter_context(closing(CpuDevice(1)))) for group in pool.map(join, range(count))]
