"""The limits on what a rank runs at once, and in which order."""

from unittest.mock import patch

from baton.cli import serve
from baton.sim.cluster import Cluster
from baton.sim.layout import Layout
from baton.sim.models import VOCAB
from engine.request import SamplingParams
from engine.settings import Settings
from tests.adapters import opened, plain_adapter, with_adapters
from tests.disagg.routing.bench import Bench
from tests.disagg.routing.test_priority import ONE_ROW, Clients, submit
from tests.engine.schedule.test_gathering import burst, rows, transfer_next
from tests.engines import generate, running
from tests.fleet import Fleet
from tests.limits.bodies import BRIEF
from tests.limits.case import TEXT, WORKS, Case, posting, reaching

ENGINE_MEBIBYTES = 384  # mostly the stacks of its threads, and slots that are never touched
_JOB = [5], SamplingParams(3)


def gpu_defaults():
    with patch("baton.options.gpus.count_gpus", return_value=1):
        return serve.parse(["--model-path", "m"], {})


def plans(engine, jobs):
    """Those of the steps that complete all the jobs."""
    with patch.object(engine.executor, "launch", wraps=engine.executor.launch) as launch:
        generate(engine, jobs)
    return [call.args[0] for call in launch.call_args_list]


def step_tokens(plan):
    return sum(work.length for work in plan.work)


def running_requests(rigs, limit):
    with running(rigs.tiny, max_total_tokens=None) as engine:
        return max(len(plan.work) for plan in plans(engine, [_JOB] * (limit + 1)))


def chunk(settings):
    def measure(rigs, limit):
        with running(rigs.model, chunked_prefill_size=settings().schedule.chunked_prefill_size) as engine:
            return max(map(step_tokens, plans(engine, [_JOB, ([6] * (2 * limit + 1), SamplingParams(1))])))

    return measure


def adapters_in_a_step(rigs, limit):
    with running(rigs.tiny) as engine:
        ids = [opened(engine, plain_adapter(rigs.tiny, rigs.folder / "slot", seed)) for seed in range(limit + 1)]
        return max(len(set(plan.adapters)) for plan in plans(engine, with_adapters([_JOB] * len(ids), ids)))


def local_prefill(rigs, limit):
    def attempt(fleet, size):
        fleet.generate(input_ids=[size] * size, sampling_params={"max_new_tokens": 1})
        fleet.wait_until(lambda: fleet.metric("baton_prefill_tokens_total") >= size)
        return "pages were sent" if fleet.metric("baton_kv_transfer_bytes_total") else WORKS

    with Fleet(rigs.tiny, "--threads", 1) as fleet:
        return attempt(fleet, limit - 1), attempt(fleet, limit)


def _served(*requests):
    """The order in which one row serves (id, priority) pairs that all wait. Of two in one place, the lower id wins."""
    settings = Settings.of(max_queued_requests=len(requests) + 1)
    with Cluster(Layout((ONE_ROW,), settings, vocab_size=VOCAB), checked=True) as cluster:
        clients = Clients(cluster)
        for id, priority in requests:
            clients.send(id, priority, SamplingParams(1))
        return clients.run(lambda: len(clients.ended) == len(requests))


def passed_by_urgent(_, limit):
    return _served(*((f"usual{at}", 0) for at in range(limit + 9)), ("urgent", -1))[::-1].index("urgent")


def passing_patient(_, limit):
    first = [(f"first{at}", 0) for at in range(9)]  # or it would find the row free
    return _served(*first, ("patient", 1), *((f"later{at}", 0) for at in range(limit + 9))).index("patient") - 9


def head_starts(priority):
    def measure(*_):
        (record,) = submit(Bench("a"), extreme=priority)
        return abs(record.request.arrival - record.number) / Settings().admission.priority_head_start

    return measure


def gathered(*_):
    scheduler, others = burst([128] * 17), -1
    while not rows(scheduler):
        transfer_next(scheduler)
        others += 1
    return others / 16


def bound(limit, shape, measure, mebibytes=ENGINE_MEBIBYTES):
    return Case(limit, shape, "own", reaching(measure), r"stops at #(\.0)?$", mebibytes)


def _extreme(shape, priority_of):
    return Case(
        _MOVES, shape, "mocked", posting(TEXT, lambda bits: BRIEF | {"priority": priority_of(bits)}), "400 .*prio"
    )


_MOVES = "None moves more than `# * H` places"
CASES = [
    bound("Most requests that a worker runs at once. Default: `#`", "one more", running_requests),
    bound("On a GPU the default is 2048. Default: `#`", "--chunked-prefill-size", chunk(Settings)),
    bound("`--chunked-prefill-size` (# on a GPU)", "computed on the CPU", chunk(gpu_defaults)),
    bound("`--max-loras-per-batch` (#) slots", "one more", adapters_in_a_step),
    Case("computes them itself. Default: `#`", "--local-prefill-tokens", "own", local_prefill, "were sent", 4096),
    bound("# ordinary requests before it", "simulated, with a longer queue", passed_by_urgent),
    bound("priority 1 is passed by at most #", "simulated, with a longer queue", passing_patient),
    bound(_MOVES, "the soonest", head_starts(-(2**63))),
    bound(_MOVES, "the latest", head_starts(2**63 - 1)),
    _extreme("no sooner is accepted", lambda bits: -(2**bits)),
    _extreme("no later is accepted", lambda bits: 2**bits - 1),
    bound("the first wait for up to # of the rest", "a burst", gathered),
]
