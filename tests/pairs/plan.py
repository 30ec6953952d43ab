"""Writes cases.csv: `python -m tests.pairs.plan [SALT]`. Another salt covers the same pairs, and other triples."""

import csv
import sys
from collections import Counter
from dataclasses import asdict, replace

from covertable import Controller

from tests.pairs.factors import (
    APIS,
    AT_LAUNCH,
    CHECKPOINTS,
    DISTURBANCES,
    FAMILIES,
    NOT_IN_PYTHON,
    PREDICTING,
    REFUSALS,
    TABLE,
    Case,
    every_pair,
    impossible_pairs,
)

SEARCH_MILLISECONDS = 15000


def launches(salt):
    """A covering array of what is fixed at launch."""

    def not_both(refusal):
        either = [{"operator": "ne", "left": name, "value": value} for name, value in refusal[:2]]
        return {"operator": "or", "conditions": either}

    array = Controller(AT_LAUNCH | {"front": tuple(APIS)}, salt=salt, constraints=list(map(not_both, REFUSALS)))
    rows = array.optimize(array.make(), {"budget_ms": SEARCH_MILLISECONDS})
    for row in rows:  # a Python case has fewer APIs and disturbances, so only those stay that must
        others = [each for each in rows if each is not row and each["front"] == "Python"]
        if all(any(each[name] == row[name] for each in others) for name in AT_LAUNCH):
            row["front"] = "HTTP"
    return sorted(rows, key=lambda row: [AT_LAUNCH[name].index(row[name]) for name in ("transfer", *AT_LAUNCH)])


def with_variants(rows):
    uses = Counter()

    def least_used(variants):
        uses[variant := min(variants, key=uses.__getitem__)] += 1
        return variant

    for number, row in enumerate(rows):
        family = least_used([it for it in FAMILIES[row["model"]] if it in PREDICTING or row["drafter"] != "NEXTN"])
        layout = least_used(CHECKPOINTS.get(row["format"], [""]))
        yield Case(number, **row, family=family, layout=layout, disturbances=())


def with_disturbances(cases):
    """Greedily: each is one more wave in a fleet that runs anyway."""

    def given(case, *more):
        return replace(case, disturbances=tuple(sorted((*case.disturbances, *more), key=DISTURBANCES.index)))

    def choices(case):
        lacking = NOT_IN_PYTHON if case.front == "Python" else ()
        return {each: given(case, each).pairs() for each in DISTURBANCES if each not in (*case.disturbances, *lacking)}

    wanted, options = every_pair() - impossible_pairs(), list(map(choices, cases))
    while missing := wanted.difference(*(case.pairs() for case in cases)):
        every = [(len(pairs & missing), at, each) for at, it in enumerate(options) for each, pairs in it.items()]
        gain, at, disturbance = max(every, key=lambda it: (it[0], -len(cases[it[1]].disturbances)))
        assert gain, missing
        cases[at] = given(cases[at], disturbance)
        options[at] = choices(cases[at])
    return [case for case in cases if case.disturbances]


def main(salt=""):
    cases = with_disturbances(list(with_variants(launches(salt))))
    rows = [asdict(case) | {"disturbances": "+".join(case.disturbances)} for case in cases]
    with TABLE.open("w") as table:
        writer = csv.DictWriter(table, list(rows[0])[1:], extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(f"{len(cases)} fleets, {sum(len(case.waves) for case in cases)} waves")


if __name__ == "__main__":
    main(*sys.argv[1:])
