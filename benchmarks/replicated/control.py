"""Makes control calls through either router while members fail, and checks that the fleet keeps what it was told."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import aiohttp

from benchmarks.replicated.fleet import PATIENCE_SECONDS, Fleet
from benchmarks.soak.fault import Fault
from benchmarks.soak.traffic import Json

_REST_SECONDS = 3  # at most, between turns
_RETRY_SECONDS = 0.1


class Operator:
    """Its calls change no reply."""

    def __init__(self, fleet: Fleet, seed: int) -> None:
        self.totals = Counter[str]()
        self._fleet, self._rng, self._labels = fleet, random.Random(f"{seed} operator"), 0

    async def take_turn(self) -> None:
        """Raises Fault."""
        if pauses := self._labels % 2:
            await self._call("/pause_generation", {"mode": self._rng.choice(["retract", "in_place"])})
        self._labels += 1
        await self._call("/update_weight_version", {"new_version": f"v{self._labels}"})
        if pauses:
            await self._call("/continue_generation", {})
        await self.until_all_agree()
        await asyncio.sleep(self._rng.uniform(0, _REST_SECONDS))

    async def until_all_agree(self) -> None:
        """A router or worker that was away learns it a moment after it is back."""
        fleet, label = self._fleet, f"v{self._labels}"
        await fleet.until(lambda: fleet.labels() == {label}, f"every router and worker to have the label {label}")

    async def _call(self, path: str, body: Json) -> None:
        """It waits for a frozen router, as a call that it gave up there could take effect after a later one."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not await self._succeeds(self._rng.choice(self._fleet.routers).url + path, body):
                    await asyncio.sleep(_RETRY_SECONDS)
        except TimeoutError:
            raise Fault(f"no router took {path} within {PATIENCE_SECONDS} s") from None
        self.totals["control calls"] += 1

    async def _succeeds(self, url: str, body: Json) -> bool:
        with suppress(aiohttp.ClientError):
            async with self._fleet.session.post(url, json=body) as response:
                if response.status not in (200, 503):
                    raise Fault(f"{url} answered {response.status}: {await response.text()}")
                self.totals["control calls that got a 503"] += response.status == 503
                return response.status == 200
        return False
