"""Schedulers, receivers and senders together, on a network that delays, loses and repeats messages."""

import random
import sys
from collections import Counter, deque
from dataclasses import replace

import pytest

from baton.sim.fabric import Agents, SimulatedFabric
from baton.sim.faults.stage import with_rolling_pages
from baton.sim.models import VOCAB, Violation
from disagg import wire
from disagg.transfer import messages, receiver, sender
from disagg.transfer.offers import Offers
from disagg.transfer.receiver import KvReceiver
from disagg.transfer.sender import KvSender
from engine.limits import Limits
from engine.request import Request, SamplingParams
from tests.engines import Reply
from tests.simulated import expected_reply, simulated_engine

CONTEXT, TIMEOUT, TICK = 60, 3.0, 0.05


class Site:
    """One decode worker and its prefill workers, advanced by hand."""

    def __init__(self, limits, prefills=1, threshold=0, seed=0, loss=0.0, overlap=True, promptness=0.8, direct=""):
        """`direct` has the first letters of the roles that have a fabric."""
        self.promptness = promptness
        self.rng, self.loss, self.now = random.Random(seed), loss, 0.0
        agents, self.breaks = Agents(), lambda: self.rng.random() < self.loss

        def fabric(role, engine):
            return SimulatedFabric(agents, engine.model, lambda: self.breaks()) if role in direct else None

        self.decode = decode = simulated_engine(limits, seed, overlap)
        self.receiver = KvReceiver(
            decode.scheduler, decode, self._to_prefill, threshold, TIMEOUT, fabric=fabric("d", decode)
        )
        self.prefills = {f"p{index}": simulated_engine(limits, seed, overlap) for index in range(prefills)}
        self.senders = {
            name: KvSender(engine.scheduler, engine, self._to_decode(name), VOCAB, TIMEOUT, fabric=fabric("p", engine))
            for name, engine in self.prefills.items()
        }
        self.outward, self.inward = deque(), deque()
        self.frozen, self.sent, self.replies = set(), [], {}
        self.receiver.set_endpoints(list(self.prefills), self.now)

    def submit(self, id, prompt, params, salt=""):
        self.replies[id] = Reply()
        self.decode.scheduler.add(Request(id, prompt, len(prompt), params, len(self.replies), cache_salt=salt))

    def tick(self):
        self.now += TICK
        self._deliver_pages()
        self.decode.loop.step(self._during_step)
        self.receiver.check(self.now)
        self.receiver.begin(self.now)
        for output in self.decode.scheduler.take_outputs():
            self.replies[output.id].take(output)
        while self.outward and self.rng.random() < 0.9:
            name, frame = self.outward.popleft()
            self.senders[name].receive("d", wire.decode(frame, messages.to_prefill), self.now)
        for name in sorted(self.prefills.keys() - self.frozen):
            self.prefills[name].loop.step()
            self.senders[name].supply(self.now)
            self.senders[name].borrow(self.now)

    def run_until(self, done):
        for _ in range(20_000):
            if done():
                return
            self.tick()
        raise AssertionError("no progress")

    def drain(self):
        engines = [self.decode, *self.prefills.values()]
        self.run_until(lambda: not any(engine.scheduler.seqs for engine in engines))
        self.run_until(lambda: not any(each.offers and each.offers.held() for each in self.senders.values()))
        assert not any(pool.in_use for engine in engines for pool in engine.scheduler.cache.pools)
        assert not self.decode.scheduler.cache.transfers

    def _copies(self):
        return self.rng.choice((0, 2)) if self.rng.random() < self.loss else 1

    def _to_prefill(self, name, message):
        self.sent.append(message)
        self.outward += [(name, wire.encode(message))] * (0 if name in self.frozen else self._copies())

    def _to_decode(self, name):
        def send(peer, message, payload):
            self.sent.append(message)
            self.inward += [(name, wire.encode(message), payload or memoryview(b""))] * self._copies()
            return True

        return send

    def _during_step(self):
        self.receiver.begin(self.now, between_steps=False)
        self._deliver_pages()

    def _deliver_pages(self):
        while self.inward and self.rng.random() < self.promptness:
            name, frame, payload = self.inward.popleft()
            self.receiver.receive(name, wire.decode(frame, messages.to_decode), payload, self.now)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(receiver, "CREDIT_BYTES", 96)
    monkeypatch.setattr(sender, "MESSAGE_BYTES", 64)


