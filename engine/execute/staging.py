"""One step's host buffers: its plan on the way in, its samples on the way out. Two sets take turns."""

from itertools import accumulate

import torch

from engine.cache.future_map import FutureMap
from engine.cache.workspace import Workspace
from engine.device.buffers import INT, Samples, Span, TokenPool
from engine.device.memory import lazy_zeros
from engine.execute.details import DetailCopy
from engine.request import Token
from engine.schedule.plan import Outcome, Plan


class MissedPublish(RuntimeError):
    """A step read a length that no earlier step had published."""


class Staging:
    def __init__(self, space: Workspace, futures: FutureMap) -> None:
        self._space, stream = space, space.device.forward_stream
        self._pool = TokenPool(lazy_zeros, space.limits.pooled_ranks, space.limits.step_tokens)
        self._samples = samples = Samples(lazy_zeros, space.limits.outputs)
        span_count, spans = torch.zeros(1, dtype=INT), torch.zeros(space.limits.spans, len(Span), dtype=INT)
        counts, missed = torch.zeros(space.limits.spans, 2, dtype=INT), torch.zeros(1, dtype=INT)
        # Made once, so that a plain step calls nothing in torch: its code has left the cache since the last step.
        self._span_count, self._spans = span_count.numpy(), spans.numpy()
        self._counts, self._missed = counts.numpy(), missed.numpy()
        self._ids, self._logprobs = samples.ids.numpy(), samples.logprobs.numpy()
        self._upload_spans = stream.prepare_copies(
            [(space.batch.spans.count, span_count), (space.batch.spans.table, spans)]
        )
        self._download_samples = stream.prepare_copies(
            [
                (counts, futures.counts),
                (missed, futures.slots.missed),
                (samples.ids, space.samples.ids),
                (samples.logprobs, space.samples.logprobs),
            ]
        )

    def upload(self, plan: Plan) -> None:
        self._span_count[0] = len(plan.work)
        for index, work in enumerate(plan.work):
            start = work.start or 0
            self._spans[index, : Span.OFFSET] = (
                work.row,
                start,
                start + work.length,
                work.outputs,
                work.samples,
                work.start is None,
                plan.lags[index] if plan.lags else 0,
            )
        self._upload_spans()
        if self._space.limits.pooled_ranks > 1:
            self._upload_pool(list(accumulate(plan.rank_tokens, initial=0)))

    def _upload_pool(self, edges: list[int]) -> None:
        pool, stream = self._space.token_pool, self._space.device.forward_stream
        first = edges[self._space.limits.pooled_rank]
        self._pool.edges.numpy()[:] = edges
        torch.arange(first, first + len(pool.own_rows), out=self._pool.own_rows)
        stream.copy(pool.edges, self._pool.edges)
        stream.copy(pool.own_rows, self._pool.own_rows)

    def download(self, plan: Plan) -> None:
        samples, stream = self._space.samples, self._space.device.forward_stream
        self._download_samples()
        if any(work.top_logprobs and work.outputs for work in plan.work):
            outputs = sum(work.outputs for work in plan.work)
            stream.copy(self._samples.top_ids[:outputs], samples.top_ids[:outputs])
            stream.copy(self._samples.top_logprobs[:outputs], samples.top_logprobs[:outputs])

    def outcomes(self, plan: Plan, details: DetailCopy | None) -> list[Outcome]:
        """Valid from the step's `publish_ready` until this set's next turn."""
        if missed := int(self._missed[0]):
            raise MissedPublish(f"{missed} row(s) resolved a length that was never published")
        counts = self._counts[: len(plan.work)].tolist()
        total = sum(outputs for outputs, _ in counts)
        ids, logprobs = self._ids[:total].tolist(), self._logprobs[:total].tolist()
        outcomes, first = [], 0
        for work, (outputs, new_tokens) in zip(plan.work, counts, strict=True):
            used = new_tokens if work.start is None else outputs
            tokens = [Token(ids[i], logprobs[i], self._top(i, work.top_logprobs)) for i in range(first, first + used)]
            scored = used - new_tokens
            if details and work.row in details.asking:
                tokens = [details.added_to(each, work.row, first + i, i >= scored) for i, each in enumerate(tokens)]
            outcomes.append(Outcome(tokens[scored:], tokens[:scored], outputs - 1 if work.start is None else 0))
            first += outputs
        return outcomes

    def _top(self, output: int, count: int) -> tuple[tuple[int, float], ...]:
        if not count:
            return ()
        ids, logprobs = self._samples.top_ids.numpy(), self._samples.top_logprobs.numpy()
        return tuple(zip(ids[output, :count].tolist(), logprobs[output, :count].tolist(), strict=True))
