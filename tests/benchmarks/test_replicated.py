"""A fleet with two of everything keeps its streams through faults and an upgrade, and the check can tell if not."""

import asyncio
import json
import signal
from collections import Counter

import pytest
import uvloop

from baton.cli import status
from benchmarks.replicated.clients import Clients
from benchmarks.replicated.faults import outlive
from benchmarks.replicated.fleet import running_fleet
from benchmarks.replicated.transcript import Transcript
from benchmarks.soak.checkpoints import write_tiny_model
from benchmarks.soak.fault import Fault

KINDS = "router", "decode worker", "prefill worker", "etcd member", "KV store"
NEW_RELEASE = "99.0"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.slow
def test_streams_outlive_a_kill_and_a_freeze_of_every_kind_of_member(model, tmp_path):
    totals = uvloop.run(outlive(model, tmp_path / "log", 12, new_tokens=200))
    assert totals["faults"] == 12 and all(totals[f"open streams hit, {kind}"] for kind in KINDS)
    assert all(totals[f"{verb}, {kind}"] for verb in ("kills", "freezes") for kind in KINDS)
    assert min(
        totals[name] for name in ("reconnections by Last-Event-ID", "failovers", "exact streams", "control calls")
    )


@pytest.mark.slow
def test_a_rolling_upgrade_under_load_changes_no_stream(model, tmp_path, capsys):
    """The steps of docs/operations.md. The new release is this code under another number."""
    (metadata := tmp_path / f"baton_serve-{NEW_RELEASE}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: baton-serve\nVersion: {NEW_RELEASE}\n")

    async def releases(fleet):
        await asyncio.to_thread(status.run, ["--url", fleet.routers[0].url, "--json"])
        shown = json.loads(capsys.readouterr().out)
        return Counter(each["release"] == NEW_RELEASE for each in shown["workers"] + shown["routers"])

    async def upgrade():
        async with running_fleet(model, tmp_path / "log") as fleet:
            clients = Clients(fleet, new_tokens=200, seed=0)
            async with clients.running(4):
                for member in fleet.workers + fleet.routers:
                    await fleet.until(lambda member=member: clients.midway(member.url), "a stream")
                    if member in fleet.workers:
                        url, body = f"{fleet.routers[0].url}/drain_worker", {"id": fleet.ranks(member)[0]["id"]}
                        async with fleet.session.post(url, json=body) as response:
                            assert response.status == 200, await response.text()
                    await asyncio.to_thread(member.signal, signal.SIGTERM)
                    member.start(str(tmp_path))
                    await fleet.until_it_serves(member)
                    await fleet.until_whole()
                    if member is fleet.workers[-1]:
                        assert await releases(fleet) == {True: 3, False: 2}
            await fleet.until_at_rest()
            assert (await releases(fleet))[True] == 5 and clients.totals["exact streams"]

    uvloop.run(upgrade())


def transcript(*groups, id="a"):
    said = Transcript()
    for number, tokens in enumerate(groups):
        part = {"index": 0, "text": "", "token_ids": tokens, "logprobs": None, "finish_reason": None}
        said.add({"id": id[number % len(id)], "choices": [part]})
    return said


def test_the_check_allows_another_grouping_and_nothing_else():
    transcript([1], [2, 3]).check(undisturbed := transcript([1, 2], [3]))
    for groups in ([[1, 2], [2, 3]], [[1], [3]], [[1, 2]], [[1, 2, 4]], []):
        with pytest.raises(Fault, match="differs in its tokens"):
            transcript(*groups).check(undisturbed)
    with pytest.raises(Fault, match="changed its id"):
        transcript([1], [2], id="ab")
    for event in ({"error": {"message": "lost"}}, {"type": "response.created", "sequence_number": 1}):
        with pytest.raises(Fault):
            Transcript().add(event)
