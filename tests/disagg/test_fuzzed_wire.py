"""Whatever comes on a link, its reader takes it or drops it, and goes on serving."""

import random
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace as changed

import pytest
from msgspec import inspect
from msgspec.structs import replace

from baton.sim import rank
from baton.sim.cluster import Cluster
from baton.sim.fabric import SimulatedFabric
from baton.sim.faults.stage import with_rolling_pages
from baton.sim.layout import Layout, Workers
from baton.sim.models import VOCAB, Violation
from disagg import wire
from disagg.routing.record import Submission
from disagg.sockets.folder import socket_folder
from disagg.sockets.transport import Dialer, Listener, Sockets
from disagg.transfer import messages
from disagg.transfer.fabric import Unreadable
from engine.errors import LaunchError
from engine.limits import Limits
from engine.request import Grammar, Request, SamplingParams
from engine.settings import FleetSettings, Settings
from tests.fleet import LAUNCH_SECONDS, Command, Fleet
from tests.garbage import absurd, damaged, like, mutated
from tests.mutations import SCALE
from tests.simulated import expected_reply

DECODERS = wire.to_router, wire.to_worker, wire.to_rank, messages.to_decode, messages.to_prefill
TO_ROUTER, TO_WORKER, _, _, TO_PREFILL = LINKS = [inspect.type_info(each.type) for each in DECODERS]
LINK_OF = {kind.cls: link for link in LINKS for kind in getattr(link, "types", [link])}
LIMITS = Limits(context_length=64, pages=64, page_size=4, rows=4, step_tokens=16)


def test_any_frame_is_a_message_that_can_be_sent_on_or_is_garbage():
    rng, seen = random.Random(0), Counter()
    for decoder, link in [*zip(DECODERS, LINKS, strict=True)] * 300 * SCALE:
        frame = wire.encode(absurd(link, rng))
        for each in (frame, damaged(frame, rng)):
            try:
                message = wire.decode(each, decoder)
            except (wire.Garbage, wire.Refused):
                seen["refused"] += 1
            else:
                assert wire.encode(wire.decode(again := wire.encode(message), decoder)) == again
                seen["taken"] += 1
            with suppress(wire.Refused):
                wire.read_from_router(each, Counter())
    print(seen)
    assert min(seen["refused"], seen["taken"]) > 500


class Vandal:
    """In the place of `wire.encode`. It strikes each kind of message about as often, however rare the kind is."""

    def __init__(self, rng, forges_orders):
        self.strikes, self.is_active = 0, True
        self._rng, self._forges_orders, self._encode, self._met = rng, forges_orders, wire.encode, Counter()

    def __call__(self, message):
        whole, rng, kind = self._encode(message), self._rng, type(message)
        self._met[kind] += 1
        if not self.is_active or kind not in LINK_OF or rng.random() > 0.5 / self._met[kind] ** 0.4:
            return whole
        if kind is wire.Claim and not self._forges_orders:  # another command with its number would hide its loss
            return whole
        link, way = LINK_OF[kind], rng.random()
        if way < 0.15:
            frame = whole[:1] + damaged(whole[1:], rng)  # another version is refused, which ends its worker
        else:
            frame = self._encode(like(message, link, rng) if way < 0.35 else mutated(message, link, rng))
        with suppress(wire.Garbage):
            read = wire.decode(frame, DECODERS[LINKS.index(link)])
            if not self._forges_orders and _orders(read) not in (None, _orders(message)):
                return whole
        self.strikes += 1
        return frame


def _orders(message):
    """What its reader is right to believe, however absurd."""
    match message:
        case wire.Heartbeat():
            return message.state
        case wire.Register():
            return replace(message, stats=None, others=None, cached=None, kv_endpoint=None, vocab_size=None)
        case wire.Report() if message.applied != wire.AppliedState():
            return message.applied
        case messages.Fetch() if all(0 <= token < VOCAB for token in message.tokens):
            return message.tokens
        case messages.Lent():
            return message.data
        case wire.Leaving() | wire.Claim():
            return message
    return None


