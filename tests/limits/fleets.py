"""The limits on what a fleet holds: requests, stored responses, ranks, routers and groups."""

import json
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import msgspec
import zmq
from torch import distributed

from baton.options.config_file import read_config
from baton.options.option import SETTINGS, by_name
from benchmarks.tiny_families import FAMILIES
from disagg import wire
from disagg.routing.mask_budget import MaskBudget
from engine.errors import LaunchError
from engine.limits import Limits
from engine.request import RequestOutput, Token
from engine.settings import AdmissionSettings
from engine.weights.files import tokenizer_digest
from tests.checkpoints import VOCAB as TINY_VOCAB
from tests.disagg.routing.bench import Bench
from tests.fleet import LAUNCH_SECONDS, REPLY_SECONDS, Command
from tests.limits.bodies import BRIEF, HI, answer, connection, head
from tests.limits.case import NATIVE, RESPONSES, TEXT, WORKS, Case, around, outcome, send
from tests.limits.rigs import MASK_BYTES, VOCAB
from tests.simulated import simulated_engine


@contextmanager
def paused(fleet):
    send(fleet, "/pause_generation", {}).raise_for_status()
    try:
        yield
    finally:
        send(fleet, "/continue_generation", {}).raise_for_status()


def begin(fleet, path, body):
    return connection(fleet, head(path, len(data := msgspec.json.encode(body))) + data)


def full_queue(fleet, bodies):
    """In a pause they fill it, and then one more comes. The first of them is still served."""
    with ExitStack() as stack:
        with paused(fleet):
            clients, choices = [], 0
            for body in bodies:
                clients.append(stack.enter_context(begin(fleet, TEXT, body)))
                choices += body["n"]
                fleet.wait_until(lambda count=choices: fleet.metric("baton_open_requests") == count, REPLY_SECONDS)
            past = outcome(send(fleet, TEXT, BRIEF | {"prompt": [5]}))
            for client in clients[1:]:
                client.close()
            fleet.wait_until(lambda: fleet.metric("baton_open_requests") == bodies[0]["n"])
        return answer(clients[0]), past


