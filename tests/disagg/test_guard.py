"""The combination that deadlocks engines: disaggregated, EAGLE, a grammar, and two DP-attention ranks."""

import json
import os
import random
import re
import signal
from contextlib import ExitStack, contextmanager

import pytest
from msgspec.structs import replace

from engine.request import Grammar, SamplingParams
from tests.checkpoints import EOS
from tests.disagg.planted import DOOMED, planted
from tests.engines import replies_of
from tests.fleet import Fleet
from tests.heads import drafter_settings
from tests.served import ALL_REMOTE, as_flags, assert_all_pages_come_back, assert_same_bits, body

PATTERN = "([a-c]{2}[0-9]{2};){12}"
GRAMMARS = [  # one for each library
    Grammar("regex", PATTERN, (EOS,)),
    Grammar("ebnf", 'root ::= ([a-c]{2} [0-9]{2} ";"){12}', (EOS,)),
]


def plain(seed):
    return random.Random(seed).choices(range(200), k=40), SamplingParams(90, seed=seed)


def constrained(seed, first_token=1):
    params = SamplingParams(90, seed=seed, stop_token_ids=(EOS,), grammar=GRAMMARS[seed % 3 == 0])
    return [first_token, *plain(seed)[0]], params


@contextmanager
def production(target, folder, faults, *flags):
    drafter = as_flags({**drafter_settings("EAGLE", folder), "speculative_num_steps": 2})
    env = planted(faults)
    with Fleet(target, *ALL_REMOTE, *drafter, "--dp-size", 2, "--enable-dp-attention", *flags, env=env) as fleet:
        yield fleet


class Streams(ExitStack):
    """Each request is accepted before the next is sent, so they go to the two ranks in turn."""

    def __init__(self, fleet, jobs):
        super().__init__()
        url = f"{fleet.url}/generate"
        self.responses = [
            self.enter_context(fleet.http.stream("POST", url, json={**body(*job), "stream": True})) for job in jobs
        ]
        self.events = [
            (json.loads(line[6:]) for line in each.iter_lines() if line.startswith("data: {"))
            for each in self.responses
        ]

    def last_events(self):
        return [list(events)[-1] for events in self.events]


def guard_syncs(fleet):
    assert_all_pages_come_back(fleet)
    return [fleet.metric("baton_guard_syncs_total", rank=rank) for rank in "01"]


@pytest.mark.slow
def test_every_rank_runs_the_same_collectives_whatever_happens_to_requests(target, tmp_path):
    def assert_exact(events, jobs):
        assert_same_bits([event["meta_info"] for event in events], replies_of(target, jobs))
        for event, (_, params) in zip(events, jobs, strict=True):
            assert not params.grammar or re.fullmatch(PATTERN, event["text"])

    def run(*jobs):
        with Streams(fleet, jobs) as streams:
            return streams.last_events()

    def assert_guard_rose_equally(before):
        return fleet.wait_until(lambda: (now := guard_syncs(fleet))[0] == now[1] > before and now[0])

    with production(target, tmp_path, "matcher", "--log-level", "debug") as fleet:
        assert_exact(run(plain(0)), [plain(0)])
        assert guard_syncs(fleet) == [0, 0]

        assert_exact(run(constrained(1)), [constrained(1)])  # the other rank is idle
        syncs = assert_guard_rose_equally(0)

        jobs = [(plain(2)[0], SamplingParams(450)), constrained(3)]  # a grammar on one rank only, and both at work
        with Streams(fleet, jobs) as streams:
            next(streams.events[1])
            assert max(each["running"] for each in fleet.workers()) == 1
            assert_exact(streams.last_events(), jobs)
        assert_guard_rose_equally(syncs)

        for jobs in (
            [plain(4), constrained(5, DOOMED)],
            [constrained(6), constrained(7, DOOMED), plain(8), constrained(9)],
        ):
            events = run(*jobs)
            assert "planted fault" in events.pop(1)["error"]["message"]
            assert_exact(events, jobs[:1] + jobs[2:])

        rng = random.Random(0)
        for round in range(4):
            jobs = [rng.choice((plain, constrained))(10 + 6 * round + index) for index in range(6)]
            with Streams(fleet, jobs) as streams:
                for victim in sorted(rng.sample(range(6), 3), reverse=True):
                    for _ in range(rng.randrange(12)):
                        next(streams.events[victim], None)
                    streams.responses[victim].close()
                    del streams.events[victim], jobs[victim]
                assert_exact(streams.last_events(), jobs)
        assert_guard_rose_equally(syncs)
        assert fleet.metric("baton_failovers_total") == 0
        assert 0 < fleet.metric("baton_spec_accepted_tokens_total") < fleet.metric("baton_spec_draft_tokens_total")
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0

        def collectives(lane):
            log = fleet.log()
            return [re.findall(rf"rank {rank}: {lane} (.*)\n", log) for rank in "01"]

        for lane in ("forward", "host"):
            first, _ = fleet.wait_until(lambda lane=lane: (both := collectives(lane))[0] == both[1] and both)
            assert len(first) > 200


@pytest.mark.slow
def test_both_libraries_go_on_exactly_in_a_new_worker(target, tmp_path):
    jobs = [constrained(3), constrained(1)]
    jobs = [(prompt, replace(params, max_new_tokens=20)) for prompt, params in jobs]
    # Slow masks keep the replies open until the worker dies. EBNF goes first, since it is the slower to start.
    with production(target, tmp_path, "slow-masks") as fleet, Streams(fleet, jobs) as streams:
        assert all(next(events) for events in streams.events)
        os.kill(next(each["pid"] for each in fleet.workers() if each["role"] == "decode"), signal.SIGKILL)
        infos = [event["meta_info"] for event in streams.last_events()]
    assert_same_bits(infos, replies_of(target, jobs))
    assert all(info["num_failovers"] for info in infos)


@pytest.mark.slow
def test_without_the_guard_constrained_output_breaks(target, tmp_path):
    with production(target, tmp_path, "no-guard") as fleet, Streams(fleet, [constrained(1)]) as streams:
        (event,) = streams.last_events()
    assert "error" in event or not re.fullmatch(PATTERN, event["text"])


@pytest.mark.timeout(120)
@pytest.mark.slow
def test_a_rank_that_skips_its_forward_trips_the_deadline(target, tmp_path):
    long = plain(0)[0], SamplingParams(450)
    with production(target, tmp_path, "matcher skip-forward", "--worker-timeout", 2) as fleet:
        with Streams(fleet, [constrained(1)]) as warm_up:  # so that the next does not wait for a compiler to start
            warm_up.last_events()
        with Streams(fleet, [constrained(1, DOOMED), long]):
            fleet.wait_until(lambda: "missed the deadline of 2 s" in fleet.log(), 60)
            assert fleet.get("/health").status_code == 200


@pytest.mark.slow
def test_a_rank_that_is_slow_but_advances_is_waited_for(target, tmp_path):
    """Requests go to the ranks in turn, so one builds masks for twice the timeout while the other waits for it."""
    prompt, params = constrained(1)
    slow, bystander = body(prompt, replace(params, max_new_tokens=1)), body(prompt, SamplingParams(200))
    batch = {"input_ids": [prompt] * 12, "sampling_params": [slow["sampling_params"], bystander["sampling_params"]] * 6}
    with production(target, tmp_path, "slow-masks", "--worker-timeout", 1) as fleet:
        assert [reply["meta_info"]["completion_tokens"] for reply in fleet.generate(**batch)] == [1, 200] * 6
        assert fleet.metric("baton_failovers_total") == 0