def trial(monkeypatch, seed, backend):
    rng, settings = random.Random(seed), Settings.of(local_prefill_tokens=0, worker_timeout=1, context_length=64)
    settings = settings.replace(disaggregation_transfer_backend=backend)
    kind = rng.choice((None, "window", "recurrent"))
    limits = with_rolling_pages(LIMITS, kind, 7, rng) if kind else LIMITS
    layout = Layout((Workers("prefill", 1, limits), Workers("decode", 2, limits)), settings, vocab_size=VOCAB)
    forges_orders = seed % 3 == 0
    with Cluster(changed(layout, routers=1 + seed % 2, seed=seed), checked=True) as cluster:
        clock, tokens = cluster.clock, [rng.randrange(VOCAB) for _ in range(40)]
        with monkeypatch.context() as patch:
            patch.setattr(wire, "encode", vandal := Vandal(rng, forges_orders))
            try:
                for turn in range(8):
                    router = rng.choice(cluster.routers)
                    submission = Submission(str(turn), tokens[: 12 + 4 * turn], SamplingParams(6, seed=turn))
                    router.submit(submission, lambda record: None, lambda error: None)
                    if turn % 3 == 2:
                        router.fleet.abort_everywhere("id", id=str(turn - 1))
                    clock.run(deadline=clock.now + 0.06)
                vandal.is_active = False
                clock.run(deadline=clock.now + 2)
            except (wire.Refused, LaunchError, Violation) as error:
                assert forges_orders and (not isinstance(error, Violation) or " is not its" in str(error))
                return vandal.strikes, type(error).__name__
        if forges_orders:
            return vandal.strikes, "obeyed"
        prompt, params = tokens[::-1], SamplingParams(6)
        record = cluster.fleet.submit(Submission("after", prompt, params, "salt"))
        assert clock.run(lambda: record.finish, clock.now + 10)
        assert record.tokens == expected_reply(prompt, params, 64).tokens, record.finish
        return vandal.strikes, "served on"


@pytest.mark.slow_except(r"^range\(0, 6\)")
@pytest.mark.parametrize(
    ("seeds", "backend"), [(range(6), "zmq"), (range(6, 150 * SCALE), "zmq"), (range(60 * SCALE), "nixl")], ids=str
)
def test_a_simulated_fleet_outlives_damaged_and_absurd_messages(monkeypatch, seeds, backend):
    def lack_every_file(download, now):
        download.result = wire.Prepared(download.staging.ticket, error="no such file")

    def read_or_refuse(fabric, *arguments, read=SimulatedFabric.read):
        """As the real one does, for a wrong address or checksum."""
        seen["offers"] += 1
        try:
            read(fabric, *arguments)
        except (Violation, IndexError, OverflowError) as error:
            seen["wrong offers"] += 1
            raise Unreadable(str(error)) from None

    monkeypatch.setattr(rank._Download, "advance", lack_every_file)
    monkeypatch.setattr(SimulatedFabric, "read", read_or_refuse)
    seen = Counter()
    for seed in seeds:
        try:
            strikes, outcome = trial(monkeypatch, seed, backend)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update({"messages": strikes, outcome: 1})
    print(seen)
    assert seen["messages"] > 10 * len(seeds)
    assert backend == "zmq" or seen["offers"] > seen["wrong offers"] > 0


class Overseer:
    """A real worker's router."""

    def __init__(self, listener, worker):
        self.listener, self.worker, self.outputs = listener, worker, []
        self.name = self.hello = self.commands = None
        worker.wait_until(lambda: self.read() or self.hello, LAUNCH_SECONDS)

    def read(self):
        for name, frame in self.listener.receive():
            match message := wire.decode(frame, wire.to_router):
                case wire.Register():
                    self.name, self.hello, self.commands = name, message, 0
                case wire.Report():
                    self.outputs += message.outputs

    def tell(self, command):
        self.commands += 1
        self.listener.send(self.name, replace(command, session=self.hello.session, number=self.commands))

    def reply(self, id):
        assert self.worker.process.poll() is None, self.worker.log()
        self.tell(wire.Submit(Request(id, [9, 8, 7], 3, SamplingParams(4))))
        self.worker.wait_until(lambda: self.read() or any(each.finish for each in self.outputs if each.id == id))
        tokens, self.outputs = [token for each in self.outputs if each.id == id for token in each.tokens], []
        return tokens


