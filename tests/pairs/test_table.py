"""The cases cover every pair but those that are listed, and each listed one is refused."""

import pytest

from baton import LLM, LaunchError
from tests.checkpoints import tiny_family
from tests.deployment import ROOT
from tests.fleet import LAUNCH_SECONDS, Command
from tests.pairs import factors
from tests.pairs.factors import FAMILIES, RANKS, REFUSALS, cases
from tests.served import as_flags


def test_every_pair_is_in_a_case_or_listed_and_none_is_both():
    """If a factor has gained a value, run `python -m tests.pairs.plan`."""
    covered = set().union(*(case.pairs() for case in cases()))
    assert covered == factors.every_pair() - factors.impossible_pairs()


def test_every_case_is_in_a_test_file():
    files = [path.stem.removeprefix("test_") for path in factors.TABLE.parent.glob("test_*.py")]
    assert sorted(case.number for name in files for case in cases(name)) == list(range(len(cases())))


def test_every_family_and_layout_has_a_case():
    assert {case.family for case in cases()} == set().union(*FAMILIES.values())
    assert {case.layout for case in cases()} == {""}.union(*factors.CHECKPOINTS.values())


def test_the_manual_lists_the_same_refusals():
    section = (ROOT / "docs/promise.md").read_text().partition("## Features together\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1].strip() for line in section.splitlines() if line.startswith("| ")]
    assert rows[1:] == [refusal.row for refusal in REFUSALS]


@pytest.mark.slow
@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: refusal.row)
def test_a_listed_pair_is_refused_by_name(refusal, tmp_path):
    launch = {"model": "dense"} | dict(refusal[:2])
    model = tiny_family(tmp_path, FAMILIES[launch["model"]][0])
    settings = RANKS[launch.get("ranks", "one")] | {"speculative_algorithm": launch.get("drafter")}
    if launch.get("front") == "Python":
        with pytest.raises(LaunchError) as error:
            LLM(model, use_tqdm=False, **settings)
        message = str(error.value)
    else:
        with Command("serve", "--model-path", model, "--port", 0, *as_flags(settings)) as command:
            assert command.process.wait(LAUNCH_SECONDS)
            message = command.log().splitlines()[-1]
    assert all(word.format(model=model) in message for word in refusal.words), message
