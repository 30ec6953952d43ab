"""`return_routed_experts`: how a route asks for each token's experts, and the forms in which trainers read them."""

from base64 import b64encode
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from engine.errors import RequestError
from engine.parts.routing_layout import RoutingLayout
from server.generation.choice import Choice
from server.generation.sampling import TokenizedRequest
from server.model import ServedModel


def with_experts(reqs: list[TokenizedRequest], model: ServedModel, start: int | None) -> list[TokenizedRequest]:
    """The same requests, asking from that position of their prompts. -1 is the last."""
    if not model.routing:
        raise RequestError("return_routed_experts", f"needs a mixture of experts, and {model.name} is a dense model")
    return [
        replace(
            req, params=structs.replace(req.params, experts_from=len(req.prompt) - 1 if start == -1 else start or 0)
        )
        for req in reqs
    ]


def as_int32(choice: Choice, layout: RoutingLayout | None) -> dict[str, Any]:
    """SGLang's fields. slime reads the start from here too."""
    if not (found := _rows(choice, layout)):
        return {}
    start, rows = found
    return {"routed_experts": b64encode(rows.astype("<i4").data).decode(), "routed_experts_start_len": start}


def as_array(choice: Choice, layout: RoutingLayout | None) -> dict[str, Any]:
    """prime-rl's and SkyRL's field. The one looks for `data` first, and the other demands the narrowest dtype."""
    if not (found := _rows(choice, layout)):
        return {}
    start, rows = found
    rows = rows.astype("u1" if rows.max(initial=0) < 256 else "<i2")
    array = {"data": b64encode(rows.data).decode(), "shape": rows.shape, "dtype": rows.dtype.name, "start": start}
    return {"routed_experts": array}


def _rows(choice: Choice, layout: RoutingLayout | None) -> tuple[int, np.ndarray] | None:
    """Once a choice has ended, unless it was aborted before its first token: the first position, and the rows."""
    req, start = choice.req, choice.req.params.experts_from
    if start is None or not (layout and choice.finish) or (choice.finish.reason == "abort" and not choice.tokens):
        return None
    start = req.length - 1 if req.resumed else start
    # The record may have gone on past a stop string.
    return start, layout.unpack(choice.record.experts, max(0, req.length + len(choice.tokens) - 1 - start))
