"""Times the router: a real one, with HTTP clients and a mock worker, and then its decisions in a large fleet."""

import socket
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
import uvloop

from baton.bench.client import open_session
from baton.bench.load.description import Lengths, Load
from baton.bench.load.generate import make_requests
from baton.bench.prompts import Dialect
from baton.bench.run import Run, fresh_salt
from baton.launch.frontend import run_frontend
from baton.launch.network import listen, url_of
from baton.launch.placeholder import Placeholder
from baton.launch.signals import StopSignal
from baton.launch.supervisor import Supervisor
from baton.launch.workers import Launch
from baton.plan.cost_fit import fit_linear
from baton.sim.cluster import Cluster
from baton.sim.layout import Layout, RouterCosts, Workers
from baton.sim.mock_worker import MockWorker
from disagg.logs import start_logging
from disagg.routing.record import Submission
from disagg.routing.state_folder import open_store
from disagg.sockets.folder import socket_folder
from engine.errors import LaunchError
from engine.limits import Limits
from engine.process.child import Child, stop
from engine.request import SamplingParams
from engine.settings import Settings

_TOKEN_IDS = range(200)
_JOIN_SECONDS = 60
_LARGE_FLEET = 128


class _Trial(NamedTuple):
    """Each stresses one cost."""

    requests: int
    concurrency: int
    input_tokens: int
    output_tokens: int
    step_seconds: float
    echoes: int = 0


_TRIALS = (
    _Trial(300, 16, 8, 1, 0.002),
    _Trial(100, 16, 4000, 1, 0.002),
    _Trial(8, 2, 8, 100, 0.003),
    _Trial(96, 96, 8, 100, 0.015),
    _Trial(8, 1, 8, 10, 0.015, echoes=250),
)


def time_router(folder: Path, scale: float, progress: Callable[[float], object]) -> RouterCosts:
    """`scale`, up to 1, shortens the trials. The costs are those of a busy router, which never has to wake up."""
    amounts, seconds = [], []
    with _mocked_router(folder) as (url, process, worker):
        for index, trial in enumerate(_TRIALS):
            requests = max(1, int(trial.requests * scale))
            prompt, reply = (Lengths(each, each) for each in (trial.input_tokens, trial.output_tokens))
            load = Load(requests=requests, concurrency=trial.concurrency, input_tokens=prompt, output_tokens=reply)
            worker.step_seconds, worker.echoes = trial.step_seconds, trial.echoes
            messages, before = worker.messages, sum(process.cpu_times()[:2])
            run = uvloop.run(_send(url, load))
            if run.details:
                raise LaunchError(f"the router that was being timed failed a request: {min(run.details.items())}")
            seconds.append(max(sum(process.cpu_times()[:2]) - before, 0.005))  # it counts hundredths
            bursts, echoes = sum(len(each.times) for each in run.results), trial.echoes * trial.output_tokens
            amounts.append(
                [requests, requests * trial.input_tokens, requests * echoes, bursts, worker.messages - messages]
            )
            progress((index + 1) / len(_TRIALS))
    per_request, per_prompt_token, per_message, per_burst, _per_waking = fit_linear(amounts, seconds)
    decisions = zip(_time_decisions(1), _time_decisions(1 + _LARGE_FLEET), strict=True)
    per_rank, per_prefill_worker = (max(0, large - small) / _LARGE_FLEET for small, large in decisions)
    return RouterCosts(per_request, per_rank, per_prompt_token, per_message, per_prefill_worker, per_burst)


async def _send(url: str, load: Load) -> Run:
    async with open_session(timeout=_JOIN_SECONDS) as session:
        run = Run(session, f"{url}/v1", Dialect(token_ids=_TOKEN_IDS), fresh_salt())
        await run.send(make_requests(load), load.concurrency)
        return run


@contextmanager
def _mocked_router(folder: Path) -> Iterator[tuple[str, psutil.Process, MockWorker]]:
    with ExitStack() as cleanup:
        sockets = cleanup.enter_context(socket_folder())
        endpoint, state = f"ipc://{sockets}/router", Path(sockets).as_uri()  # not the user's saved state
        settings = Settings.of(model_path=str(folder), router=endpoint, state_store=state)
        listener = cleanup.enter_context(listen("127.0.0.1", 0))
        router = Child("router", f"{__name__}:_be_the_router", settings, endpoint, sockets=[listener], folder=sockets)
        cleanup.callback(stop, [router])
        worker = MockWorker(settings, 0.01)
        thread = threading.Thread(target=worker.run)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(worker.stop)
        deadline = time.monotonic() + _JOIN_SECONDS
        while sum(each.commands for each in worker.routers.sessions) < 3:  # by the third heartbeat it is in service
            if router.has_ended() or time.monotonic() > deadline:
                problem = f"did not start: {router.cause}" if router.has_ended() else "does not answer"
                raise LaunchError(f"the router that was to be timed {problem}")
            time.sleep(0.02)
        yield url_of(listener), psutil.Process(router.pid), worker


def _be_the_router(settings: Settings, endpoint: str, listener: socket.socket) -> None:
    start_logging("error", "router")
    folder, state = Path(settings.model.model_path), open_store(settings.state, settings.model.model_path, 0)
    with redirect_stdout(None):
        launch = Launch(settings, folder, endpoint, state, Supervisor())
        uvloop.run(run_frontend(launch, Placeholder(listener), StopSignal()))


def _time_decisions(workers: int) -> tuple[float, float]:
    """Seconds to place a request, and to take a message, with so many workers of each role."""
    limits = Limits(context_length=2048, pages=128, page_size=16, rows=1, step_tokens=16)
    with Cluster(Layout((Workers("prefill", workers, limits), Workers("decode", workers, limits)))) as cluster:
        fleet, params = cluster.fleet, SamplingParams(max_new_tokens=1)
        placing = _median_cpu_seconds(lambda index: fleet.submit(Submission(str(index), [index] * 1024, params)))
        return placing, _median_cpu_seconds(lambda index: fleet.receive("", b"", 0.0))


def _median_cpu_seconds(action: Callable[[int], object]) -> float:
    indices = count()
    return median(
        timeit.repeat(lambda: action(next(indices)), timer=time.thread_time, number=1, repeat=2 * _LARGE_FLEET)
    )
