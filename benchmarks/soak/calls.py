"""What trainers and operators ask of the fleet while the clients run."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save

from benchmarks.soak.fault import Fault
from benchmarks.soak.history import Version
from benchmarks.soak.rig import Rig
from benchmarks.soak.traffic import Json
from tests.disagg.weights.trainer import split, weights_of

HOLDS = "abort", "retract", "in_place", "release"  # the modes of a pause, and a release of memory
MODES = *HOLDS, "no pause", "abort_all_requests"  # of an update
SOURCES = "disk", "tensors", "process group", "drafter"
ADAPTERS = "a", "b", "c"


class Calls:
    def __init__(self, rig: Rig, trainer: Any, rng: random.Random) -> None:
        """`trainer` is a `Remote`."""
        self.totals: Counter[str] = Counter()
        self._rig, self._fleet, self._history, self._trainer, self._rng = rig, rig.fleet, rig.history, trainer, rng

    def hold(self, mode: str) -> None:
        with self._held(mode):
            pass

    def update(self, mode: str = "no pause", source: str = "disk") -> None:
        """To the other checkpoint, or to either drafter."""
        models, versions = self._rig.models, self._history.versions
        checkpoint = versions.values[-1].checkpoint ^ (source != "drafter")
        version, aborts = Version(f"v{len(versions.values)}", checkpoint, mode == "in_place"), mode == MODES[-1]
        folder = self._rng.choice(models.drafters) if source == "drafter" else models.checkpoints[checkpoint]
        fields: Json = {"weight_version": version.label, "abort_all_requests": aborts}
        with self._sender(source) as send, self._held(mode), self._aborting(aborts), versions.changing(version):
            send(folder, fields | ({"selector": "draft"} if source == "drafter" else {}))
        self.totals.update(["updates", f"updates, {mode}", f"updates, {source}"])

    def load_adapter(self, name: str) -> None:
        content, folder = self._rng.choice(list(self._rig.models.adapters.items()))
        with self._history.adapters[name].changing(content):
            self._fleet.call("/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})
        self.totals["adapters loaded"] += 1

    def change_adapter(self, unloads: bool) -> None:
        """A name that is not loaded comes first, so at most one is."""
        timelines = self._history.adapters
        absent = [name for name in ADAPTERS if not timelines[name].values[-1]]
        self._rig.wait_for_work()
        if absent or not unloads:
            self.load_adapter(self._rng.choice(absent or ADAPTERS))
            return
        with timelines[name := self._rng.choice(ADAPTERS)].changing(None):
            self._fleet.call("/unload_lora_adapter", json={"lora_name": name})
        self.totals["adapters unloaded"] += 1

    def abort_all(self) -> None:
        self._rig.wait_for_work()
        with self._aborting(True):
            self._fleet.call("/abort_request", json={"abort_all": True})
        self.totals["aborts"] += 1

    def flush(self) -> None:
        self._rig.wait_for_work()
        self._fleet.call("/flush_cache")
        self.totals["flushes"] += 1

    def any(self, repeatable: bool = False) -> None:
        """A call that is `repeatable` can go on at another router if its own is killed."""
        rng = self._rng
        update = partial(self.update, rng.choice([*MODES, "in_place"]), "disk" if repeatable else rng.choice(SOURCES))
        adapter = partial(self.change_adapter, not repeatable and rng.random() < 0.5)
        hold = partial(self.hold, rng.choice(HOLDS))
        calls: list[Callable[[], None]] = [update, adapter, hold, self.abort_all, self.flush]
        rng.choices(calls, [5, 3, 2, 1, 1])[0]()

    @contextmanager
    def _held(self, mode: str) -> Iterator[None]:
        call, rng = self._fleet.call, self._rng
        self._rig.wait_for_work()
        if mode not in HOLDS:
            yield
            return
        tags = rng.sample(["weights", "kv_cache"], rng.choice([1, 2, 2])) if mode == "release" else []
        with self._aborting(mode == "abort"):
            if tags:
                call("/release_memory_occupation", json={"tags": tags})
            else:
                call("/pause_generation", json={"mode": mode})
        for tag in tags[1:]:
            call("/resume_memory_occupation", json={"tags": [tag]})
        yield
        time.sleep(rng.uniform(0, 0.3))
        call("/resume_memory_occupation" if tags else "/continue_generation")
        self.totals["releases" if tags else f"pauses, {mode}"] += 1

    def _aborting(self, aborts: bool) -> AbstractContextManager[None]:
        return self._history.aborts.changing(None) if aborts else nullcontext()

    @contextmanager
    def _sender(self, source: str) -> Iterator[Any]:
        """Buckets all go to one router. A group is joined first, since that takes longer than a reply."""
        fleet, trainer, router = self._fleet, self._trainer, self._fleet.any_router()

        def from_disk(folder: Path, fields: Json) -> None:
            fleet.call("/update_weights_from_disk", json=fields | {"model_path": str(folder)})

        def in_buckets(folder: Path, fields: Json) -> None:
            if self._rng.random() < 0.5:
                fleet.call("/begin_weight_update", router)
            tensors = weights_of(folder)
            for names in split(list(tensors), 3):
                if source == "tensors":
                    bucket = save({name: tensors[name] for name in names})
                    fleet.call("/update_weights_from_tensor", router, params=fields, content=bucket)
                elif (answer := trainer.send(folder, names, **fields))[0] != 200:
                    raise Fault(f"a bucket failed: {answer}")
            fleet.call("/end_weight_update", router)

        if source == "process group":
            trainer.call_at(router.url)
            trainer.join()
        yield from_disk if source in ("disk", "drafter") else in_buckets
        if source == "process group":
            trainer.leave()
