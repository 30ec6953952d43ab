"""The limits that a trainer, an operator or a draft head's training meets."""

import io
import json
import os
import select
import signal
import socket
import ssl
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from datetime import timedelta
from functools import partial
from http.client import HTTPResponse, IncompleteRead
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import trustme
from safetensors.torch import save
from torch import distributed

from baton import LLM
from baton.bench.load.description import Load
from baton.bench.load.generate import make_requests
from baton.cli import main
from baton.launch.network import listen, url_of
from baton.launch.placeholder import Placeholder
from baton.launch.tls import tls_context
from baton.plan.recommend import Search
from baton.train import corpus
from baton.train.folder import Folder, State
from baton.train.job import Order
from engine.settings import HttpSettings, Settings
from tests.baton.bench.imitation import imitation, usual
from tests.baton.plan.test_predict import scenario
from tests.baton.train.test_job import PROMPTS, Run
from tests.checkpoints import tiny_model
from tests.disagg.routing.bench import Bench
from tests.disagg.weights.support import announcement, ok
from tests.disagg.weights.trainer import weights_of
from tests.fleet import REPLY_SECONDS
from tests.limits.bodies import BRIEF, answer, connection, head
from tests.limits.case import NATIVE, TEXT, WORKS, Case, around, outcome, reaching, send
from tests.limits.fleets import begin
from tests.limits.stilled import after, stilled
from tests.server.streams import all_events

UPLOAD, NORM, EMBEDDING = "/update_weights_from_tensor", "model.norm.weight", "model.embed_tokens.weight"
TRAINER_TIMEOUT, CLIENT_TIMEOUT = "or in a pause. Default: `#`", "without reading its reply. Default: `#`"
_LATE = 6.5  # a connection is checked ten times in each timeout


def _version(fleet):
    return fleet.get("/get_weight_version").json()["weight_version"]


def _upload(fleet, *names, version="1"):
    tensors = weights_of(fleet.model)
    return send(fleet, f"{UPLOAD}?weight_version={version}", save({name: tensors[name] for name in names or tensors}))


def pause(fleet, seconds):
    """The repeated call starts the count again."""
    for each in (seconds / 2, seconds):
        ok(fleet, "/pause_generation")
        fleet.wait(each)
    return WORKS if fleet.get("/ready").status_code == 503 else f"it has ended: {outcome(send(fleet, TEXT, BRIEF))}"


def unfinished_update(fleet, seconds):
    _upload(fleet, NORM).raise_for_status()
    fleet.wait(seconds)
    ended = outcome(fleet.post("/end_weight_update"))
    assert _version(fleet) == ("1" if ended == WORKS else "default")
    return ended


def release(fleet, seconds, pause_seconds=0):
    """A request that came in time is served in the end, either way."""
    ok(fleet, "/release_memory_occupation")
    with begin(fleet, TEXT, BRIEF) as early:
        fleet.wait_until(lambda: fleet.metric("baton_open_requests"))
        if pause_seconds:
            ok(fleet, "/pause_generation")
            fleet.wait(pause_seconds)
            ok(fleet, "/continue_generation")
        fleet.wait(seconds)
        with begin(fleet, TEXT, BRIEF) as late:
            fleet.wait_until(lambda: _is_answered(late) or fleet.metric("baton_open_requests") == 2)
            ok(fleet, "/resume_memory_occupation")
            assert answer(early) == WORKS
            return _whole_answer(late)


def _is_answered(client):
    return bool(select.select([client], [], [], 0)[0])


def _whole_answer(client):
    text = answer(client)
    return text + client.recv(1 << 16).decode() if text.endswith("\r\n\r\n") else text


def _join(fleet, seconds=0):
    """The answer, and the trainer's end of the group, which it makes so long after the router has come to meet it."""
    meeting = distributed.TCPStore("127.0.0.1", 0, None, True, timedelta(seconds=REPLY_SECONDS), wait_for_workers=False)
    body = {"master_address": "127.0.0.1", "master_port": meeting.port, "rank_offset": 1, "world_size": 2}
    with begin(fleet, "/init_weights_update_group", body | {"group_name": "trainer", "backend": "gloo"}) as call:
        fleet.wait_until(meeting.num_keys, REPLY_SECONDS)
        fleet.wait(seconds)
        store = distributed.PrefixStore("trainer/trainer//cpu/", meeting)
        group = None if _is_answered(call) else distributed.ProcessGroupGloo(store, 0, 2)
        return _whole_answer(call), (group, meeting)