def random_run(seed, kind=None, direct=""):
    rng = random.Random(seed)
    page_size, drafts = rng.choice((1, 2, 4, 8)), rng.choice((0, 0, 1, 3))
    least = Limits(CONTEXT, 0, page_size, 1, 1, drafts)
    pages = least.pages_for(least.row_length) + rng.choice((0, 0, 3, 40))
    limits = Limits(CONTEXT, pages, page_size, rng.choice((1, 3, 16)), rng.choice((1, 5, 64)), drafts)
    limits = with_rolling_pages(limits, kind, rng.choice((2, 7, 19)), rng) if kind else limits
    prefills, threshold, loss = rng.choice((0, 1, 2)), rng.choice((0, 10)), rng.choice((0, 0.05))
    site = Site(limits, prefills, threshold, seed, loss, rng.random() < 0.8, direct=direct)
    stems = [rng.choices(range(VOCAB), k=40) for _ in range(2)]
    expected = {}
    for index in range(12):
        prompt = rng.choice(stems)[: rng.randint(0, 40)] + rng.choices(range(VOCAB), k=rng.choice((1, 1, 12)))
        params = SamplingParams(
            max_new_tokens=rng.choice((0, 1, 5, 25, None)),
            stop_token_ids=rng.choice(((), (), (3,))),
            score_from=rng.randint(1, len(prompt)) if rng.random() < 0.2 else None,
            seed=rng.randrange(3),
        )
        site.submit(str(index), prompt, params)
        expected[str(index)] = expected_reply(prompt, params, CONTEXT)
        for _ in range(rng.choice((0, 0, 1, 6))):
            site.tick()
        if rng.random() < 0.25:
            victim = rng.choice(sorted(expected))
            site.decode.scheduler.abort(victim)
            del expected[victim]
    site.drain()
    assert {id: site.replies[id] for id in expected} == expected, f"seed {seed}"
    return site.decode.scheduler.counters + sum(
        (each.counters for each in site.senders.values()), site.receiver.counters
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "window", "recurrent"])
def test_no_load_loses_a_request_changes_a_reply_or_leaks_a_page(kind):
    totals = sum((random_run(seed, kind) for seed in range(400)), Counter())
    assert (
        min(totals[name] for name in ("rebootstraps", "remote_prefill_tokens", "spec_accepted_tokens", "kv_lent_bytes"))
        > 100
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "window", "recurrent"])
def test_nor_does_any_when_pages_are_read_from_the_prefill_workers_pool(kind):
    totals = sum((random_run(seed, kind, direct="pd") for seed in range(60)), Counter())
    assert all(totals[name] for name in ("kv_direct_bytes", "kv_failed_reads", "kv_revocations", "rebootstraps"))


def test_a_transfer_is_computed_at_once_but_sent_only_after_the_step_in_flight():
    site, prompt, params = Site(Limits(CONTEXT, 40, 4, 4, 64, 0)), [1, 2, 3] * 3, SamplingParams(max_new_tokens=2)
    site.submit("a", prompt, params)
    site.decode.loop.step()
    assert site.receiver.has_new_transfers
    site.receiver.begin(site.now, between_steps=False)
    assert not site.receiver.has_new_transfers
    prefill, sender = site.prefills["p0"], site.senders["p0"]
    sender.receive("d", *site.sent, site.now)
    for _ in range(3):
        prefill.loop.step()
        sender.supply(site.now)
    assert prefill.scheduler.counters["prefill_tokens"] == 8 and not site.inward
    site.drain()
    assert site.receiver.counters["remote_prefill_tokens"] == 8
    assert site.replies["a"] == expected_reply(prompt, params, CONTEXT)