@pytest.mark.slow
def test_a_real_worker_and_a_real_router_outlive_absurd_messages(tiny):
    rng, sockets = random.Random(0), Sockets(FleetSettings())
    with socket_folder() as folder, closing(sockets):
        listener, flags = Listener(sockets, f"ipc://{folder}/router"), ("--disaggregation-mode", "prefill")
        with Command("worker", "--model-path", tiny, "--router", listener.endpoint, *flags) as worker:
            router = Overseer(listener, worker)
            hello, expected = router.hello, router.reply("before")
            peer = Dialer(sockets, hello.kv_endpoint, "peer")
            fetch = messages.Fetch(0, [3] * 33, "", 0, 1, 2, hello.identity.digest, "r")
            router.tell(wire.Submit(Request("dense", [5, 6], 2, SamplingParams(1, experts_from=0))))
            for batch in range(20 * SCALE):
                for number in range(20):
                    request = mutated(_request(rng, str(number)), inspect.type_info(Request), rng)
                    router.tell(wire.Submit(request))
                    peer.send(mutated(fetch := replace(fetch, transfer=20 * batch + number), TO_PREFILL, rng))
                    peer.send(like(fetch, TO_PREFILL, rng))
                    listener.send(router.name, absurd(inspect.type_info(wire.ReadWeights | wire.WeightBytes), rng))
                assert router.reply(f"batch {batch}") == expected
                for number in range(20):
                    router.tell(wire.Abort(str(number)))
                    peer.send(messages.Close(20 * batch + number))
            assert len(expected) == 4 and "Traceback" not in worker.log()
            assert {messages.Pages, messages.NoSuchTransfer} <= {
                type(wire.decode(frame, messages.to_decode)) for frame, _ in peer.receive()
            }
        with Fleet(tiny, "--local-prefill-tokens", 0, "--worker-endpoint", f"ipc://{folder}/real") as fleet:
            _check_router(fleet, Dialer(sockets, f"ipc://{folder}/real", "member"), hello, rng)


def _request(rng, id):
    grammar = rng.choice((None, None, None, Grammar("regex", "[a-z]+", (2,))))
    params = SamplingParams(3, logit_bias={5: 1.0}, stop_token_ids=(2,), probe_ids=(1,), grammar=grammar)
    return Request(id, [5, 6, 7, 8], 4, params)


def _check_router(fleet, member, hello, rng):
    """One more prefill worker registers and reports. It keeps to the fleet's state, which others would follow."""

    def reply():
        return fleet.generate(input_ids=[3] * 40, sampling_params={"max_new_tokens": 4, "temperature": 0})["output_ids"]

    def heartbeat():
        heard = [wire.read(frame, wire.to_worker, Counter()) for frame, _ in member.receive() if frame[0] == 3]
        return next((each for each in heard if isinstance(each, wire.Heartbeat) and each.session == session), None)

    expected, spared = reply(), ("applied", "session", "number", "context_length")
    pids = {each["pid"] for each in fleet.workers()}
    for session in range(1, 1 + 15 * SCALE):
        hello = replace(hello, session=session, kv_endpoint=absurd(inspect.StrType(), rng))
        member.send(hello)
        applied = wire.AppliedState(fleet.wait_until(heartbeat).state.serial)
        for number in range(1, 20):
            report = wire.Report(session, hello.stats, None, [], applied, number=number)
            member.send(mutated(report, TO_ROUTER, rng, spared))
            member.send(absurd(inspect.type_info(wire.Loading | wire.ReadWeights | wire.WeightBytes), rng))
        for _ in range(5):
            member.send(mutated(replace(hello, session=0), TO_ROUTER, rng, spared))
        assert fleet.get("/metrics").is_success and fleet.get("/server_info").is_success
    member.close()
    fleet.wait_until(lambda: {each["pid"] for each in fleet.workers()} == pids)
    assert reply() == expected and fleet.metric("baton_dropped_messages_total")
    assert "doing without a prefill worker" in fleet.log() and "Traceback" not in fleet.log(), fleet.log()