def _broadcast(fleet, group, name, seconds=0, **fields):
    """One bucket, whose tensor comes so long after its call."""
    body = announcement(fleet.model, [name]) | fields
    with begin(fleet, "/update_weights_from_distributed", body) as call:
        fleet.wait_until(lambda: any(fleet.weights.glob("*.safetensors")))
        fleet.wait(seconds)
        if not _is_answered(call):
            group.broadcast(weights_of(fleet.model)[name].bfloat16(), 0).wait(timedelta(seconds=REPLY_SECONDS))
        return _whole_answer(call)


def late_tensor(fleet, seconds):
    _, (group, _meeting) = _join(fleet)
    return _broadcast(fleet, group, NORM, seconds)


def between_buckets(fleet, seconds):
    """The second bucket waits for any commit that the silence began."""
    _, (group, _meeting) = _join(fleet)
    assert _broadcast(fleet, group, NORM, weight_version="1") == WORKS
    fleet.wait(seconds)
    assert _broadcast(fleet, group, EMBEDDING) == WORKS
    return WORKS if (version := _version(fleet)) == "default" else f"version {version} is served"


def slow_upload(fleet, seconds):
    """Bytes keep coming, so it is the whole that is timed."""
    data = save(weights_of(fleet.model))
    with connection(fleet, head(f"{UPLOAD}?weight_version=1", len(data)) + data[:-10]) as call:
        fleet.wait_until(lambda: any(fleet.weights.glob("*.safetensors")))
        for at in range(-10, 0):
            fleet.wait(seconds / 10)
            if not _is_answered(call):
                call.sendall(bytes([data[at]]))
        ended = _whole_answer(call)
    fleet.post("/end_weight_update")
    assert _version(fleet) == ("1" if ended == WORKS else "default")
    return ended


def unread_reply(fleet, seconds):
    """Of megabytes, which the sockets cannot hold."""
    fleet.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    sampling = {"max_new_tokens": 250, "ignore_eos": True, "n": 4}
    body = {"input_ids": [5], "sampling_params": sampling, "return_logprob": True, "token_ids_logprob": [*range(128)]}
    with connection(fleet, b"") as client, HTTPResponse(client) as reply:
        fleet.wait(5.5)  # so the stall begins just before a check, which is the worst time
        client.sendall(head(NATIVE, len(data := json.dumps(body).encode())) + data)
        fleet.wait_until(lambda: _is_answered(client), REPLY_SECONDS)
        time.sleep(0.5)  # the kernel fills its buffers in real time, and that would count as reading
        fleet.wait(seconds)
        reply.begin()
        try:
            lengths = [len(each["output_ids"]) for each in json.loads(reply.read())]
        except (IncompleteRead, ConnectionResetError):
            assert fleet.metric("baton_stalled_clients_total", stopped="reading") == 1
            return "it is cut off"
    return WORKS if lengths == [250] * 4 else f"it has {lengths} tokens"


def shutdown(fleet, seconds):
    """The worker is frozen until then."""
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 8, "ignore_eos": True}}
    with ThreadPoolExecutor(1) as pool:
        fleet.process.send_signal(signal.SIGSTOP)
        stream = pool.submit(all_events, fleet, NATIVE, **body)
        fleet.wait_until(lambda: fleet.metric("baton_open_requests"))
        fleet.signal.received = True
        fleet.wait(seconds)
        fleet.process.send_signal(signal.SIGCONT)
        finish = stream.result(REPLY_SECONDS)[-1]["meta_info"]["finish_reason"]
    return WORKS if finish["type"] == "length" else json.dumps(finish)


