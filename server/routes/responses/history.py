"""What a request takes from the store, and what it leaves there."""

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
from server.store import Store, Stored, Turn


class History:
    """What it takes counts as part of the request's body. It only looks things up until `items`."""

    def __init__(self, store: Store, exchange: Exchange, body: ResponsesRequest) -> None:
        self._store, self._caller = store, exchange.caller
        self._is_kept, self._own = body.store is not False, body.items
        self._input: list[bytes] = []
        self._before = None
        if id := body.previous_response_id:
            if not (stored := store.get(self._caller, id)):
                raise not_found(400, id, "previous_response_id", "previous_response_not_found")
            self._before = stored.turn
        self._earlier = self._before.conversation() if self._before else []
        references = ((at, item) for at, item in enumerate(self._own) if item.kind == "item_reference")
        self._referred = {at: self._find(item, f"input[{at}]") for at, item in references}
        size = sum(map(len, (*self._earlier, *self._referred.values())))
        if (total := exchange.body_bytes + size) > MAX_BODY_BYTES:
            raise RequestError("input", f"makes {total} bytes with the stored items; the limit is {MAX_BODY_BYTES}")
        if (count := len(self._earlier) + len(self._own)) > MAX_MESSAGES:
            raise RequestError("input", f"has {count} items with the earlier ones; the limit is {MAX_MESSAGES}")
        exchange.add_to_body(size)

    def items(self) -> list[tuple[str, Item]]:
        """The whole conversation's, each with the field to blame for it."""
        check_counts(b",".join((*self._earlier, *self._referred.values())), "the stored conversation")
        own = list(self._own)
        for at, item in self._referred.items():
            own[at] = Item.model_validate_json(item)
        if self._is_kept:
            self._input = [encode_json(item.model_dump(exclude_none=True)) for item in own]
        earlier = [("previous_response_id", Item.model_validate_json(item)) for item in self._earlier]
        return earlier + [(f"input[{at}]", item) for at, item in enumerate(own)]

    async def keep(self, response: Fields) -> None:
        if self._is_kept:
            turn = Turn(self._before, self._input, list(map(encode_json, response["output"])))
            self._store.delete(self._caller, response["id"])  # a resumed stream may have ended here before
            self._store.put(self._caller, response["id"], Stored(encode_json(response), turn))

    def _find(self, item: Item, place: str) -> bytes:
        id, index = place_of(item.required("id", place)) or ("", 0)
        if (stored := self._store.get(self._caller, id)) and index < len(stored.turn.output):
            return stored.turn.output[index]
        raise not_found(404, item.id or "", f"{place}.id", "item_not_found")


def not_found(status: int, id: str, field: str, code: str) -> HttpError:
    why = "it was not stored under this key, or was deleted, or gave way to newer ones"
    return HttpError(status, f"{field} {id[:80]!r} is not found: {why}", field, code)