def queued_requests(fleet, limit):
    return full_queue(fleet, [BRIEF | {"n": 128}] * (limit // 128))


def queued_tokens(fleet, limit):
    return full_queue(fleet, [BRIEF | {"prompt": [5] * (1 << 15), "n": 32}] * (limit >> 20))


def masked(size, n=1):
    """Each token's mask has the whole vocabulary but one, as int32, and one logprob."""
    sampling = {"max_new_tokens": size // (4 * VOCAB), "ignore_eos": True, "top_k": VOCAB - 1, "n": n}
    return {"input_ids": [5], "return_sampling_mask": True, "sampling_params": sampling}


def masks(fleet, _):
    return around(lambda _, size: outcome(send(fleet, NATIVE, masked(size))), 4 * VOCAB)(fleet, MASK_BYTES)


def total_masks(fleet, _):
    """Only a running choice is ended, so those past it have some tokens to go."""
    trial = around(lambda _, size: outcome(send(fleet, NATIVE, masked(size // 4, 4))), 64 * VOCAB)
    return trial(fleet, 2 * MASK_BYTES)


def counted_masks(each):
    """At the defaults, with the router's own count. All tokens share one mask, which spares gigabytes."""

    def attempt(_, size):
        settings, bench, mask = AdmissionSettings(), Bench("a"), bytes(1 << 16)
        budget = MaskBudget(settings.max_mask_bytes, settings.max_total_mask_bytes)
        for left in range(size, 0, -each):
            whole, rest = divmod(min(left, each), len(mask))
            tokens = [Token(5, 0, mask=mask)] * whole + [Token(5, 0, mask=bytes(rest))]
            if finish := budget.spend(bench.submit(str(left)), RequestOutput("", 0, 0, tokens)).finish:
                return finish.message
        return next((finish.message for _, finish in budget.evictions()), WORKS)

    return around(attempt, 4)


def store(fleet, text, **fields):
    return send(fleet, RESPONSES, {"input": [HI | {"kept": text}], "max_output_tokens": 16, **fields})


def stored_responses(fleet, limit):
    """Each counts for a few kilobytes more than its text."""
    size = limit // 64 - 4096
    paths = [f"{RESPONSES}/{store(fleet, 'a' * size).json()['id']}" for _ in range(64)]
    (within,) = {outcome(fleet.get(path)) for path in paths}
    paths.append(f"{RESPONSES}/{store(fleet, 'a' * 64 * 4096).json()['id']}")
    past, *rest = (outcome(fleet.get(path)) for path in paths)
    assert set(rest) == {WORKS}
    return within, past


class Ranks(ExitStack):
    """Sockets that say to a router what a rank says as it joins."""

    def __init__(self, router):
        super().__init__()
        self._endpoint, self._context = router.endpoint, zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 1 << 13)
        self.callback(self._context.destroy, linger=0)
        self._model = simulated_engine(Limits(64, 8, 16, 1, 16)).identity, tokenizer_digest(router.model), TINY_VOCAB

    def join(self, name):
        rank = self._context.socket(zmq.DEALER)
        rank.routing_id, rank.rcvtimeo, rank.linger = name.encode(), 1000 * REPLY_SECONDS, 0
        rank.connect(self._endpoint)
        info = wire.RankInfo(name, 1, "null", 0, (1,))
        rank.send(wire.encode(wire.Register(1, info, *self._model, 64, wire.Stats())))
        return rank


def welcome(rank):
    try:
        return WORKS if wire.decode(rank.recv(), wire.to_worker) else ""
    except wire.Refused as refusal:
        return str(refusal)


def ranks(router, limit):
    with Ranks(router) as fleet:
        joined = []
        for start in range(0, limit, 64):  # or the listener's backlog would overflow
            joined += [fleet.join(f"w{at}") for at in range(start, min(start + 64, limit))]
            (within,) = set(map(welcome, joined[start:]))
        past = welcome(fleet.join("late"))
        assert len(router.workers()) == limit
        return within, past


def drains(router, limit):
    """Each worker is drained and killed. Only one that is remembered can be undrained."""
    with Ranks(router) as fleet:
        for at in range(limit + 1):
            with fleet.join(f"w{at}") as rank:
                assert welcome(rank) == outcome(send(router, "/drain_worker", {"id": f"w{at}"})) == WORKS
    return tuple(outcome(send(router, "/undrain_worker", {"id": id})) for id in ("w1", "w0"))


def roles(router, limit):
    """Each worker is given a role and killed. Only one that is remembered has it again when it is back."""

    def role_of(name):
        with fleet.join(name) as rank:
            assert welcome(rank) == WORKS
            return next(each["role"] for each in router.workers() if each["id"] == name)

    with Ranks(router) as fleet:
        for name in map("w{}".format, range(limit + 1)):
            with fleet.join(name) as rank:
                assert welcome(rank) == WORKS
                with begin(router, "/set_worker_role", {"id": name, "role": "decode"}) as call:
                    while name not in (state := wire.decode(rank.recv(), wire.to_worker).state).roles:
                        pass
                    rank.send(wire.encode(wire.Report(1, wire.Stats(), None, applied=wire.AppliedState(state.serial))))
                    assert answer(call) == WORKS
        return tuple(WORKS if (role := role_of(name)) == "decode" else f"it is {role}" for name in ("w1", "w0"))


def routers(rigs, count):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        context, endpoints = stack.enter_context(zmq.Context()), [f"ipc://{folder}/{at}" for at in range(count)]
        unheard = [stack.enter_context(context.socket(zmq.ROUTER)) for _ in endpoints]
        for listener, endpoint in zip(unheard, endpoints, strict=True):
            listener.bind(endpoint)

        def registered(listener):
            return listener.poll(0) and type(wire.decode(listener.recv_multipart()[1], wire.to_router)) is wire.Register

        def is_over():
            unheard[:] = [each for each in unheard if not registered(each)]
            return not unheard or worker.process.poll()

        with Command("worker", rigs.tiny, "--threads", 1, "--router", ",".join(endpoints)) as worker:
            worker.wait_until(is_over, LAUNCH_SECONDS)
            return worker.log() if unheard else WORKS


def groups(router, limit):
    meeting = distributed.TCPStore("127.0.0.1", 0, None, True, timedelta(seconds=REPLY_SECONDS), wait_for_workers=False)
    body = {"master_address": "127.0.0.1", "master_port": meeting.port, "rank_offset": 1, "world_size": 2}
    path, trainers = "/init_weights_update_group", []

    def join(name):
        with begin(router, path, body | {"group_name": name, "backend": "gloo"}) as call:
            trainers.append(
                distributed.ProcessGroupGloo(distributed.PrefixStore(f"{name}/{name}//cpu/", meeting), 0, 2)
            )
            return answer(call)

    (within,) = {join(f"g{at}") for at in range(limit)}
    return within, outcome(send(router, path, body | {"backend": "gloo"}))


def launch(model, *flags):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        flags += "--port", 0, "--worker-endpoint", f"ipc://{folder}/router"
        with Command("router", model, *flags) as router:
            router.wait_until(lambda: router.process.poll() or "Ready at" in router.log(), LAUNCH_SECONDS)
            return router.log() if router.process.poll() else WORKS


def cluster_key(rigs, length):
    return launch(rigs.tiny, "--cluster-key", "k" * length)


def config(key):
    """A router reads it as a worker does, and needs no weights."""

    def attempt(rigs, size):
        folder = shutil.copytree(rigs.tiny, rigs.folder / f"{key}-{size}")
        (folder / "config.json").write_text(json.dumps(FAMILIES["mixtral"] | {key: size}))
        return launch(folder)

    return around(attempt)


def aliases(rigs, size):
    """One word over and over, which is what takes longest to write out."""
    start, size = "lora_paths: [&a [" + "a," * 1022 + "a], ", size - len("lora_paths") - 1
    (path := rigs.folder / "config.yaml").write_text(start + "*a," * (size // 1024 - 1) + "a," * (size % 1024) + "]")
    try:
        read_config(path, by_name(SETTINGS))
    except LaunchError as error:
        return str(error)
    return WORKS


def batch_line(rigs, limit):
    start = b'{"custom_id":"%d","url":"/v1/completions","body":{"prompt":"Hi","user":"'
    lines = [(start % size).ljust(size - 3) + b'"}}\n' for size in (limit + 1, 3 * limit, limit)]
    (source := rigs.folder / "in.jsonl").write_bytes(b"".join(lines))
    flags = "--prefill-workers", 0, "--threads", 1, "-i", source, "-o", (target := rigs.folder / "out.jsonl")
    with Command("run-batch", rigs.tiny, *flags) as job:
        assert job.process.wait(LAUNCH_SECONDS) == 0, job.log()
    past, far_past, within = (msgspec.json.decode(row)["error"] for row in target.read_bytes().splitlines())
    assert far_past == past
    return within or WORKS, past["message"]


CASES = [
    Case("--max-queued-requests", "samples", "mocked", queued_requests, "429 .*at most #"),
    Case("--max-queued-tokens", "samples", "mocked", queued_tokens, "429 .*at most #", 128),
    Case("--max-mask-bytes", "set lower", "served", masks, "400 .*--max-mask-bytes"),
    Case("--max-total-mask-bytes", "set lower", "served", total_masks, "503 .*--max-total-mask-bytes"),
    Case("--max-mask-bytes", "counted", "own", counted_masks(1 << 40), "budget of # bytes"),
    Case("--max-total-mask-bytes", "counted", "own", counted_masks(1 << 27), "over # bytes of masks"),
    Case("Layers of a model", "a config", "own", config("num_hidden_layers"), "at most #"),
    Case("Experts in a layer", "a config", "own", config("num_local_experts"), "at most #"),
    Case("All stored responses", "in memory", "mocked", stored_responses, "404 .*gave way to newer", 320),
    Case("Ranks on one router", "sockets", "bare", ranks, "already has # workers", 1024),
    Case("Drains", "killed workers", "bare", drains, "404 .*no worker w0"),
    Case("Drains", "changed roles", "bare", roles, "it is null"),
    Case("Characters in a config file's keys and values", "aliases", "own", around(aliases), "limit of # char", 128),
    Case("Routers that one worker serves", "sockets", "own", around(routers), "the limit is #"),
    Case("Trainers' process groups", "joining", "bare", groups, "400 .*in # groups already"),
    Case("a random key of at least # characters", "cluster", "own", around(cluster_key, -1), "at least # characters"),
    Case("A request's body", "a batch's line", "own", batch_line, "longer than the limit of # bytes", 512),
]
