"""Keeps the fleet full of a batch's lines, and writes their rows in order."""

import asyncio
import sys
from datetime import UTC, datetime
from itertools import islice

from msgspec.structs import replace
from tqdm import tqdm

from baton.batch.answer import Answerer
from baton.batch.input_file import InputFile
from baton.batch.output_file import OutputFile, Terms
from baton.launch.workers import Launch
from disagg.routing.fleet import Unavailable
from engine.errors import LaunchError
from engine.identity import digest_of
from engine.weights.files import tokenizer_digest
from server.service import Service

_LOG_SECONDS = 10.0  # between two drawings of the bar in a log
_MOST_BYTES = 64 << 20  # in open lines, and in rows that wait for an earlier one


async def run_job(lines: InputFile, rows: OutputFile, service: Service, launch: Launch) -> None:
    terms = rows.begin(_model_digest(service, launch), _terms_found(service))
    membership = service.fleet.membership
    membership.context_length, membership.context_is_fixed = min(service.context_length, terms.context_length), True
    settings, answerer = service.settings, Answerer(service, lines, terms)
    running = settings.schedule.max_running_requests * settings.fleet.decode_workers * settings.parallel.dp_size
    places = min(2 * running, settings.admission.max_queued_requests)
    waiting: dict[int, bytes] = {}
    held, changed = 0, asyncio.Event()

    async def answer(index: int, line: bytes) -> None:
        nonlocal held, places
        row = waiting[index] = rows.row(index, await answerer.answer(line, index, rows.name_of(index)))
        held, places = held + len(row) - len(line), places + 1
        while rows.count in waiting:
            rows.append(row := waiting.pop(rows.count))
            held -= len(row)
        bar.update()
        changed.set()

    seconds = 0.1 if sys.stderr.isatty() else _LOG_SECONDS
    with tqdm(desc="Generating", total=lines.count, initial=rows.count, unit=" lines", mininterval=seconds) as bar:
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, line in islice(enumerate(lines), rows.count, None):
                    while not places or held > _MOST_BYTES:
                        changed.clear()
                        await changed.wait()
                    held, places = held + len(line), places - 1
                    tasks.create_task(answer(index, line))
        except* (Unavailable, LaunchError) as errors:
            raise LaunchError(str(errors.exceptions[0])) from None


def _terms_found(service: Service) -> Terms:
    template = service.model.template
    asks_date = template and any("strftime_now" in source for source in template.sources)
    return Terms(service.context_length, f"{datetime.now(UTC):%Y%m%d}" if asks_date else "0")


def _model_digest(service: Service, launch: Launch) -> str:
    """Of all that decides a reply besides its request. Workers, pages and drafters do not, and may change."""
    model, identity, given = service.model, service.fleet.membership.identity, service.settings.model
    assert identity
    return digest_of(
        replace(identity, page_size=0, drafter="").digest,
        tokenizer_digest(launch.folder),
        (model.name, model.template and model.template.sources, model.chat_defaults, model.eos_ids),
        (given.context_length, given.tool_call_parser, given.reasoning_parser),
        *sorted(service.adapters.items()),
    )[:16]