@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.slow
def test_names_that_move_between_equal_pages_never_mix_two_chains(prefills):
    """A prompt that ends at a page's end, or is scored, computes pages that others still wait for."""
    for seed in range(400):
        rng = random.Random(seed)
        limits = Limits(CONTEXT, rng.choice((15, 20, 40)), 4, 16, 64 if prefills else 6)
        site = Site(limits, prefills, threshold=6, seed=seed, promptness=0.15)
        stems, expected = [rng.choices(range(VOCAB), k=44) for _ in range(2)], {}
        for id in map(str, range(25)):
            prompt = rng.choice(stems)[: 4 * rng.randint(1, 11)]
            params = SamplingParams(rng.choice((1, 5)), score_from=rng.choice((None, None, None, 1)))
            site.submit(id, prompt, params)
            expected[id] = expected_reply(prompt, params, CONTEXT)
            for _ in range(rng.choice((0, 1, 3))):
                site.tick()
            if (running := site.decode.scheduler.running) and rng.random() < 0.3:
                site.decode.scheduler.abort(victim := rng.choice(running).seq.request.id)
                del expected[victim]
        site.drain()
        assert {id: site.replies[id] for id in expected} == expected, f"seed {seed}"


LIMITS = Limits(CONTEXT, pages=60, page_size=4, rows=8, step_tokens=8)
PROMPT = random.Random(1).choices(range(VOCAB), k=43)
PARAMS = SamplingParams(max_new_tokens=4)
EXPECTED = expected_reply(PROMPT, PARAMS, CONTEXT)


def fetches(site):
    return [message for message in site.sent if isinstance(message, messages.Fetch)]


def test_pages_arrive_while_the_prefill_is_still_running_and_the_tail_is_local():
    site = Site(LIMITS)
    site.submit("a", PROMPT, PARAMS)
    site.run_until(lambda: site.receiver.counters["kv_transfer_bytes"])
    assert site.prefills["p0"].scheduler.counters["prefill_tokens"] < 40
    site.drain()
    assert site.replies["a"] == EXPECTED
    assert (site.receiver.counters["remote_prefill_tokens"], site.decode.scheduler.counters["prefill_tokens"]) == (
        40,
        3,
    )


def test_decoding_goes_on_while_a_transfer_is_awaited():
    site = Site(LIMITS)
    site.frozen.add("p0")
    site.submit("long", PROMPT, PARAMS)
    site.submit("short", [1], SamplingParams(max_new_tokens=20))
    site.run_until(lambda: site.replies["short"].finish)
    assert site.decode.scheduler.cache.transfers and not site.replies["long"].tokens


def test_requests_share_a_transfer_and_it_outlives_the_first_of_them():
    site = Site(LIMITS)
    site.submit("a", PROMPT, PARAMS)
    site.submit("b", PROMPT, PARAMS)
    site.tick()
    site.decode.scheduler.abort("a")
    site.drain()
    assert site.replies["b"] == EXPECTED
    assert len(fetches(site)) == 1


def test_only_missing_pages_cross_and_a_salt_keeps_tenants_apart():
    site = Site(LIMITS)
    for id, prompt, salt in (("a", PROMPT[:21], ""), ("b", PROMPT, ""), ("c", PROMPT, "other")):
        site.submit(id, prompt, PARAMS, salt)
        site.drain()
    assert [fetch.first for fetch in fetches(site)] == [0, 5, 0]
    assert [reply.stats.cached_tokens for reply in site.replies.values()] == [0, 20, 0]
    assert site.receiver.counters["kv_transfer_bytes"] == (5 + 5 + 10) * site.decode.page_bytes


