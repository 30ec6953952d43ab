"""Buckets that come without a pause are served a whole step at a time, and nothing waits for ever for a trainer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg.weights.steps import Silence, Step
from tests.checkpoints import tiny_model
from tests.disagg.weights.support import LONG, POOL, Weights, assert_serves, load, ok, refused, rows, sample
from tests.disagg.weights.trainer import Remote, split, weights_of
from tests.fleet import Fleet

HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def trainer(launched):
    with Remote(launched[0].url) as trainer:
        trainer.join()
        yield trainer


@pytest.fixture(scope="module")
def second_trainer(second):
    with Remote(second[0].url) as trainer:
        yield trainer


@pytest.fixture
def hasty(second_trainer, impatient):
    """The impatient fleet's trainer, in a new group."""
    second_trainer.join()
    yield second_trainer
    second_trainer.vanish("trainer")


@pytest.fixture
def half_new(fleet, old, new, edited):
    """The new weights in the first half of the tensors."""
    names = split(new.names, 2)[0]
    folder = edited(old.folder, {name: weights_of(new.folder)[name] for name in names})
    load(fleet, folder, "half")
    weights = Weights(folder, rows(fleet))
    load(fleet, old.folder, "0")
    return weights


def test_no_reply_comes_from_part_of_a_step(fleet, trainer, old, new):
    for before, after, versions in ((old, new, "01"), (new, old, "12")):
        for bucket in split(new.names, 3):
            assert_serves(fleet, before, versions[0])
            assert trainer.send(after.folder, bucket, weight_version=versions[1])[0] == 200
        assert_serves(fleet, after, versions[1])


@pytest.mark.parametrize("sign", ["a repeated tensor", "another version", "an end"])
def test_a_step_that_leaves_tensors_out_is_served_when_it_is_over(fleet, trainer, old, new, half_new, sign):
    half, rest = split(new.names, 2)
    for bucket in split(half, 2):
        trainer.send(new.folder, bucket, weight_version="1")
        assert_serves(fleet, old, "0")
    if sign == "an end":
        ok(fleet, "/end_weight_update")
    elif sign == "another version":
        trainer.send(new.folder, rest, weight_version="2")
    else:
        trainer.send(old.folder, half[:1])
    assert_serves(fleet, half_new, "1")


def test_a_silence_ends_a_step_only_if_its_trainer_is_alive(impatient, hasty, old, new, half_new):
    half, rest = split(new.names, 2)
    assert hasty.send(new.folder, half, weight_version="1")[1]["weight_version"] == "0"
    impatient.wait_until(lambda: {each["weight_version"] for each in impatient.workers()} == {"1"})
    assert_serves(impatient, half_new, "1")

    earlier = len(impatient.log())
    hasty.send(new.folder, rest[:-1], weight_version="2")
    hasty.vanish("trainer")
    impatient.wait_until(lambda: "was discarded" in impatient.log()[earlier:])
    refused(impatient.post("/update_weight_version", {"new_version": "2"}), "was lost", "1")
    assert_serves(impatient, half_new, "1")


def test_a_silence_does_not_end_a_step_that_stops_short_of_the_last(impatient, hasty, old):
    hasty.send(old.folder, old.names, weight_version="1")
    earlier = len(impatient.log())
    hasty.send_filled(old.names[0], list(weights_of(old.folder)[old.names[0]].shape), weight_version="2")
    impatient.wait_until(lambda: any(end in impatient.log()[earlier:] for end in ("ending the update", "committing")))
    refused(impatient.post("/end_weight_update"), "silent for 2 s", "1")
    assert_serves(impatient, old, "1")


@pytest.mark.parametrize(
    ("buckets", "falls_short"),
    [
        ("", False),
        ("0a", True),
        ("1d 0a 0b", True),  # the stages take other turns
        ("0ab 0c", True),  # a stage has not begun
        ("1de 0abc", False),
        ("0ac", False),  # only the tensors that it trains
        ("2a", False),  # another trainer
        ("0abc 1de 0a", True),  # it has started over
        ("0a?", True),
    ],
)
def test_a_step_falls_short_if_each_sender_has_sent_the_start_of_its_last(buckets, falls_short):
    def step(buckets, previous=None):
        step = Step(set("abcdef"), previous)
        for sender, *names in buckets.split():
            step.add(names, None, sender)
        return step

    assert step(buckets, step("0ab 1d 0c 1e")).falls_short == falls_short
    assert not step(buckets).falls_short


