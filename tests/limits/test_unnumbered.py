"""Both sides of the limits for which the docs give no number."""

import os
import re
from types import SimpleNamespace

import pytest
import torch

from engine.device.cpu.arena import Arena, reserve
from engine.grammar.errors import GrammarError
from engine.grammar.libraries import BYTES
from engine.machine import shared_files
from engine.request import SamplingParams
from tests.checkpoints import tiny_family
from tests.engine.grammar.support import grammar, ids_of
from tests.engines import generate, running
from tests.fleet import Fleet
from tests.limits.case import WORKS
from tests.limits.rigs import capped
from tests.limits.stores import UNUSED_GOES, full_host
from tests.mappings import mapping_at
from tests.server.routes.rollouts.experts import FAMILY, alone, prompt_of
from tests.server.routes.rollouts.test_routed_experts import asking, decoded

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _capped():
    with capped(os.getpid(), 2048):  # mostly the stacks of threads that compile grammars
        yield


def _nested(count):
    return grammar("(" * 3 + "." + f"{{1,{count}}})" * 3 + f"{{1,{count}}}", "regex")


def _branches(count):
    rules = [f'y{at} ::= x x | "a" | "b{at}"' for at in range(count)]
    return grammar(
        "\n".join(["root ::= x", "x ::= " + "".join(f"y{at} x | " for at in range(count)) + '"a"', *rules]), "ebnf"
    )


@pytest.mark.parametrize(
    ("within", "past", "tokens", "refusal"),
    [(_nested(10), _nested(16), 30, "too ambiguous: lexer"), (_branches(1), _branches(100), 80, "too slow to match")],
    ids=["llguidance's lexer", "xgrammar"],
)
def test_a_grammar_past_the_limit_on_its_work_fails_only_its_own_request(tiny, within, past, tokens, refusal):
    """xgrammar's budget is of CPU time, which differs between hosts, so its two grammars are far apart."""
    (letter,) = ids_of("a")
    jobs = [([5], SamplingParams(tokens, logit_bias={letter: 100}, grammar=each)) for each in (past, within, None)]
    with running(tiny) as engine:
        failed, *others = generate(engine, jobs)
    assert failed.finish.reason == "refused" and refusal in failed.finish.message
    assert [each.ids for each in others] == [[letter] * tokens] * 2


def test_llguidance_follows_a_grammar_up_to_its_limit_on_open_rules():
    """A run may have begun at any of 50 letters, so its end leaves each branch open 50 times."""

    def follow(count):
        rules = ["start: A* x", "x: " + " | ".join(f'run "b{at}"' for at in range(count)), 'run: A+ "c"', 'A: "a"']
        parser = BYTES.compile(("lark", "\n".join(rules)), lambda _: None)[0]()
        return all(map(parser.accept, b"a" * 50 + b"c")) and parser.mask().any()

    assert follow(950)
    with pytest.raises(GrammarError, match=r"too ambiguous: .*items"):
        follow(1050)


def test_routed_experts_start_at_the_end_of_the_prompt_and_no_later(tmp_path):
    model, prompt = tiny_family(tmp_path, FAMILY), prompt_of(0)
    flags = "--prefill-workers", 0, "--threads", 1, "--max-total-tokens", 1024, "--enable-return-routed-experts"
    with Fleet(model, *flags) as fleet:
        past = fleet.post("/generate", asking(prompt, len(prompt) + 1))
        within = fleet.generate(**asking(prompt, len(prompt)))
    assert (past.status_code, past.json()["error"]["param"]) == (400, "routed_experts_start_len")
    assert decoded(within["meta_info"]) == alone(model, prompt + within["output_ids"])[0][len(prompt) :] != []


@pytest.mark.parametrize(("lacking", "access"), [(0, "r--s"), (1, "rw-p")])
def test_weights_are_shared_if_they_just_fit_and_private_if_not(tmp_path, monkeypatch, caplog, lacking, access):
    place, arena = reserve(4 << 20), Arena(shared_files.SharedFiles(tmp_path), 1)
    usage = SimpleNamespace(free=len(place) + shared_files._SPARE_BYTES - lacking)
    monkeypatch.setattr(shared_files, "shutil", SimpleNamespace(disk_usage=lambda _: usage))
    try:
        arena.put(place, lambda: "sevens", [lambda: place.fill_(7)])
        assert mapping_at(place).access == access and torch.all(place == 7)
    finally:
        arena.close()
    assert len(re.findall("WARNING.*No space left.*keeping a private copy", caplog.text)) == lacking


def test_host_memory_is_filled_to_the_last_byte_before_a_page_goes():
    within, past = full_host(64)
    assert within == WORKS and re.search(UNUSED_GOES, past)