def test_a_sender_sends_no_more_than_its_credit():
    site = Site(LIMITS)
    site._deliver_pages = lambda: None
    site.submit("a", PROMPT, PARAMS)
    site.run_until(lambda: site.now > TIMEOUT / 2)
    assert site.prefills["p0"].scheduler.counters["prefill_tokens"] == 40
    assert sum(message.count for message in site.sent if isinstance(message, messages.Pages)) == 3


def test_too_little_is_not_worth_the_trip():
    site = Site(LIMITS, threshold=44)
    site.submit("a", PROMPT, PARAMS)
    site.drain()
    assert (site.replies["a"], fetches(site)) == (EXPECTED, [])


def _freezing_the_first(site, send):
    def freezing(name, message):
        site.frozen = site.frozen or {name}
        send(name, message)

    return freezing


@pytest.mark.parametrize("prefills", [1, 2])
def test_a_silent_prefill_worker_is_replaced_by_another_or_by_the_decode_worker(prefills):
    site = Site(LIMITS, prefills)
    site.receiver._send = _freezing_the_first(site, site._to_prefill)
    site.submit("a", PROMPT, PARAMS)
    site.drain()
    assert site.replies["a"] == EXPECTED
    assert site.now > TIMEOUT
    assert site.decode.scheduler.counters["prefill_tokens"] == (43 if prefills == 1 else 3)


def test_a_request_that_has_lost_two_prefill_workers_tries_no_third():
    site = Site(LIMITS, prefills=3)
    site.frozen |= {"p0", "p1", "p2"}
    site.submit("a", PROMPT, PARAMS)
    site.drain()
    assert (site.replies["a"], len(fetches(site))) == (EXPECTED, 2)


def test_a_prefill_worker_borrows_the_last_reply_instead_of_computing_it():
    site = Site(LIMITS)
    site.submit("first", PROMPT[:9], SamplingParams(max_new_tokens=20))
    site.drain()
    second = PROMPT[:9] + site.replies["first"].ids + PROMPT[:14]
    site.submit("second", second, PARAMS)
    site.drain()
    assert site.replies["second"] == expected_reply(second, PARAMS, CONTEXT)
    assert site.replies["second"].stats.cached_tokens == 28
    assert site.receiver.counters["kv_lent_bytes"] == 5 * site.decode.page_bytes


def test_a_prefill_worker_with_other_weights_sends_no_page():
    site = Site(LIMITS)
    site.prefills["p0"].scheduler.change_weights("other")
    site.submit("a", PROMPT, PARAMS)
    site.drain()
    assert (site.replies["a"], len(fetches(site)), site.receiver.counters["kv_transfer_bytes"]) == (EXPECTED, 1, 0)


def test_a_prefill_worker_that_changes_its_weights_first_ends_the_transfer_it_was_sending():
    site = Site(LIMITS)
    site.submit("a", PROMPT, PARAMS)
    site.run_until(lambda: site.receiver.counters["kv_transfer_bytes"])
    site.prefills["p0"].loop.settle()
    site.prefills["p0"].replace_weights(None, "1", None)
    site.drain()
    assert site.replies["a"] == EXPECTED
    assert 0 < site.receiver.counters["remote_prefill_tokens"] < 40


def test_pages_that_are_cut_short_are_not_written_and_their_sender_is_given_up():
    site = Site(LIMITS)
    site.submit("a", PROMPT, PARAMS)
    site.run_until(lambda: fetches(site))
    site.receiver.receive(
        "p0", messages.Pages(fetches(site)[0].transfer, 0, 2), memoryview(bytes(site.decode.page_bytes)), 0
    )
    site.drain()
    assert (site.replies["a"], site.receiver.counters["kv_transfer_bytes"]) == (EXPECTED, 0)


@pytest.mark.parametrize(("first", "count", "lent"), [(3, 2, 2), (4, 2, 0), (5, 1, 0), (-1, 2, 0)])
def test_only_complete_pages_are_lent(first, count, lent):
    site = Site(LIMITS)
    site.submit("five pages", PROMPT[:21], PARAMS)
    site.drain()
    site.frozen.add("p0")
    site.submit("five more", PROMPT, PARAMS)
    site.run_until(lambda: len(fetches(site)) == 2)
    site.receiver.receive("p0", messages.Borrow(fetches(site)[1].transfer, 7, first, count), memoryview(b""), site.now)
    assert (site.sent[-1].loan, len(site.sent[-1].data)) == (7, lent * site.decode.page_bytes)