def test_after_a_bad_bucket_the_rest_of_its_step_is_refused_and_the_next_step_counts(fleet, trainer, old, new):
    first, middle, last = split(new.names, 3)
    trainer.send(new.folder, first)
    refused(trainer.send_filled(middle[0], [3]), "has shape", "0")
    for bucket in (middle, last):
        refused(trainer.send(new.folder, bucket), "send it again from its start", "0")
    for bucket in (first, middle, last):
        assert_serves(fleet, old, "0")
        assert trainer.send(new.folder, bucket, weight_version="1")[0] == 200
    assert_serves(fleet, new, "1")


def test_destroying_the_group_of_an_unfinished_step_says_that_it_is_lost(fleet, trainer, old, new):
    trainer.join("brief")
    trainer.send(new.folder, new.names[:2], group="brief")
    refused(fleet.post("/destroy_weights_update_group", {"group_name": "brief"}), "discarded the step", "0")
    trainer.vanish("brief")
    assert_serves(fleet, old, "0")


def test_a_tied_head_that_trails_one_step_does_not_spoil_the_next(tmp_path):
    folders = [tiny_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=True, **LONG) for seed in range(2)]
    with Fleet(folders[0], *POOL, "--prefill-workers", 0) as fleet, Remote(fleet.url) as trainer:
        launch = Weights(folders[0], rows(fleet))
        trainer.join()
        for version, folder in enumerate(reversed(folders)):
            for bucket in split(launch.names, 2):
                assert trainer.send(folder, bucket, weight_version=version)[0] == 200
            assert trainer.send_filled(HEAD, [259, 48], weight_version=version)[0] == 200
        assert_serves(fleet, launch, "1")


@pytest.mark.parametrize("sent", ["nothing", "half", "all"])
@pytest.mark.slow_except("half")
def test_a_pause_whose_trainer_has_gone_ends_on_the_old_weights(impatient, hasty, old, new, sent):
    ok(impatient, "/pause_generation"), ok(impatient, "/begin_weight_update")
    if sent != "nothing":
        assert hasty.send(new.folder, split(new.names, 1 + (sent == "half"))[0], weight_version="1")[0] == 200
    hasty.vanish("trainer")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sample, impatient)
        try:
            impatient.wait_until(waiting.done)
        finally:
            impatient.post("/abort_request", {"abort_all": True})
    assert waiting.result()["meta_info"]["output_token_logprobs"] == old.rows
    if sent != "nothing":  # if it comes back, it must not think that its weights are served
        refused(impatient.post("/update_weight_version", {"new_version": "1"}), "discarded", "0")
        refused(impatient.post("/end_weight_update"), "discarded", "0")
    ok(impatient, "/continue_generation")
    assert_serves(impatient, old, "0")


@pytest.mark.slow
def test_an_update_that_was_begun_and_left_holds_back_no_later_one(impatient, hasty, new):
    earlier = len(impatient.log())
    ok(impatient, "/begin_weight_update")
    impatient.wait_until(lambda: "ending the update" in impatient.log()[earlier:])
    assert hasty.send(new.folder, new.names, weight_version="1")[1]["weight_version"] == "1"
    assert_serves(impatient, new, "1")


def test_only_silence_counts_towards_a_deadline():
    silence = Silence(bucket_timeout=5, trainer_timeout=300, now=0)
    silence.call_begins()
    assert not (silence.ends_step(1000) or silence.ends_hold(1000))
    silence.call_ends(1000)
    assert [silence.ends_step(now) for now in (1005, 1006)] == [False, True]
    assert [silence.ends_hold(now) for now in (1300, 1301)] == [False, True]
