import json
from dataclasses import replace
from itertools import pairwise
from statistics import mean, stdev

import pytest

from baton.bench.load.description import Lengths, Load
from baton.bench.load.generate import make_requests
from baton.bench.load.request import Pacer
from baton.bench.load.trace import format_trace
from engine.errors import LaunchError
from tests.baton.loads import load_of

IDS = range(100, 30000)
LINE = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [7, 8]}


@pytest.fixture
def replay(tmp_path):
    def replay(*lines, **fields):
        text = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines)
        (tmp_path / "t.jsonl").write_text(text)
        return make_requests(load_of({"trace": tmp_path / "t.jsonl", **fields}))

    return replay


def test_a_seed_fixes_the_requests_and_the_rate_changes_only_their_times():
    load = Load(requests=2000, rate=4, input_tokens=Lengths(3, 9), seed=1)
    requests = make_requests(load)
    assert requests == make_requests(load)
    assert requests[0].tokens(IDS) != make_requests(replace(load, seed=2))[0].tokens(IDS)
    assert {each.input_tokens for each in requests} == set(range(3, 10))
    gaps = [after.wait - before.wait for before, after in pairwise(requests)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.1)
    assert make_requests(replace(load, rate=8)) == [replace(each, wait=each.wait / 2) for each in requests]


def test_prompts_share_their_prefix_and_nothing_else():
    load = load_of({"kind": "shared-prefix", "prefixes": "3", "prefix-tokens": 20, "input_tokens": 6})
    prompts = [each.tokens(IDS) for each in make_requests(load)]
    assert {len(each) for each in prompts} == {26}
    assert len({tuple(each[:20]) for each in prompts}) == 3
    assert len({tuple(each[20:]) for each in prompts}) == 64
    assert all(token in IDS for each in prompts for token in each)
    assert make_requests(load)[0].tokens(IDS, salt=1)[:20] not in [each[:20] for each in prompts]
    assert load_of(json.loads(json.dumps(load.as_json()))) == load


def test_a_conversation_keeps_its_place_until_its_last_turn_ends():
    requests = make_requests(Load("multi-turn", requests=5, turns=2, think_seconds=0.5))
    pacer = Pacer(requests, concurrency=2)
    assert pacer.opening() == [(0, requests[0]), (0, requests[2])]
    assert pacer.after(requests[2], 3) == (3.5, requests[3])
    assert pacer.after(requests[3], 4) == (4, requests[4])
    assert pacer.after(requests[4], 5) is None
    assert pacer.after(requests[0], 6) == (6.5, requests[1])


def test_a_free_place_does_not_bring_an_arrival_forward():
    first, second = make_requests(Load(requests=2, rate=0.01))
    pacer = Pacer([first, second], concurrency=1)
    assert pacer.opening() == [(0, first)]
    assert pacer.after(first, second.wait / 2) == (second.wait, second)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kind": "zipf"}, "kind must be one of random"),
        ({"rate": "nan"}, "rate must be a number, got 'nan'"),
        ({"rate": 0}, "rate must be a number above 0"),
        ({"concurrency": 1.5}, "concurrency must be a whole number"),
        ({"requests": True}, "requests must be a whole number"),
        ({"input_tokens": "9-3"}, "input-tokens must be a count"),
        ({"output_tokens": -4}, "output-tokens must be a count"),
        ({"turns": 2}, "turns has no effect on a random load"),
        ({"kind": "trace"}, "trace must name a file"),
        ({"reqests": 3}, "reqests; did you mean --requests"),
    ],
)
def test_a_bad_description_names_the_field(values, message):
    with pytest.raises(LaunchError, match=f"--{message}"):
        load_of(values)


def test_equal_hash_ids_give_equal_tokens(replay):
    whole, part, other, bare = replay(
        "\ufeff" + json.dumps(LINE | {"timestamp": 1000, "input_length": 1024}) + "\r",
        "",
        LINE | {"timestamp": 4000, "hash_ids": None, "output_length": 0},
        LINE | {"timestamp": 1500.0, "hash_ids": [7.0, 8.0]},
        LINE | {"timestamp": 2000, "hash_ids": [7, 9]},
    )
    assert [each.wait for each in (whole, part, other, bare)] == [0, 0.5, 1, 3]
    assert part.tokens(IDS) == whole.tokens(IDS)[:600]
    assert other.tokens(IDS)[:512] == part.tokens(IDS)[:512] != bare.tokens(IDS)[:512]
    assert other.tokens(IDS)[512:] != part.tokens(IDS)[512:]
    assert (len(bare.tokens(IDS)), bare.output_tokens) == (600, 1)


def test_numbers_may_be_text_and_a_name_may_be_any_text(replay):
    assert replay(LINE | {"timestamp": "0", "input_length": "600", "version": 1.0}) == replay(LINE)
    assert len(replay(LINE | {"hash_ids": ["\ud800", "\t"]})[0].tokens(IDS)) == 600


def test_a_trace_can_be_stretched_cut_and_run_at_a_fixed_concurrency(replay):
    lines = [LINE | {"timestamp": at} for at in (0, 1000, 4000)]
    assert [each.wait for each in replay(*lines, rate=1)] == [0, 0.5, 2]
    assert [each.wait for each in replay(*lines, concurrency=1, requests=2)] == [0, 0]
    assert replay(LINE, max_input_tokens=100)[0].tokens(IDS) == replay(LINE)[0].tokens(IDS)[:100]


@pytest.mark.parametrize("fields", [{"kind": "shared-prefix"}, {"kind": "multi-turn", "think_seconds": 0.25}])
def test_a_recorded_trace_gives_the_same_requests(replay, fields):
    requests = make_requests(load_of({"requests": 9, "input_tokens": "5-50", **fields}))
    expected = [each if each.turn else replace(each, wait=index) for index, each in enumerate(requests)]
    assert replay(*format_trace(enumerate(requests))) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"timestamp": 0,', "not valid JSON"),
        pytest.param("[" * 100_000, "it is nested too deeply", id="deep"),
        pytest.param('{"hash_ids": [' + "[" * 600 + "]" * 601 + "}", "hash_ids.0: expected", id="deep for YAML"),
        ("[1]", "expected `object`, got `array`"),
        (LINE | {"timestamp": None}, "timestamp: expected `float`, got `null`"),
        (LINE | {"timestamp": -1}, "timestamp: expected `float` >= 0"),
        (LINE | {"timestamp": float("nan")}, "timestamp: expected `float`"),
        (LINE | {"delay": float("inf")}, "delay: expected `float` <="),
        (LINE | {"input_length": True}, "input_length: expected `int`"),
        (LINE | {"input_length": "many"}, "input_length: expected `int`"),
        (LINE | {"output_length": 10**12}, "output_length: expected `int` <= 16777216"),
        (LINE | {"hash_ids": [1, 2, 3]}, "hash_ids has 3 ids"),
        (LINE | {"hash_ids": [1, [2]]}, "hash_ids.1: expected `int . str`"),
        (LINE | {"pieces": [["a", 5]]}, "pieces add up to 5"),
        ({"version": 2}, "this release of Baton reads only version 1"),
    ],
)
def test_a_malformed_trace_names_the_line_and_the_field(replay, line, message):
    with pytest.raises(LaunchError, match=f"t.jsonl, line 3: {message}"):
        replay(LINE, "", line)
