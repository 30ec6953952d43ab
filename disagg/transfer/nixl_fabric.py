"""Reads between pools through NIXL and UCX: over RDMA, between one host's GPUs, or between its processes.

Only NIXL's metadata and plain numbers cross the links. Its own way to send descriptors is a pickle.
"""

import os
import secrets
import time
import zlib
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

from disagg.transfer.fabric import PoolPages, Unreadable
from disagg.transfer.messages import Offer
from engine.errors import LaunchError

_FLAG = "--disaggregation-transfer-backend nixl"
# Where no hardware can read, UCX has the peer's thread answer in its place. That thread takes orders from whoever
# reaches its TCP port, and aborts its process if a reader goes away. ZMQ is safe, and no slower.
_UCX = {"TLS": "^tcp", "PROTO_EMULATION_ENABLE": "n", "MM_ERROR_HANDLING": "y"}
_IDLE_MICROSECONDS = 100_000  # between polls of NIXL's thread, if nothing wakes it
_SPIN_SECONDS, _POLL_SECONDS = 0.005, 0.0005


class Pools(Protocol):
    gpu: int | None  # None if they are in host memory

    def extent(self, rolling: bool) -> tuple[int, int, int]:
        """A pool's address, its pages, and the bytes of each."""

    def settle(self) -> None: ...

    def checksums(self, pages: Sequence[int], rolling: bool) -> list[int]: ...


def check_nixl() -> None:
    """Raises LaunchError. It is quick, so that it can come before the weights are loaded."""
    if not find_spec("nixl"):
        raise LaunchError(f"{_FLAG} needs the nixl package: pip install 'baton-serve[nixl]'")
    transports = os.environ.get("UCX_TLS", _UCX["TLS"])
    named = set(transports.lower().removeprefix("^").replace("\\", "").split(","))
    if "tcp" not in named if transports.startswith("^") else any(each.startswith(("tcp", "all")) for each in named):
        raise LaunchError(
            f"with {_FLAG}, UCX_TLS={transports} would open this worker's memory to the network, with no key."
            " Unset it, or leave tcp out: pages that NIXL cannot reach go through ZMQ"
        )


class NixlFabric:
    """A read blocks the host, while the device goes on with its step. So no page changes hands during one."""

    ranks = 1

    def __init__(self, pools: Pools, patience: float) -> None:
        """`patience` is the seconds that one read may take. Raises LaunchError."""
        check_nixl()
        self._pools, self._patience = pools, patience
        self._agent: Any = None
        self._peers: dict[str, tuple[bytes, bytes]] = {}  # the metadata and the name of each one's agent
        try:
            self._nixl = import_module("nixl")  # its bindings: `nixl_agent` makes a thread that spins on a core
            self._start()
        except Exception as error:  # NIXL's have no common base
            raise LaunchError(f"{_FLAG} cannot start: {error}") from None

    def offer(self, pages: PoolPages) -> Offer:
        self._pools.settle()
        addresses = [address for address, _ in self._spans(pages)]
        agent, gpu, checksums = self._metadata, self._pools.gpu, self._checksums(pages)
        return Offer(agent, gpu, self._page_bytes(), addresses, checksums, agent_checksum=zlib.crc32(agent))

    def read(self, peer: str, offer: Offer, pages: PoolPages) -> None:
        ours = self._spans(pages)
        if offer.page_bytes != self._page_bytes() or len(offer.addresses) < len(ours):
            raise Unreadable("its pages are of another size, or too few")
        if offer.agent_checksum not in (0, zlib.crc32(offer.agent)):  # NIXL's parser may crash
            raise Unreadable("its metadata is damaged")
        if max(offer.addresses, default=0) >= 1 << 63:  # a page's end would wrap round, and pass NIXL's own check
            raise Unreadable("its addresses are outside any pool")
        theirs = [(address, size) for address, (_, size) in zip(offer.addresses, ours, strict=False)]
        self._pools.settle()
        try:
            self._copy(self._agent_of(peer, offer.agent), self._list(theirs, offer.gpu), ours)
        except Exception as error:
            raise Unreadable(str(error)) from None
        if self._checksums(pages) != offer.checksums[: len(ours)]:
            raise Unreadable("their checksums differ")

    def revoke(self) -> None:
        """Only the end of an agent ends all that is under way, and voids its keys to the pools.

        A process on this host needs no such key, and may still read. What it gets then fails the offer's checksums.
        """
        self.close()
        self._start()

    def forget(self, peer: str) -> None:
        if known := self._peers.pop(peer, None):
            try:
                self._agent.invalidateRemoteMD(known[1])
            except self._nixl.nixlNotFoundError:  # NIXL forgets a peer whose connection breaks
                return

    def close(self) -> None:
        self._agent = None
        self._peers.clear()

    def _start(self) -> None:
        nixl, gpu = self._nixl, self._pools.gpu
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        agent = nixl.nixlAgent(f"baton-{secrets.token_hex(8)}", config)
        options = ",".join(f"{name}={value}" for name, value in _UCX.items())  # the environment's come first
        agent.createBackend("UCX", {"engine_config": options, "ucx_ep_close_force": "true"})
        extents = [self._pools.extent(rolling) for rolling in (False, True)]
        regions = [(address, pages * size, gpu or 0, "") for address, pages, size in extents if pages * size]
        agent.registerMem(nixl.nixlRegDList(self._kind(gpu), regions), [])
        self._agent, self._metadata = agent, agent.getLocalMD()

    def _agent_of(self, peer: str, metadata: bytes) -> bytes:
        if self._peers.get(peer, (None,))[0] != metadata:
            self.forget(peer)
            self._peers[peer] = metadata, self._agent.loadRemoteMD(metadata)
        return self._peers[peer][1]

    def _copy(self, agent: bytes, theirs: Any, spans: list[tuple[int, int]]) -> None:
        """NIXL refuses addresses outside what the peer has registered."""
        nixl, began = self._nixl, time.monotonic()
        request = self._agent.createXferReq(nixl.NIXL_READ, self._list(spans, self._pools.gpu), theirs, agent, b"", [])
        status = None
        try:
            status = self._agent.postXferReq(request, b"")
            while status == nixl.NIXL_IN_PROG and (waited := time.monotonic() - began) < self._patience:
                time.sleep(_POLL_SECONDS if waited > _SPIN_SECONDS else 0)
                status = self._agent.getXferStatus(request)
        finally:
            try:
                self._agent.releaseXferReq(request)
            finally:
                if status != nixl.NIXL_SUCCESS:  # releasing a request does not stop what the hardware has begun
                    self.revoke()
        if status != nixl.NIXL_SUCCESS:
            raise TimeoutError(f"a read did not end in {self._patience:g} s")

    def _spans(self, pages: PoolPages) -> list[tuple[int, int]]:
        extents = self._pools.extent(False), self._pools.extent(True)
        return [
            (start + page * size, size) for (start, _, size), own in zip(extents, pages, strict=True) for page in own
        ]

    def _page_bytes(self) -> tuple[int, int]:
        return self._pools.extent(False)[2], self._pools.extent(True)[2]

    def _checksums(self, pages: PoolPages) -> list[int]:
        return self._pools.checksums(pages.kv, False) + self._pools.checksums(pages.rolling, True)

    def _list(self, spans: list[tuple[int, int]], gpu: int | None) -> Any:
        return self._nixl.nixlXferDList(self._kind(gpu), [(address, size, gpu or 0) for address, size in spans])

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG
