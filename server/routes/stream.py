"""Sends a generation as server-sent events, from its start or from after the last event that the client has.

To resume, it generates and words the reply again, and drops what the client has. It sends the rest only if the digest
of what it dropped is the one in that event's id.
"""

import asyncio
from collections.abc import Collection
from functools import partial

from starlette.types import Send

from engine.errors import RequestError
from engine.identity import digest_of
from server.errors import GenerationFailed
from server.generation.generation import Generation
from server.generation.progress import Digest, Group, groups_of
from server.http.responses import HttpError, refusal_of
from server.routes.event_ids import ABORTED, CLOSING, HEADER, IDENTITY_BYTES, OPENING, EventId, IdWriter
from server.routes.format import COMMENT, Format
from server.routes.origin import Origin
from server.service import Service

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_LARGE_EVENT_BYTES = 1 << 20
_LARGE_EVENT_RATE = 64 << 20  # bytes a second, for all of a reply's choices
_HEARTBEAT_SECONDS = 15
_REPLAY_HEARTBEAT_SECONDS = 1  # a client that reconnects is likely to be quick to do so again
_DIGEST_MASK = (1 << 64) - 1
_MOST_EVENTS = 1 << 31  # half of what an id can count


class EventStream:
    def __init__(
        self, service: Service, generation: Generation, format: Format, origin: Origin, fingerprint: int, send: Send
    ) -> None:
        """For a generation that workers have accepted. `send` is for the body."""
        self._service, self._generation, self._format, self._send = service, generation, format, send
        self._groups, self._digest = groups_of(generation.choices), Digest(len(generation.choices))
        self._adapters = {each.req.adapter: each.record.request.params.adapter for each in generation.choices}
        identity = _identity(service, self._adapters)
        self._ids = IdWriter(origin.nonce, origin.created, identity, fingerprint, len(self._groups))
        self._shows_ids = not service.settings.http.disable_event_ids
        self._goal = origin.resumes  # until the replay has got there
        self._is_in_goals_burst = False
        if goal := self._goal:
            self._check(goal)
            for group, level, cached in zip(self._groups, goal.levels, goal.cached, strict=True):
                if level:  # the replay finds the whole prompt cached
                    group.choices[0].pinned_cached_tokens = cached
        # An event that is no part of the reply repeats it, so that the client can still go on from there.
        self._last_id = goal.line if goal else self._ids.line(0)

    async def run(self, send: Send) -> None:
        """`send` is for the start and the end of the response."""
        format, choices = self._format, self._generation.choices
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        beating = asyncio.create_task(self._beat()) if format.heartbeat or self._goal else None
        try:
            self._begin(OPENING)
            if opening := self._unseen(format.frames(format.opening_events(choices)), 0):
                await self._send_body(opening)
            self._leave_burst()
            await self._send_deltas()
            if self._goal and not (self._goal.burst == CLOSING and all(choice.finish for choice in choices)):
                raise self._divergence(self._goal)
            self._begin(CLOSING)
            if not self._goal:
                await format.conclude()
            ending = self._unseen([*format.frames(format.closing_events(choices)), *format.trailer], self._digest.value)
            self._leave_burst()
        except (RequestError, GenerationFailed, HttpError) as error:
            self._generation.close()  # now, since the client may be slow to take the last event
            ending = self._failure(refusal_of(error))
        finally:
            if beating:
                beating.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _send_deltas(self) -> None:
        groups, width = self._groups, len(self._groups[0].choices)
        async for choice in self._generation.news():
            group = groups[choice.index // width]
            if self._goal:
                if choice.ending and choice.ending.reason == "abort":
                    raise GenerationFailed(f"the request was aborted before it had caught up with {HEADER}")
                await self._replay(group, self._goal)
            elif (level := group.reach()) > group.level:
                await self._rise(group, level)

    async def _rise(self, group: Group, level: int) -> None:
        format, digest, ids = self._format, self._digest, self._ids
        if not group.level:
            ids.note_cached(group.index, group.choices[0].cached_tokens)
        ids.begin(group.index, level)
        group.level = level
        for choice in group.choices:
            if choice.finish is not None:
                continue
            delta, before = choice.advance(level), digest.value
            digest.add(delta)
            if not delta.start and (choice.scores or format.echoes):  # only a prompt's rows are many
                frames = await self._service.model.offload(format.size(delta), partial(format.framed, delta))
            else:
                frames = format.framed(delta)
            if choice.finish is not None and choice.finish.reason == "abort":
                ids.is_aborted = True
            # An id may lie inside a delta, so a replay must also begin that at the same place and cut it up alike.
            if body := self._unseen(frames, (digest.value + 2 * before + len(frames)) & _DIGEST_MASK):
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
            # A cumulative event repeats the whole reply. With one for each step, a long one would take the loop.
            if frames and len(frames[0]) > _LARGE_EVENT_BYTES and choice.finish is None:
                await asyncio.sleep(len(frames[0]) / _LARGE_EVENT_RATE)

    def _unseen(self, frames: list[bytes], digest: int) -> bytes:
        """Those of a burst's next frames that the client lacks, with their ids."""
        ids, parts = self._ids, []
        for frame in self._past(self._goal, frames, digest) if self._goal else frames:
            ids.count += 1
            self._last_id = id = ids.line(digest)
            parts.append(id + frame if self._shows_ids else frame)
        return b"".join(parts)

    def _failure(self, error: HttpError) -> bytes:
        format, goal = self._format, self._goal
        if goal:
            format.renumber(goal.earlier + goal.count)
            format.disown()
        frames = *format.frames(format.failure_events(error)), *format.trailer
        return b"".join(self._last_id * self._shows_ids + frame for frame in frames)

    async def _beat(self) -> None:
        heartbeat = self._format.heartbeat
        while self._goal:
            await asyncio.sleep(_REPLAY_HEARTBEAT_SECONDS)
            await self._send_body(COMMENT)
        while heartbeat:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await self._send_body(self._last_id * (self._shows_ids and heartbeat != COMMENT) + heartbeat)

    async def _send_body(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    # Replaying

    def _check(self, goal: EventId) -> None:
        """Its check is no secret, so a client can write one that passes that."""
        firsts = [group.choices[0].req for group in self._groups]
        fits = (
            len(goal.levels) == len(firsts)
            and goal.earlier < _MOST_EVENTS
            and (
                goal.burst in (OPENING, CLOSING) or (goal.burst < len(firsts) and goal.start < goal.levels[goal.burst])
            )
        )
        if not fits or any(cached > req.length for cached, req in zip(goal.cached, firsts, strict=True)):
            raise _foreign()

    async def _replay(self, group: Group, goal: EventId) -> None:
        """Bring each group to where it was before the goal's burst, and then make that burst as it was."""
        starts = [goal.start if index == goal.burst else level for index, level in enumerate(goal.levels)]
        if (level := min(group.reach(), starts[group.index])) > group.level:
            await self._rise(group, level)
        if starts != [each.level for each in self._groups]:
            return
        if goal.burst == CLOSING:
            if any(choice.finish is None for choice in self._generation.choices):
                raise self._divergence(goal)
        elif (group := self._groups[goal.burst]).reach() >= goal.levels[goal.burst]:
            self._enter_burst(goal)
            await self._rise(group, goal.levels[goal.burst])
            self._leave_burst()
            for each in self._groups:  # they have run ahead meanwhile
                if (level := each.reach()) > each.level:
                    await self._rise(each, level)

    def _begin(self, burst: int) -> None:
        if self._goal and self._goal.burst == burst:
            self._enter_burst(self._goal)
        self._ids.begin(burst)

    def _enter_burst(self, goal: EventId) -> None:
        self._is_in_goals_burst = True
        self._ids.earlier, self._ids.count = goal.earlier, 0
        self._format.renumber(goal.earlier)

    def _leave_burst(self) -> None:
        if self._goal and self._is_in_goals_burst:  # it had fewer events than the client has seen
            raise self._divergence(self._goal)

    def _past(self, goal: EventId, frames: list[bytes], digest: int) -> list[bytes]:
        if not self._is_in_goals_burst:
            return []
        seen = min(len(frames), goal.count - self._ids.count)
        self._ids.count += seen
        if self._ids.count == goal.count:
            if digest != goal.digest or goal.identity != _identity(self._service, self._adapters):
                raise self._divergence(goal)
            self._goal = None
            self._service.metrics.resumed_streams += 1
        return frames[seen:]

    def _divergence(self, goal: EventId) -> HttpError:
        if goal.identity != _identity(self._service, self._adapters):
            return _other_weights()
        problem = "is of a reply that came out otherwise this time, as it does if the weights changed during it"
        return _cannot_resume(problem, "reply_changed")


def check_resumable(service: Service, last: EventId, fingerprint: int, adapters: Collection[str]) -> None:
    """As far as is known without generating. Raises HttpError."""
    if not last.belongs_to(fingerprint):
        raise _foreign()
    if last.burst == ABORTED:
        raise _cannot_resume("is of a stream that had been aborted", "stream_aborted")
    identity = _identity(service, {name: service.adapter_id(name, "lora_path") for name in adapters})
    if identity and identity != last.identity:
        raise _other_weights()


def _identity(service: Service, adapters: dict[str, str]) -> bytes:
    """Of what computes replies now, with these contents of adapters. Empty until a worker has joined."""
    identity, weights = service.fleet.membership.identity, service.fleet.control.state.weights
    if identity is None:
        return b""
    digest = (identity.updated(weights.digest) if weights.file else identity).digest
    return bytes.fromhex(digest_of(digest, sorted(adapters.items())) if any(adapters) else digest)[:IDENTITY_BYTES]


def _foreign() -> HttpError:
    problem = "does not belong to this request, or is damaged: repeat the request as it was, with the id as it came"
    return HttpError(400, f"{HEADER} {problem}", HEADER)


def _other_weights() -> HttpError:
    return _cannot_resume("is of a reply from other weights, or other numerics, than are served now", "weights_changed")


def _cannot_resume(problem: str, code: str) -> HttpError:
    return HttpError(409, f"{HEADER} {problem}; send the request without it to start again", HEADER, code)
