"""Continuing a reply from the tokens that it had already emitted."""

from dataclasses import replace

from msgspec import structs

from engine.errors import RequestError
from server.generation.sampling import TokenizedRequest
from server.model import ServedModel
from server.text.detokenizer import Detokenizer

FIELD = "resume_ids"


def resumed(req: TokenizedRequest, ids: list[int], model: ServedModel, context_length: int) -> TokenizedRequest:
    """The request that goes on after `ids`. Raises RequestError unless `req` could have emitted them and no more.

    It reads every id, so it belongs off the event loop. Whoever has the ids has the text that they made final.
    """
    if not ids:
        return req
    params, vocab_size = req.params, model.config.vocab_size
    if params.score_from is not None:
        raise RequestError(FIELD, "cannot go with logprob_start_len: a prompt is scored before its first output token")
    if params.max_new_tokens is not None and len(ids) > params.max_new_tokens:
        raise RequestError(
            FIELD, f"has {len(ids)} tokens, but max_new_tokens is {params.max_new_tokens}, them included"
        )
    if len(req.prompt) + len(ids) > context_length:
        raise RequestError(FIELD, f"and the prompt together pass the context length of {context_length}")
    detokenizer, stop_ids = Detokenizer(model.tokenizer, req.text, req.prompt), set(params.stop_token_ids)
    for count, id in enumerate(ids, 1):
        if not 0 <= id < vocab_size:
            raise RequestError(FIELD, f"has token id {id}, outside the vocabulary (0 to {vocab_size - 1})")
        detokenizer.push(id)
        if count < len(ids) and (id in stop_ids or detokenizer.matched):
            stop = f"string {detokenizer.matched[:64]!r}" if detokenizer.matched else f"token {id}"
            raise RequestError(FIELD, f"goes on past the stop {stop}, which ends the reply after {count} tokens")
    if detokenizer.matched:  # the router knows no stop strings
        params = structs.replace(params, max_new_tokens=len(ids))
    return replace(req, params=params, resumed=tuple(ids), detokenizer=detokenizer)
