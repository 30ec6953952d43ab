"""Pauses and updates at chosen steps of a real fleet, whose workers step only when the test lets them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from engine.request import Grammar, SamplingParams
from tests.checkpoints import EOS, tiny_model
from tests.disagg.planted import planted
from tests.engines import replies_of
from tests.fleet import REPLY_SECONDS, Fleet
from tests.served import ALL_REMOTE, assert_all_pages_come_back, assert_same_bits, body

PROMPT = random.Random(0).choices(range(256), k=56)  # three chunks for the prefill worker, and a tail
DIGITS = Grammar("regex", "([0-9]{3}-){40}", (EOS,))
PENALTY = {"repetition_penalty": 1.2, "repetition_counts_prompt": False}  # a restart must not take output for prompt
SAMPLED = SamplingParams(11, top_k=9, top_p=0.9, **PENALTY, seed=3, mask="support", top_logprobs=2)
CONSTRAINED = SamplingParams(11, top_p=0.8, stop_token_ids=(EOS,), grammar=DIGITS, mask="selected")
LONG = SamplingParams(60, top_k=9, frequency_penalty=0.2, seed=5, mask="support")
ROWS = ("output_token_logprobs", "output_token_sampling_mask", "output_token_sampling_logprobs")

# Steps of the prefill and the decode worker. The model drafts for itself: after the first token, a step gives three.
MOMENTS = {
    "queued": (0, 0),
    "mid-prefill": (1, 0),
    "mid-transfer": (2, 0),
    "on the first token": (3, 1),
    "after a burst": (3, 2),
    "on the last token": (3, 4),
}


class Gated:
    def __init__(self, fleet, gate, pool):
        self.fleet, self._gate, self.pool = fleet, gate, pool

    def steps(self):
        return {each["role"]: each["counters"].get("steps", 0) for each in self.fleet.workers()}

    def allow(self, prefill, decode):
        steps = self.steps()
        allowed = {"prefill": steps["prefill"] + prefill, "decode": steps["decode"] + decode}
        self._gate.with_suffix(".new").write_text(json.dumps(allowed))
        self._gate.with_suffix(".new").rename(self._gate)
        return allowed

    def call(self, route, **fields):
        response = self.fleet.post(route, fields)
        assert response.status_code == 200, response.text

    def start(self, params, prefill, decode, prompt=PROMPT):
        """Gives the reply's future, once the workers have taken these steps for it."""
        assert_all_pages_come_back(self.fleet)
        self.call("/flush_cache")
        unused = bool(prefill and not decode)  # a step that lets the fill begin, and that cannot be taken without it
        allowed = self.allow(prefill, decode + unused)
        reply = self.pool.submit(self.fleet.generate, **body(prompt, params))
        self.fleet.wait_until(lambda: any(each["running"] or each["queued"] for each in self.fleet.workers()))
        allowed["decode"] -= unused
        self.fleet.wait_until(lambda: self.steps() == allowed)
        return reply

    def finish(self, reply):
        self.allow(10**6, 10**6)
        self.call("/continue_generation")
        return reply.result(REPLY_SECONDS)

    def transferred(self):
        return self.fleet.metric("baton_kv_transfer_bytes_total")


@pytest.fixture(scope="module")
def gated(tiny, tmp_path_factory):
    gate = tmp_path_factory.mktemp("turnstile") / "steps"
    gate.write_text(json.dumps({"prefill": 0, "decode": 0}))
    flags = (*ALL_REMOTE, "--chunked-prefill-size", 16, "--speculative-algorithm", "STANDALONE")
    flags += ("--speculative-draft-model-path", tiny, "--speculative-num-steps", 2)
    env = planted("turnstile") | {"TEST_TURNSTILE": str(gate)}
    with ThreadPoolExecutor(2) as pool, Fleet(tiny, *flags, env=env) as fleet:
        yield Gated(fleet, gate, pool)


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """A plain server on other weights."""
    folder = tiny_model(tmp_path_factory.mktemp("retrained"), seed=7)
    with Fleet(folder, "--prefill-workers", 0) as fleet:
        yield folder, fleet


@pytest.fixture
def restored(gated, tiny):
    yield
    gated.call("/update_weights_from_disk", model_path=str(tiny), weight_version="default")


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_retraction_at_any_moment_changes_no_row(gated, tiny, moment):
    reply = gated.start(SAMPLED, *MOMENTS[moment])
    gated.call("/pause_generation", mode="retract")
    assert_all_pages_come_back(gated.fleet)
    gated.call("/flush_cache")
    before = gated.transferred()
    assert not reply.done()
    info = gated.finish(reply)["meta_info"]
    assert_same_bits([info], replies_of(tiny, [(PROMPT, SAMPLED)]))
    assert [len(info[name]) for name in ROWS] == [11] * 3
    assert (info["num_retractions"], gated.transferred() > before) == (1, True)


def test_the_moments_are_what_they_are_called(gated):
    emitted = {}
    for moment, steps in MOMENTS.items():
        before = gated.transferred()
        reply = gated.start(SAMPLED, *steps)
        if steps[0]:
            gated.fleet.wait_until(lambda before=before: gated.transferred() > before)
        gated.call("/pause_generation", mode="abort")
        answer = gated.finish(reply)
        assert answer["meta_info"]["finish_reason"]["type"] == "abort"
        emitted[moment] = len(answer["output_ids"])
    assert list(emitted.values()) == [0, 0, 0, 1, 4, 10]