def test_a_long_prompt_leaves_the_device_in_few_copies(monkeypatch):
    """In the proportions of an 8B model, whose page fills a message."""
    for module, name, pages in ((receiver, "CREDIT", 32), (sender, "READ", 16), (sender, "MESSAGE", 1)):
        monkeypatch.setattr(module, f"{name}_BYTES", 8 * pages)
    site, reads = Site(Limits(300, 300, 1, 1, 128), promptness=0.7), []
    read_pages = site.prefills["p0"].read_pages
    site.prefills["p0"].read_pages = lambda pages: reads.append(len(pages)) or read_pages(pages)
    site.submit("a", prompt := [1] * 257, params := SamplingParams(2))
    site.drain()
    assert site.replies["a"] == expected_reply(prompt, params, 300) and reads == [16] * 16
    assert sum(isinstance(each, messages.Pages) and each.count == 1 for each in site.sent) == 256


ROLLING = {"window": replace(LIMITS, rolling_pages=40, window=7), "recurrent": replace(LIMITS, rolling_pages=20)}


@pytest.mark.parametrize(("kind", "needed"), [("window", 2), ("recurrent", 1)])
def test_only_the_rolling_pages_at_a_transfers_end_cross_in_either_direction(kind, needed):
    site = Site(ROLLING[kind])
    page, rolling = site.decode.page_bytes, needed * site.decode.rolling_page_bytes
    site.submit("first", PROMPT[:19], SamplingParams(max_new_tokens=18))
    site.drain()
    assert site.receiver.counters.pop("kv_transfer_bytes") == 4 * page + rolling
    site.submit("second", second := PROMPT[:19] + site.replies["first"].ids + PROMPT[:14], PARAMS)
    site.drain()
    assert site.replies["second"] == expected_reply(second, PARAMS, CONTEXT)
    assert site.replies["second"].stats.cached_tokens == 36
    assert site.receiver.counters["kv_lent_bytes"] == 5 * page + rolling
    assert site.receiver.counters["kv_transfer_bytes"] == 3 * page + rolling


@pytest.mark.parametrize("kind", ROLLING)
def test_a_burst_fetches_its_system_prompt_once_and_later_requests_find_it(kind):
    site, prompts = Site(ROLLING[kind]), [PROMPT[:24] + [token] * 15 for token in range(4)]
    for wave in (prompts[:3], prompts[3:]):
        for prompt in wave:
            site.submit(str(prompt), prompt, PARAMS)
        site.drain()
    assert all(site.replies[str(prompt)] == expected_reply(prompt, PARAMS, CONTEXT) for prompt in prompts)
    assert [fetch.first for fetch in fetches(site)] == [0, 6, 6, 6, 6]
    assert site.prefills["p0"].scheduler.counters["prefill_tokens"] == 24 + 4 * 12


@pytest.mark.parametrize("kind", ROLLING)
def test_a_transfer_that_breaks_before_its_rolling_pages_is_made_again(kind):
    site = Site(ROLLING[kind], prefills=2)
    site.submit("a", PROMPT, PARAMS)
    site.run_until(lambda: site.receiver.counters["kv_transfer_bytes"])
    site.frozen.add(next(name for name, engine in site.prefills.items() if engine.scheduler.seqs))
    site.run_until(lambda: site.replies["a"].finish)
    assert site.replies["a"] == EXPECTED and [fetch.first for fetch in fetches(site)[:2]] == [0, 0]


