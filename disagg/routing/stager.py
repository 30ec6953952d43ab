"""Makes an update a whole checkpoint in the weights folder, and has the fleet serve it."""

import asyncio
from collections.abc import Callable

from disagg.routing.desired import Steps
from disagg.routing.router import Router
from disagg.weights.errors import UpdateFailed
from disagg.weights.schema import Schema, Selector
from disagg.weights.sources import Launched, Sources, Tensors
from disagg.weights.update import Draft
from engine.errors import LaunchError
from engine.parts.spec import ModelSpec


class Stager:
    """Its methods raise UpdateFailed."""

    def __init__(self, router: Router, config: ModelSpec, launched: Launched) -> None:
        self._router, self._config, self._launched = router, config, launched
        self._membership, self._control, self._weights = router.fleet.membership, router.fleet.control, router.weights

    def schema(self) -> Schema:
        return Schema(self._membership.tensor_shapes, self._config, self._membership.drafter_tensors)

    async def serve_folder(
        self, path: str, version: str | None, abort_requests: bool, selector: Selector, is_checkpoint: bool
    ) -> None:
        schema = self.schema()
        try:
            draft = Draft.create(self._weights.store, schema)
        except OSError as error:
            raise UpdateFailed(f"cannot stage the weights: {error}") from None
        await self._complete(
            draft, schema, lambda each: each.from_disk(path, selector) if is_checkpoint else each.from_tensors(path)
        )
        await self._serve(draft, version, abort_requests)

    async def serve_buckets(self, draft: Draft, schema: Schema, version: str | None) -> None:
        await self._complete(draft, schema, lambda sources: sources.beside(draft.writer.entries))
        await self._serve(draft, version, False)

    async def _serve(self, draft: Draft, version: str | None, abort_requests: bool) -> None:
        """The ranks examine the file while the disk is still writing it."""
        file = draft.staged.id
        sync = asyncio.get_running_loop().run_in_executor(None, self._sync, file)
        sync.add_done_callback(lambda _: self._router.wake())

        def syncing() -> Steps:
            while not sync.done():
                yield
            if error := sync.result():
                raise UpdateFailed(f"cannot stage the weights: {error}")

        await self._router.call(self._control.update(file, version, abort_requests, syncing()), draft.staged)

    def _sync(self, file: str) -> OSError | None:
        try:
            self._weights.store.sync(file)
        except OSError as error:
            return error
        return None

    async def _complete(self, draft: Draft, schema: Schema, rest: Callable[[Sources], Tensors]) -> None:
        """Take whatever the draft lacks from checkpoints, or release it."""
        staged, is_updated = self._weights.staged, bool(self._control.state.weights.file)
        identity = self._membership.identity
        sources = Sources(schema, self._launched, identity, is_updated, staged.path if staged else None)
        try:
            await asyncio.to_thread(lambda: draft.writer.finish(schema.remainder(draft.writer.entries, rest(sources))))
        except BaseException as error:
            draft.discard()
            if isinstance(error, LaunchError | OSError | ValueError):
                raise UpdateFailed(str(error)) from None
            raise
