"""What a request takes from the store, and what it leaves there."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from engine.errors import RequestError
from server.generation.conversation import MAX_MESSAGES
from server.http.body import check_counts
from server.http.gate import Exchange
from server.http.responses import HttpError, encode_json
from server.limits import MAX_BODY_BYTES
from server.routes.responses.format import place_of
from server.routes.responses.items import Item
from server.routes.responses.output import Fields
from server.routes.responses.request import ResponsesRequest
from server.store.interface import MOST_AT_ONCE, Store, Stored, StoreError, Turn


class History:
    """What it takes counts as part of the request's body."""

    def __init__(self, store: Store, exchange: Exchange, body: ResponsesRequest) -> None:
        self._store, self._exchange, self._caller = store, exchange, exchange.caller
        self._wish, self._previous, self._own = body.store, body.previous_response_id, body.items
        self._before: Turn | None = None
        self._earlier: list[bytes] = []
        self._referred: dict[int, bytes] = {}  # by their place in the input
        self._input: list[bytes] = []

    async def load(self) -> None:
        """It only looks things up, and leaves reading them to `items`."""
        if self._previous:
            with store_errors("previous_response_id"):
                self._before = await self._store.turn(self._caller, self._previous)
            if not self._before:
                raise not_found(400, self._previous, "previous_response_id", "previous_response_not_found")
            self._earlier = self._before.conversation()
            self._take(self._earlier)
        if (count := len(self._earlier) + len(self._own)) > MAX_MESSAGES:
            raise RequestError("input", f"has {count} items with the earlier ones; the limit is {MAX_MESSAGES}")
        references = [at for at, item in enumerate(self._own) if item.kind == "item_reference"]
        for start in range(0, len(references), MOST_AT_ONCE):
            await self._look_up(references[start : start + MOST_AT_ONCE])

    def items(self) -> list[tuple[str, Item]]:
        """The whole conversation's, each with the field to blame for it."""
        check_counts(b",".join((*self._earlier, *self._referred.values())), "the stored conversation")
        own = list(self._own)
        for at, item in self._referred.items():
            own[at] = _read(item, f"input[{at}]")
        if self._wish is not False:
            self._input = [encode_json(item.model_dump(exclude_none=True)) for item in own]
        earlier = [("previous_response_id", _read(item, "previous_response_id")) for item in self._earlier]
        return earlier + [(f"input[{at}]", item) for at, item in enumerate(own)]

    async def keep(self, response: Fields) -> None:
        """If it cannot be kept, only a request that asked for that fails. Any other response says that it was not."""
        if self._wish is False:
            return
        turn = Turn(response["id"], self._before, self._input, list(map(encode_json, response["output"])))
        with store_errors("store"):
            try:
                await self._store.put(self._caller, Stored(encode_json(response), turn))
            except StoreError:
                if self._wish:
                    raise
                response["store"] = False

    async def _look_up(self, references: list[int]) -> None:
        places = {at: place_of(self._own[at].required("id", f"input[{at}]")) or ("", 0) for at in references}
        with store_errors("input"):
            outputs = await self._store.outputs(self._caller, list({id for id, _ in places.values()}))
        for at, (id, index) in places.items():
            if index >= len(output := outputs.get(id, [])):
                raise not_found(404, self._own[at].id or "", f"input[{at}].id", "item_not_found")
            self._referred[at] = output[index]
        self._take([self._referred[at] for at in references])

    def _take(self, items: list[bytes]) -> None:
        if (total := self._exchange.body_bytes + (size := sum(map(len, items)))) > MAX_BODY_BYTES:
            raise RequestError("input", f"makes {total} bytes with the stored items; the limit is {MAX_BODY_BYTES}")
        self._exchange.add_to_body(size)


def _read(item: bytes, field: str) -> Item:
    """A model may have nested a call's arguments more deeply than any request could."""
    try:
        return Item.model_validate_json(item)
    except ValidationError as error:
        raise RequestError(field, f"names a stored item that cannot be read: {error.errors()[0]['msg']}") from None


@contextmanager
def store_errors(field: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise HttpError(503, f"{field} needs the store of responses: {error}", field, "store_unavailable") from None


def not_found(status: int, id: str, field: str, code: str) -> HttpError:
    why = "it was not stored under this key, or was deleted, or gave way to newer ones"
    return HttpError(status, f"{field} {id[:80]!r} is not found: {why}", field, code)
