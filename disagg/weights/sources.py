"""The checkpoints that fill a staged update: one on disk, and the served one for whatever an update leaves out.

Their tensors are listed under their staged names. All this reads files, so it runs in a thread.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from disagg.weights.errors import UpdateFailed
from disagg.weights.schema import Schema, Selector
from disagg.weights.tensors import Stored, checkpoint_digest, list_tensors
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.identity import Identity
from engine.weights.drafter_tensors import STAGED
from engine.weights.files import draft_folder, merge_shards, model_folder, weight_files, weight_map

Tensors = dict[str, Stored]
_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")


@dataclass(frozen=True)
class Launched:
    """The router's own flags."""

    model_path: str
    draft_model_path: str | None = None


@dataclass(frozen=True)
class Sources:
    schema: Schema
    launched: Launched
    identity: Identity | None  # the workers', at their launch
    is_updated: bool
    staged: Path | None  # the served update, if this host has it

    def from_disk(self, path: str, selector: Selector) -> Tensors:
        schema = self.schema
        if selector == "draft":
            tensors = merge_shards(folder := draft_folder(path), list_tensors)
            schema.check_drafter_config(folder, tensors)
            if not (drafter := self._drafters(tensors)):
                raise UpdateFailed(f"{folder} has none of the drafter's tensors")
            return self._served_model() | drafter
        self._check_model(folder := model_folder(path))
        tensors = merge_shards(folder, list_tensors)
        drafter = self._drafters(tensors) if selector == "all" and schema.drafts_with_own_layers else {}
        return tensors | (drafter or self._updated_drafter())

    def from_tensors(self, folder: str) -> Tensors:
        schema, files = self.schema, weight_files(Path(folder))
        # The index is written last. Going on without it would serve half of a step over half of the one before.
        if (shard := _SHARD.search(files[0].name)) and len(files) < int(shard[1]) and not weight_map(Path(folder)):
            raise UpdateFailed(f"{folder} has only {len(files)} of its {int(shard[1])} shards")
        tensors = merge_shards(Path(folder), list_tensors)
        named = {schema.staged_name(name, "all"): each for name, each in tensors.items()}
        given = {name: each for name, each in named.items() if not schema.is_ignored(name)}
        return given | schema.remainder(given, self.beside(given))

    def beside(self, given: Collection[str]) -> Tensors:
        """For a trainer's tensors. The drafter stays out of the update for as long as it is the launched one."""
        schema, held = self.schema, set(self.schema.held_by(given))
        model = {} if schema.required <= held else self._served_model()
        if schema.drafters <= held:
            return model
        is_needed = not schema.drafters.isdisjoint(held)
        return model | (self._updated_drafter() or (self._launched_drafter() if is_needed else {}))

    def _check_model(self, folder: Path) -> None:
        try:
            self.schema.check_config(load_config(folder))
        except (LaunchError, UpdateFailed) as error:
            if not self.schema.drafters or self.schema.drafts_with_own_layers:
                raise
            raise UpdateFailed(f'{error}. If it is the drafter, add selector: "draft"') from None

    def _served_model(self) -> Tensors:
        if self.staged:
            return {name: each for name, each in list_tensors(self.staged).items() if not name.startswith(STAGED)}
        if self.is_updated or not self.identity:
            raise UpdateFailed("the router's host has no copy of the served weights, so an update needs every tensor")
        tensors = merge_shards(model_folder(self.launched.model_path), list_tensors)
        weights = {name: stored for name, stored in tensors.items() if not self.schema.is_ignored(name)}
        if checkpoint_digest(weights) != self.identity.checkpoint:
            raise UpdateFailed("the router's launch checkpoint is not the workers', so an update needs every tensor")
        return weights

    def _updated_drafter(self) -> Tensors:
        tensors = list_tensors(self.staged) if self.staged and self.schema.drafters else {}
        drafter = {name: each for name, each in tensors.items() if name.startswith(STAGED)}
        return drafter if self.schema.fits_drafter(drafter) else {}

    def _launched_drafter(self) -> Tensors:
        path, in_model = self.launched.draft_model_path, self.schema.drafts_with_own_layers
        folder = draft_folder(path) if path else model_folder(self.launched.model_path) if in_model else None
        tensors: Tensors = {}
        if folder and weight_files(folder)[0].suffix == ".safetensors":
            tensors = self._drafters(merge_shards(folder, list_tensors))
        digest = checkpoint_digest({name.removeprefix(STAGED): each for name, each in tensors.items()})
        if (self.is_updated and not self.staged) or not (self.identity and self.identity.has_drafter_weights(digest)):
            raise UpdateFailed("the router has no copy of the served drafter, so an update of it needs every tensor")
        return tensors

    def _drafters(self, tensors: Tensors) -> Tensors:
        return {STAGED + name: each for name, each in tensors.items() if not self.schema.is_ignored(STAGED + name)}