@pytest.mark.parametrize("direct", ["pd", "p", "d"])
@pytest.mark.parametrize("limits", [LIMITS, *ROLLING.values()])
def test_pages_are_read_only_if_both_ends_can_and_are_sent_otherwise(limits, direct):
    site = Site(limits, direct=direct)
    site.submit("a", PROMPT, PARAMS)
    site.drain()
    counters = site.receiver.counters
    assert (site.replies["a"], counters["remote_prefill_tokens"]) == (EXPECTED, 40)
    assert counters["kv_direct_bytes"] == (counters["kv_transfer_bytes"] if direct == "pd" else 0)


def test_pages_that_cannot_be_read_are_sent_and_not_computed_again():
    site = Site(LIMITS, direct="pd")
    site.breaks = lambda: True
    site.submit("a", PROMPT, PARAMS)
    site.drain()
    assert (site.replies["a"], [each.readers for each in fetches(site)]) == (EXPECTED, [1, 0])
    assert (site.decode.scheduler.counters["prefill_tokens"], site.receiver.counters["kv_failed_reads"]) == (3, 1)


def test_an_offer_that_leaves_pages_out_is_not_read():
    site = Site(LIMITS, direct="pd")
    site.submit("a", PROMPT, PARAMS)
    site.run_until(lambda: fetches(site))
    offer = messages.Offer(b"1", None, (site.decode.page_bytes, 0), [0], [0])
    site.receiver.receive("p0", messages.Pages(fetches(site)[0].transfer, 0, 2, 0, offer), memoryview(b""), 0)
    site.drain()
    assert (site.replies["a"], site.receiver.counters["kv_transfer_bytes"]) == (EXPECTED, 0)


def _thaw_after_the_prefill_worker_needed_its_pool(frozen_seconds):
    """The decode worker freezes with an offer unread, and an older request wants every page of the prefill worker."""
    site = Site(replace(LIMITS, pages=15), direct="pd", promptness=0)
    prefill, sender = site.prefills["p0"], site.senders["p0"]
    site.submit("a", PROMPT, PARAMS)
    site.run_until(lambda: any(getattr(each, "offer", None) for each in site.sent))
    prefill.scheduler.add(Request("older", [1] * 59, 59, SamplingParams(1), arrival=-1))
    for _ in range(20):
        sender.supply(site.now + frozen_seconds)
        prefill.loop.step()
        if has_run := "older" not in prefill.scheduler.seqs:
            break
    site.promptness = 1
    site.drain()
    assert site.replies["a"] == EXPECTED
    return has_run, sender.counters["kv_revocations"], site.receiver.counters["kv_failed_reads"]


def test_a_page_on_offer_is_reused_only_once_it_is_read_or_revoked(monkeypatch):
    assert _thaw_after_the_prefill_worker_needed_its_pool(0) == (False, 0, 0)
    assert _thaw_after_the_prefill_worker_needed_its_pool(2 * TIMEOUT) == (True, 1, 1)
    monkeypatch.setattr(Offers, "hold", lambda *arguments: None)
    with pytest.raises(Violation, match="reused a page that was on offer"):
        _thaw_after_the_prefill_worker_needed_its_pool(0)


def _lines_run(action):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return lines


def _work_to_begin(requests, pages, at_once):
    site, lines = Site(Limits(pages + 2, requests * (pages + 2), 1, requests, 8), prefills=4), 0
    for index in range(requests):
        site.submit(str(index), [1] * (pages + 1), PARAMS, salt=str(index))
        if not at_once or index == requests - 1:
            site.decode.scheduler.plan()
            lines += _lines_run(lambda: site.receiver.has_new_transfers and site.receiver.begin(0, between_steps=False))
            lines += _lines_run(lambda: site.receiver.begin(0))
    assert len(fetches(site)) == requests
    return lines


@pytest.mark.parametrize("at_once", [True, False])
def test_the_work_to_begin_a_fetch_grows_neither_with_the_others_nor_with_its_pages(at_once):
    few = _work_to_begin(10, 2, at_once)
    assert _work_to_begin(80, 2, at_once) <= 8.5 * few
    assert _work_to_begin(10, 200, at_once) <= 1.1 * few