@pytest.mark.parametrize("params", [SAMPLED, CONSTRAINED], ids=["sampled", "constrained"])
def test_two_retractions_in_a_row_change_no_row(gated, tiny, params):
    reply = gated.start(params, 3, 2)
    for _ in range(2):
        gated.call("/pause_generation", mode="retract")
        gated.call("/pause_generation", mode="retract")
        gated.call("/flush_cache")
        before = gated.transferred()
        gated.allow(1, 1)  # so the second comes in the middle of the rebootstrap
        gated.call("/continue_generation")
        gated.fleet.wait_until(lambda before=before: gated.transferred() > before)
    info = gated.finish(reply)["meta_info"]
    assert_same_bits([info], replies_of(tiny, [(PROMPT, params)]))
    assert info["num_retractions"] == 2


@pytest.mark.parametrize("steps", [2, 5], ids=["mid-prompt", "decoding"])
def test_a_retraction_leaves_one_score_for_each_prompt_token(gated, tiny, steps):
    scored = replace(SAMPLED, score_from=1)  # pages hold no logits, so the decode worker computes all of it
    reply = gated.start(scored, 0, steps)
    gated.call("/pause_generation", mode="retract")
    info = gated.finish(reply)["meta_info"]
    assert_same_bits([info], replies_of(tiny, [(PROMPT, scored)]))
    assert (info["num_retractions"], len(info["input_token_logprobs"])) == (1, len(PROMPT))


@pytest.mark.parametrize("steps", [(1, 0), (3, 2)], ids=["mid-prefill", "decoding"])
def test_a_pause_in_place_holds_the_pages_and_the_newcomers(gated, tiny, steps):
    reply = gated.start(SAMPLED, *steps)
    gated.call("/pause_generation", mode="in_place")
    at_pause = gated.steps()
    gated.allow(10**6, 10**6)
    newcomer = gated.pool.submit(gated.fleet.generate, **body(PROMPT, LONG))
    gated.fleet.wait_until(lambda: gated.fleet.get("/v1/loads").json()["loads"][0]["num_reqs"] == 2)
    gated.call("/flush_cache")
    assert (gated.steps(), gated.fleet.get("/ready").status_code) == (at_pause, 503)
    assert any(each["pages_in_use"] for each in gated.fleet.workers())
    infos = [gated.finish(each)["meta_info"] for each in (reply, newcomer)]
    assert_same_bits(infos, replies_of(tiny, [(PROMPT, SAMPLED), (PROMPT, LONG)]))
    assert infos[0]["num_retractions"] == 0


def test_an_aborted_rollout_resumes_exactly(gated):
    reply = gated.start(LONG, 3, 3)
    gated.call("/abort_request", abort_all=True)
    head = gated.finish(reply)
    tail = gated.fleet.generate(**body(PROMPT, LONG), resume_ids=head["output_ids"])
    whole = gated.fleet.generate(**body(PROMPT, LONG))
    assert len(head["output_ids"]) == 7
    assert [head["meta_info"][name] + tail["meta_info"][name] for name in ROWS] == [whole["meta_info"][n] for n in ROWS]


@pytest.mark.parametrize("paused", [True, False])
def test_after_an_update_old_rows_stay_and_new_ones_are_a_fresh_servers(gated, fresh, restored, paused):
    gated.allow(10**6, 10**6)
    old = gated.fleet.generate(**body(PROMPT, LONG))
    reply = gated.start(LONG, 3, 3)
    if paused:
        gated.call("/pause_generation", mode="retract")
    gated.call("/update_weights_from_disk", model_path=str(fresh[0]), weight_version="v1")
    before = gated.transferred()
    info = gated.finish(reply)["meta_info"]
    new = fresh[1].generate(**body(PROMPT, LONG), resume_ids=old["output_ids"][:7])["meta_info"]
    for name in ROWS:
        assert info[name] == old["meta_info"][name][:7] + new[name] != old["meta_info"][name]
    spans = [{"version": "default", "start": 0, "end": 7}, {"version": "v1", "start": 7, "end": 60}]
    assert (info["weight_versions"], info["weight_version"], gated.transferred() > before) == (spans, "v1", True)


def test_after_an_update_in_place_only_the_paused_request_meets_its_old_pages(gated, fresh, restored):
    reply = gated.start(LONG, 3, 5)
    gated.call("/pause_generation", mode="in_place")
    gated.call("/update_weights_from_disk", model_path=str(fresh[0]), weight_version="v1")
    kept = gated.finish(reply)
    info, ids = kept["meta_info"], kept["output_ids"]
    assert (info["num_retractions"], [span["end"] for span in info["weight_versions"]]) == (0, [13, 60])
    recomputed = fresh[1].generate(**body(PROMPT, LONG), resume_ids=ids[:13])["meta_info"]
    assert info[ROWS[0]][13:] != recomputed[ROWS[0]], "it did not keep its KV"
    for prompt in (PROMPT, PROMPT + ids[:9], PROMPT + ids):
        ours, theirs = (each.generate(**body(prompt, SAMPLED))["meta_info"] for each in (gated.fleet, fresh[1]))
        assert [ours[name] for name in ROWS] == [theirs[name] for name in ROWS]