def kept_checkpoints(rigs, limit):
    """While the fourth update is open."""
    with stilled(rigs.tiny) as fleet:
        for version in "123":
            _upload(fleet, version=version).raise_for_status()
        _upload(fleet, NORM, version="4").raise_for_status()
        with suppress(AssertionError):  # the older ones are deleted in the background
            fleet.wait_until(lambda: len([*fleet.weights.glob("*.safetensors")]) <= limit)
        return len([*fleet.weights.glob("*.safetensors")])


# TLS


def _certified(rigs):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path := rigs.folder / "tls.pem")
    return {"ssl_certfile": str(path)}


def _secure_get(plain, version=ssl.TLSVersion.TLSv1_3):
    """Any answer will do, since a server that is starting gives a 503."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_ciphers("ALL:@SECLEVEL=0")  # or the client itself would refuse an old version
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        context.minimum_version = context.maximum_version = version
    try:
        with context.wrap_socket(plain) as client:
            client.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
            return WORKS if client.recv(8) == b"HTTP/1.1" else "it is closed"
    except OSError as error:
        return f"it is closed: {error}"


def slow_handshake(fleet, seconds):
    with connection(fleet, b"") as plain:
        fleet.wait(seconds)
        return _secure_get(plain)


@contextmanager
def _starting(rigs):
    """A connection to a server that is still starting. It has the context that serves later on, and sends alerts."""
    with listen("127.0.0.1", 0) as port, ExitStack() as stack:
        stack.callback(Placeholder(port, tls_context(HttpSettings(**_certified(rigs)))).hand_over)
        yield stack.enter_context(connection(SimpleNamespace(url=url_of(port, "https")), b""))


def tls_version(rigs, number):
    with _starting(rigs) as plain:
        return _secure_get(plain, ssl.TLSVersion[f"TLSv{number:.1f}".replace(".", "_")])


def first_handshake(rigs, seconds):
    """In real time, which load can only lengthen. So the socket's own timeout shows that it is not late."""
    start, given = time.monotonic(), []

    def note(context, plain, wrap=ssl.SSLContext.wrap_socket, **options):
        given.append(plain.gettimeout())
        return wrap(context, plain, **options)

    with patch.object(ssl.SSLContext, "wrap_socket", note), _starting(rigs) as plain:
        end = "it is closed" if plain.recv(1) == b"" else "it has spoken"
    assert given == [seconds]
    return WORKS if (lasted := time.monotonic() - start) >= seconds else f"it lasted {lasted} s", end


# Weights


def _update(fleet, data):
    """Afterwards it has its own weights again."""
    updated = outcome(send(fleet, UPLOAD, data))
    send(fleet, UPLOAD, save(weights_of(fleet.model))).raise_for_status()
    return updated


def floats(fleet, bits):
    """torch has no floats of 128 bits, so those are other bytes under that name."""
    tensors = weights_of(fleet.model)
    if bits == 128:
        data = save(tensors | {NORM: torch.zeros(2 * len(tensors[NORM]), dtype=torch.float64)})
        size = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + size])
        header[NORM] |= {"dtype": "F128", "shape": tensors[NORM].shape}
        return _update(fleet, len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + data[8 + size :])
    dtypes = {8: [torch.float8_e4m3fn], 16: [torch.float16, torch.bfloat16], 64: [torch.float64]}[bits]
    (updated,) = {_update(fleet, save({name: each.to(dtype) for name, each in tensors.items()})) for dtype in dtypes}
    return updated


def finite(within, past):
    """One value of all the model's is changed."""

    def attempt(fleet, value):
        tensors = {name: each.double() for name, each in weights_of(fleet.model).items()}
        tensors[EMBEDDING][-1, -1] = value
        return _update(fleet, save(tensors))

    return lambda fleet, _: (attempt(fleet, past), attempt(fleet, within))[::-1]


def trl_bucket(_, limit):
    from baton.trl import _buckets  # TRL is slow to import

    mebibyte = torch.zeros(1 << 19, dtype=torch.bfloat16)
    return len(next(_buckets((str(at), mebibyte) for at in range(2 * limit >> 20)))) << 20


# train-draft


