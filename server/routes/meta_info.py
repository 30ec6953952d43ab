"""SGLang's `meta_info`, which /generate always returns and chat returns on request."""

from itertools import pairwise
from typing import Any

from engine.request import Token
from server.generation.choice import Choice
from server.text.tokenizer import Tokenizer


def meta_info(choice: Choice) -> dict[str, Any]:
    stats, count = choice.record.stats, len(choice.tokens)
    versions = version_spans(choice.record.versions, count)
    return {
        "id": choice.req.id,
        "finish_reason": _finish_reason(choice),
        "prompt_tokens": len(choice.req.prompt),
        "completion_tokens": count,
        "cached_tokens": choice.cached_tokens,
        "e2e_latency": choice.elapsed,
        "seed": choice.req.params.seed,
        "weight_version": versions[-1]["version"] if versions else choice.scored_by or choice.ended_under,
        "weight_versions": versions,
        "input_weight_version": choice.scored_by,
        "num_retractions": stats.retractions,
        "num_failovers": choice.record.failovers,
        "spec_verify_ct": stats.verify_steps,
        "spec_accept_length": count / stats.verify_steps if stats.verify_steps else 0.0,
        "spec_accept_token_num": stats.accepted_tokens,
        "spec_draft_token_num": stats.drafted_tokens,
    }


def output_logprobs(tokens: list[Token], labels: Tokenizer | None) -> dict[str, list[Any]]:
    """Rows of [logprob, id, text]. The text is null unless there is a tokenizer to give the `labels`."""
    return {
        "output_token_logprobs": [_row(token.id, token.logprob, labels) for token in tokens],
        "output_top_logprobs": _top_rows(tokens, labels),
    }


def input_logprobs(choice: Choice, start: int, labels: Tokenizer | None) -> dict[str, list[Any]]:
    """Rows for the prompt from position `start`. As in SGLang, the first has no logprob wherever it lies."""
    prompt, params, scores = choice.req.prompt, choice.req.params, choice.scores
    first = [_row(id, None, labels) for id in prompt[start : start + 1]] if start >= 0 else []
    rows: dict[str, list[Any]] = {
        "input_token_logprobs": [*first, *(_row(token.id, token.logprob, labels) for token in scores)],
        "input_top_logprobs": [None, *_top_rows(scores, labels)] if first and params.top_logprobs else [],
    }
    if params.probe_ids:
        rows["input_token_ids_logprobs"] = [None, *probe_rows(scores, params.probe_ids, labels)] if first else []
    return rows


def probe_rows(tokens: list[Token], ids: tuple[int, ...], labels: Tokenizer | None) -> list[Any]:
    """For each of `tokens`, a row for each of `ids` in its place."""
    texts = [labels.token_text(id) if labels else None for id in ids]
    return [list(zip(memoryview(token.probes).cast("f"), ids, texts, strict=True)) for token in tokens]


def _row(id: int, logprob: float | None, labels: Tokenizer | None) -> tuple[float | None, int, str | None]:
    return logprob, id, labels.token_text(id) if labels else None


def _top_rows(tokens: list[Token], labels: Tokenizer | None) -> list[Any]:
    return [[_row(id, logprob, labels) for id, logprob in token.top] for token in tokens if token.top]


def version_spans(starts: list[tuple[str, int]], count: int) -> list[dict[str, Any]]:
    """The record may have more than `count` tokens: those past a stop string, or not yet read."""
    kept = [(version, start) for version, start in starts if start < count]
    return [
        {"version": version, "start": start, "end": end}
        for (version, start), (_, end) in pairwise([*kept, ("", count)])
    ]


def _finish_reason(choice: Choice) -> dict[str, Any] | None:
    if choice.finish is None:
        return None
    if choice.finish.reason == "stop":
        return {"type": "stop", "matched": choice.matched}
    if choice.finish.reason == "length":
        return {"type": "length", "length": len(choice.req.resumed) + len(choice.tokens)}
    return {"type": "abort", "message": choice.finish.message}
