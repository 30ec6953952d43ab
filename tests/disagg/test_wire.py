"""Releases of one protocol version share a fleet: a later one may add to the wire, and may change nothing on it."""

from collections import Counter
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from baton.sim.cluster import Cluster
from baton.sim.layout import Layout, Workers
from baton.sim.models import VOCAB
from disagg import wire
from disagg.routing.record import Submission
from disagg.transfer import messages
from engine.limits import Limits
from engine.request import SamplingParams
from engine.settings import Settings
from tests.simulated import expected_reply

LIMITS = Limits(context_length=64, pages=64, page_size=4, rows=4, step_tokens=64)
PROMPT, PARAMS = [index % VOCAB for index in range(20)], SamplingParams(max_new_tokens=20)
RECORDED = Path(__file__).with_name(f"wire-{wire.PROTOCOL_VERSION}.txt")
_NOT_STRUCTS = {"counters", "tensor_shapes", "logit_bias", "roles", "adapters"}


def with_new_fields(value, spared):
    if isinstance(value, list | tuple):
        return [with_new_fields(each, spared) for each in value]
    if isinstance(value, dict):
        kept = {key: each if key in spared else with_new_fields(each, spared) for key, each in value.items()}
        return kept | {"added later": [1, {"a": None}]}
    return value


def served(monkeypatch, rewrite):
    """With every frame of every link rewritten, as if its sender were of a later release."""
    encode = wire.encode

    def as_later(message):
        frame = encode(message)
        return frame[:1] + msgspec.msgpack.encode(rewrite(msgspec.msgpack.decode(frame[1:])))

    monkeypatch.setattr(wire, "encode", as_later)
    workers = Workers("prefill", 1, LIMITS), Workers("decode", 1, LIMITS)
    with Cluster(Layout(workers, Settings.of(local_prefill_tokens=0), vocab_size=VOCAB), checked=True) as cluster:
        records = [
            cluster.fleet.submit(Submission(str(seed), PROMPT, SamplingParams(20, seed=seed))) for seed in (0, 1)
        ]
        cluster.clock.run(deadline=2.0)
        assert [member.registration.session for member in cluster.fleet.membership.ready()] == [1, 1]
        return records, cluster.counters()


def test_fields_of_a_later_release_change_nothing(monkeypatch):
    (record, _), counters = served(monkeypatch, lambda fields: with_new_fields(fields, _NOT_STRUCTS | {"params"}))
    assert record.tokens == expected_reply(PROMPT, PARAMS, 64).tokens
    assert counters["kv_transfer_bytes"] and not counters.get("dropped_messages")


def test_commands_of_a_later_release_are_counted_and_end_no_session(monkeypatch):
    def every_third_heartbeat(fields):
        is_chosen = fields["type"] == "Heartbeat" and fields["number"] % 3 == 0
        return fields | {"type": "Novelty"} if is_chosen else fields

    (record, _), counters = served(monkeypatch, every_third_heartbeat)
    assert record.tokens == expected_reply(PROMPT, PARAMS, 64).tokens
    assert counters["dropped_messages"] and not record.failovers


@pytest.mark.parametrize(
    "novelty", [{"typical_p": 0.5}, {"grammar": {"kind": "lark", "source": "", "end_token_ids": []}}]
)
def test_a_request_that_needs_a_later_worker_fails_alone_and_gets_no_other_reply(monkeypatch, novelty):
    def second_request(fields):
        if fields["type"] == "Submit" and fields["request"]["params"].get("seed"):
            fields["request"]["params"] |= novelty
        return fields

    (usual, novel), _ = served(monkeypatch, second_request)
    assert usual.tokens == expected_reply(PROMPT, PARAMS, 64).tokens
    assert (novel.tokens, novel.finish.reason) == ([], "error") and "upgrade workers first" in novel.finish.message


@pytest.mark.parametrize("kind", [wire.Refused, wire.Mismatch])
def test_a_refusal_keeps_its_kind(kind):
    with pytest.raises(wire.Refused, match="why") as raised:
        wire.read_from_router(wire.encode(kind("why")), Counter())
    assert raised.type is kind


def fields_on_the_wire():
    """One line for each field of each message, at any depth."""
    lines, met = set(), set()

    def shape(info):
        match info:
            case inspect.StructType():
                name = info.tag or info.cls.__name__
                fields = () if name in met else info.fields
                met.add(name)
                for index, each in enumerate(fields):
                    key = index if info.array_like else each.encode_name
                    lines.add(f"{name} {'needs' if each.required else 'has'} {key}: {shape(each.type)}")
                return name
            case inspect.LiteralType():
                return "|".join(info.values)
        inner = [getattr(info, each, None) for each in ("type", "item_type", "key_type", "value_type")]
        inner += [*getattr(info, "types", ()), *getattr(info, "item_types", ())]
        return f"{type(info).__name__.removesuffix('Type')}({', '.join(map(shape, filter(None, inner)))})"

    for decoder in (wire.to_router, wire.to_worker, wire.to_rank, messages.to_decode, messages.to_prefill):
        shape(inspect.type_info(decoder.type))
    return {line.replace("()", "") for line in lines}


def test_no_field_has_changed_under_this_protocol_version_and_each_new_one_has_a_default():
    """After raising the version, record it with `python -m tests.disagg.test_wire`."""
    recorded, found = set(RECORDED.read_text().splitlines()), fields_on_the_wire()
    assert {line for line in recorded - found if not line.startswith("Grammar needs kind")} == set()
    structs = {line.split()[0] for line in recorded} - {"Grammar"}
    assert {line for line in found - recorded if line.split()[0] in structs and " needs " in line} == set()


if __name__ == "__main__":
    RECORDED.write_text("".join(f"{line}\n" for line in sorted(fields_on_the_wire())))