def _about(words, shape, measure, below, above, mebibytes=64):
    """`measure(rigs)` gives the most that it comes to, which must be between those multiples of the limit."""

    def trial(rigs, limit):
        most = measure(rigs)
        return tuple(WORKS if most >= each * limit else f"it stops at {most}" for each in (below, above))

    return Case(words, shape, "own", trial, "it stops at", mebibytes)


def recorded_bytes(free):
    """Over three rounds of the longest replies, 4,096 wide, in sparse files on a disk with so much room."""
    states = torch.empty(2047, 3 * 4096, dtype=torch.bfloat16, device="meta")
    sample, state, sizes = corpus.Sample(torch.zeros(1), 1, states), State(kind="", prompts=""), []

    def used():
        return sum(path.stat().st_size for path in folder.path.glob("*/replies-*"))

    def write(path, shard):
        path.touch()
        os.truncate(path, shard["states"].nbytes)
        sizes.append(used())

    disk = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=free - used()))
    with (
        tempfile.TemporaryDirectory() as path,
        (folder := Folder(Path(path))).claimed(),
        patch.multiple(corpus, write_tensors=write, shutil=disk),
    ):
        for _ in range(3):
            state.first_fresh_shard = state.shards
            writer = corpus.CorpusWriter(folder, state, Order.most_disk_bytes)
            for _ in range(free // states.nbytes):
                writer.add(sample)
                if writer.shard_is_full or writer.is_full:
                    writer.flush()
                if writer.is_full:
                    break
    return max(sizes)


def unsaved_seconds(phase):
    """The most that a kill in that phase would lose. Replies are short, since those in progress are lost as well."""

    def measure(rigs):
        model = tiny_model(rigs.folder / f"target-{phase}", num_hidden_layers=4, max_position_embeddings=16)
        order = Order(Settings.of(model_path=str(model), threads=1), rigs.folder / phase, 100, prompts=PROMPTS)
        path, losses, threads = order.output / "baton-training/state.json", [], torch.get_num_threads()

        def watch(run):
            if run.phases[-1] == phase:
                losses.append(run.now - (json.loads(path.read_text())["seconds"] if path.exists() else 0))

        try:
            Run(order, watch)()
        finally:
            torch.set_num_threads(threads)
        return max(losses)

    return measure


# Operators


def _crashed(count):
    record = (bench := Bench("a")).submit()
    for session in range(2, 2 + count):
        bench.join("a", session=session)
    return record


def isolation(_, limit):
    return tuple("it runs alone" if _crashed(count).request.alone else WORKS for count in (limit - 1, limit))


def failure(_, limit):
    first = next(count for count in range(99) if _crashed(count).request.alone)
    return tuple(end.message if (end := _crashed(first + more).finish) else WORKS for more in (limit - 1, limit))


def failed_requests(_, share=0):
    """Of a hundred, that share fails, and then one more. No share means no flag."""

    def attempt(failures):
        faults, flags = [(500, "no")] * failures, [f"--max-failed-share={share}"] if share else []
        with (
            imitation(lambda body: faults.pop() if body["max_tokens"] == 5 and faults else usual(body)) as server,
            redirect_stderr(io.StringIO()) as printed,
        ):
            load = "--requests", "100", "--output-tokens", "5", "--concurrency", "1"
            status = main(["bench", "--base-url", server.url, *load, *flags])
        return f"{status} {printed.getvalue()}" if status else WORKS

    return tuple(attempt(round(100 * share) + more) for more in (0, 1))


def shared_block(rigs, _):
    """Of two prompts that have the same first id."""
    line = {"timestamp": 0, "input_length": 1000, "output_length": 1}
    (path := rigs.folder / "trace.jsonl").write_text("\n".join(json.dumps(line | {"hash_ids": [1, n]}) for n in (2, 3)))
    prompts = [each.tokens(range(1 << 30)) for each in make_requests(Load(kind="trace", trace=str(path)))]
    return next(at for at, (one, other) in enumerate(zip(*prompts, strict=True)) if one != other)


def advice(_, percent):
    """The predictions are given."""

    def predict(tried):
        goodput = 100 + percent * bool(tried.settings.fleet.prefill_workers)
        return Mock(summary=Mock(goodput=goodput, output_tokens_per_second=0))

    with patch("baton.plan.recommend.predict", predict):
        best = Search(scenario({}), Mock()).run(2, [512], [0])
    return WORKS if best.is_colocated else "prefill workers are advised"


def library_reply(rigs, _):
    with LLM(str(rigs.tiny), prefill_workers=0, threads=1, max_total_tokens=1024, use_tqdm=False) as llm:
        return len(llm.generate("Hi", ignore_eos=True).token_ids)


_SILENT, _ABANDONED = "400 (?s:.*)silent for # s", "503 (?s:.*)gone silent"
_FLOATS, _MOST = "floats of # to 64 bits", torch.finfo(torch.bfloat16).max

CASES = [
    after(TRAINER_TIMEOUT, "a pause", pause, f"it has ended: {WORKS}"),
    after(TRAINER_TIMEOUT, "an unfinished update", unfinished_update, _SILENT),
    after(TRAINER_TIMEOUT, "joining", lambda fleet, seconds: _join(fleet, seconds)[0], _SILENT),
    after(TRAINER_TIMEOUT, "inside a bucket", late_tensor, _SILENT),
    after(TRAINER_TIMEOUT, "a release", release, _ABANDONED),
    after(TRAINER_TIMEOUT, "a release, from the end of a pause", partial(release, pause_seconds=200), _ABANDONED),
    after("leave tensors out. Default: `#`", "between buckets", between_buckets, "version 1 is served"),
    after("after a SIGTERM. Default: `#`", "a stream", shutdown, '"abort".*shutting down'),
    after(CLIENT_TIMEOUT, "a bucket", slow_upload, "408 (?s:.*)within # s", late=_LATE),
    after(CLIENT_TIMEOUT, "an unread reply", unread_reply, "it is cut off", late=_LATE),
    after(CLIENT_TIMEOUT, "a handshake", slow_handshake, "it is closed", settings=_certified),
    Case("or # while the server is starting", "a handshake", "own", first_handshake, "it is closed", 256),
    Case("with TLS # or later", "a handshake", "own", around(tls_version, -0.1), "ALERT_PROTOCOL_VERSION", 256),
    Case("room for # checkpoints", "four updates", "own", reaching(kept_checkpoints), "stops at #", 512),
    Case(_FLOATS, "narrowest", "served", around(floats, -8), "400 .*weights must be one of"),
    Case("floats of 16 to # bits", "widest", "served", around(floats, 64), "400 .*is f128; weights must"),
    Case(_FLOATS, "too large once rounded", "served", finite(_MOST, 1.01 * _MOST), "400 .*not finite"),
    Case(_FLOATS, "infinite", "served", finite(-_MOST, -torch.inf), "400 .*not finite"),
    Case(_FLOATS, "not a number", "served", finite(0, torch.nan), "400 .*not finite"),
    Case("in buckets of about #", "TRL", "own", reaching(trl_bucket), "stops at #", 1024),
    _about("up to about # or half", "a large disk", lambda _: recorded_bytes(1 << 40), 1, 1.03, 256),
    _about("GiB or # the free space", "a small disk", lambda _: recorded_bytes(8 << 30) / (8 << 30), 1, 1.1, 256),
    _about("a kill loses about # seconds", "generating", unsaved_seconds("Generating"), 1, 1.1, 1024),
    _about("a kill loses about # seconds", "training", unsaved_seconds("Training"), 1, 1.1, 1024),
    Case("one that was on # lost workers", "restarts", "own", isolation, "it runs alone"),
    Case("runs alone, and fails after # more", "restarts", "own", failure, "workers in a row were lost"),
    Case("is # if any request fails", "bench", "own", lambda it, _: failed_requests(it), "^# (?s:.*)1 of 100", 256),
    Case("as with `--max-failed-share #`", "bench", "own", failed_requests, "^1 (?s:.*)of 100 requests failed", 256),
    Case("equal blocks of # tokens", "a trace", "own", reaching(shared_block), "stops at #"),
    Case("only if they gain over #%", "two devices", "own", around(advice, 0.01), "prefill workers are advised"),
    Case("where `max_tokens` is # by default", "LLM", "own", reaching(library_reply), "stops at #", 512),
]
