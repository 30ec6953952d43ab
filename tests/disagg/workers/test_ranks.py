"""However a model is divided among ranks, the bits are those of one rank."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from engine.request import Grammar, SamplingParams
from tests.checkpoints import EOS, tiny_model
from tests.engines import mixed_jobs, replies_of
from tests.fleet import SMALL_MODEL, Command, Fleet
from tests.heads import drafter_settings
from tests.served import ALL_REMOTE, as_flags, assert_all_pages_come_back, assert_same_bits, served

DIGITS = Grammar("regex", "([0-9]{3}-){9}", (EOS,))
JOBS = [*mixed_jobs(count=9, new_tokens=14), ([4] * 20, SamplingParams(30, stop_token_ids=(EOS,), grammar=DIGITS))]
DP_ATTENTION = ("--dp-size", 2, "--enable-dp-attention")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Sizes that two ranks cannot halve evenly, biases, and both kinds of MLP."""
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 21, "mlp_only_layers": [1]}
    shape = {"intermediate_size": 87, "attention_bias": True, "num_hidden_layers": 3}
    return {
        "dense": tiny_model(tmp_path_factory.mktemp("dense"), "Qwen3", hidden_size=51, **shape),
        "experts": tiny_model(tmp_path_factory.mktemp("experts"), "Qwen3Moe", **experts, **shape),
    }


@pytest.mark.parametrize(
    ("kind", "flags", "prefill_ranks", "decode_ranks"),
    [
        ("dense", ("--dp-size", 2), 1, 2),
        ("dense", (*DP_ATTENTION, "--tp-size", 2), 1, 2),
        ("dense", ("--tp-size", 2), 1, 2),
        ("experts", (*DP_ATTENTION, "--prefill-tp-size", 2), 2, 2),
        ("experts", ("--tp-size", 2, "--dp-size", 2, "--prefill-workers", 0, "--disable-graph"), 0, 4),
    ],
    ids=str,
)
@pytest.mark.slow_except("experts")
def test_replies_are_those_of_one_rank(models, kind, flags, prefill_ranks, decode_ranks):
    with Fleet(models[kind], *ALL_REMOTE, *flags) as fleet:
        assert_same_bits(served(fleet, JOBS), replies_of(models[kind], JOBS))
        assert_all_pages_come_back(fleet)
        ranks = fleet.workers()
        assert sorted(each["rank"] for each in ranks) == sorted([*range(prefill_ranks), *range(decode_ranks)])
        assert len({each["pid"] for each in ranks}) == len(ranks)
        maps = [Path(f"/proc/{each['pid']}/maps").read_text() for each in ranks if each["role"] != "prefill"]
        assert {"memfd:baton-ranks" in each for each in maps} == {flags != ("--dp-size", 2)}
        assert all(each["pages_cached"] for each in ranks), "a rank had no work"
        assert (fleet.metric("baton_kv_transfer_bytes_total") > 0) == bool(prefill_ranks)
    assert not any(psutil.pid_exists(each["pid"]) for each in ranks)


@pytest.mark.slow
def test_a_head_drafts_the_same_beside_a_divided_target(target, tmp_path):
    settings = {**drafter_settings("EAGLE3", tmp_path), "speculative_num_steps": 2}
    one_rank = replies_of(target, JOBS, **settings)
    with Fleet(target, *ALL_REMOTE, "--tp-size", 2, "--prefill-tp-size", 2, *as_flags(settings)) as fleet:
        infos = served(fleet, JOBS)
    assert_same_bits(infos, one_rank)
    assert [info["spec_accept_token_num"] for info in infos] == [each.stats.accepted_tokens for each in one_rank]
    assert sum(each.stats.accepted_tokens for each in one_rank) > 0


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--tp-size", 2), "3 KV heads cannot be divided among 2"),
        (("--tp-size", 4, *DP_ATTENTION), "--tp-size must equal --dp-size"),
        (("--device", "reference", *DP_ATTENTION), "cannot share a model among ranks exactly"),
    ],
)
def test_a_division_that_cannot_work_stops_the_launch(flags, reason):
    with Command("serve", "--model-path", SMALL_MODEL, "--port", 0, "--prefill-workers", 0, *flags) as command:
        assert command.process.wait(120) == 1
        assert reason in command.log()
        assert "Traceback" not in command.log()


@pytest.mark.parametrize(
    ("flags", "blow", "busy"),
    [
        (DP_ATTENTION, signal.SIGKILL, True),
        (DP_ATTENTION, signal.SIGSTOP, True),
        (("--tp-size", 2), signal.SIGSTOP, True),
        (("--tp-size", 2), signal.SIGSTOP, False),
    ],
    ids=["killed", "wedged", "wedged follower", "wedged while idle"],
)
@pytest.mark.slow
def test_a_lost_rank_takes_its_group_out_of_service_and_no_request_with_it(models, flags, blow, busy):
    model, jobs = models["dense"], mixed_jobs(count=2, new_tokens=300)
    with Fleet(model, *flags, "--prefill-workers", 0, "--worker-timeout", 2) as fleet, ThreadPoolExecutor(1) as pool:
        pids = [each["pid"] for each in sorted(fleet.workers(), key=lambda each: each["rank"])]
        if busy:
            replies = pool.submit(served, fleet, jobs)
            fleet.wait_until(lambda: all(each["running"] for each in fleet.workers()))
        os.kill(pids[1], blow)

        def gone():
            assert fleet.get("/health").status_code == 200
            return not any(map(psutil.pid_exists, pids)) and not {each["pid"] for each in fleet.workers()} & {*pids}

        fleet.wait_until(gone)
        fleet.wait_until(lambda: [each["state"] for each in fleet.workers()] == ["ready"] * 2, 120)
        infos = replies.result(120) if busy else served(fleet, jobs)
        assert_same_bits(infos, replies_of(model, jobs))
        assert all(bool(info["num_failovers"]) == busy for info in infos)
