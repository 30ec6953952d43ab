"""One identity says what computes the bits, and only our kernels and exactly rounded operations compute them."""

import hashlib
import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.device.cpu.build import LIBRARY
from engine.device.cpu.library import available_tiers
from engine.identity import NUMERICS_VERSION
from engine.machine.cores import processor_model
from engine.request import SamplingParams
from tests.checkpoints import tiny_model
from tests.engines import replies_of, running

ENGINE = Path(__file__).parents[2] / "engine"
INEXACT = r"(a?(cos|sin|tan)h?|exp(2|m1)?|log(2|10|1p)?|pow|erf|sincos|cbrt)"
# A digest of some replies on the cpu device, whose bits are the same on every processor.
REPLIES = {2: "1d070fe5e59cd6b6"}


def root_of_page_names(model, **settings):
    with running(model, **settings) as engine:
        assert engine.scheduler.identity == engine.weights.identity.digest
        return engine.scheduler.identity


def test_pages_are_named_for_everything_that_decides_their_bytes(tiny, monkeypatch):
    names = [root_of_page_names(tiny, **each) for each in ({}, {"quantization": "int8"}, {"page_size": 8})]
    names += [root_of_page_names(tiny, device="reference", dtype=dtype) for dtype in ("bfloat16", "float32")]
    assert root_of_page_names(tiny, threads=1, chunked_prefill_size=7, speculative_algorithm="NGRAM") == names[0]
    monkeypatch.setattr("engine.weights.live.NUMERICS_VERSION", NUMERICS_VERSION + 1)
    assert len({*names, root_of_page_names(tiny)}) == 6


def test_workers_with_other_grammar_libraries_differ_by_name(tiny, monkeypatch):
    with running(tiny) as engine:
        ours = engine.weights.identity
    monkeypatch.setattr("engine.weights.live.version", lambda name: "9")
    with running(tiny) as engine:
        part, _, theirs = ours.difference(engine.weights.identity)
    assert (part, theirs) == ("grammar libraries", "llguidance 9, xgrammar 9")


def test_the_tier_is_no_part_of_the_identity(tiny, monkeypatch):
    identities = set()
    for tier in available_tiers():
        monkeypatch.setenv("BATON_CPU_TIER", tier)
        with running(tiny) as engine:
            assert engine.device.description == f"cpu/{tier}"
            identities.add(engine.weights.identity)
    assert [each.device for each in identities] == ["cpu"]


@pytest.mark.parametrize("tier", available_tiers())
def test_the_numerics_version_changes_whenever_a_reply_does(tier, tmp_path, monkeypatch):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]}
    path, draw = tiny_model(tmp_path, "Qwen3Moe", **experts) / "model.safetensors", random.Random(0).random
    tensors = {  # torch's own random numbers differ between processors
        name: torch.tensor([(draw() - 0.5) / 2 + ("norm" in name) for _ in range(each.numel())]).view(each.shape)
        for name, each in sorted(load_file(path).items())
    }
    save_file(tensors, path)
    monkeypatch.setenv("BATON_CPU_TIER", tier)
    jobs = [(list(range(200)), SamplingParams(max_new_tokens=80, score_from=1, temperature=0.8, top_p=0.9, seed=1))]
    replies = [reply for each in (None, "int8") for reply in replies_of(tmp_path, jobs, quantization=each)]
    rows = [[token.id, token.logprob] for reply in replies for token in reply.scores + reply.tokens]
    assert len(rows) == 2 * (199 + 80)
    found = hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]
    assert found == REPLIES[NUMERICS_VERSION], f'{NUMERICS_VERSION}: "{found}"'


@pytest.mark.skipif(not shutil.which("nm"), reason="it needs binutils")
def test_the_cpu_kernels_call_nothing_inexact_in_libm():
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", LIBRARY], text=True, timeout=60)
    symbols = re.findall(r"^ +U (\w+)", listing, re.MULTILINE)
    assert "memcpy" in symbols
    assert [name for name in symbols if re.fullmatch(rf"(_ZGV\w+_|_*){INEXACT}[fl]?(_finite)?", name)] == []


def test_the_host_prepares_a_models_numbers_with_nothing_inexact():
    folders = "families", "parts", "layers", "weights", "cache", "execute", "parallel", "device/cpu"
    paths = [path for folder in folders for path in (ENGINE / folder).iterdir() if path.suffix == ".py"]
    calls = re.compile(rf"(?<!_DIGITS)\.({INEXACT}|power|lerp|rsqrt|(log_)?softmax|sigmoid)_?\(|\w \*\* [\w(]")
    assert [(path.name, found[0]) for path in paths for found in calls.finditer(path.read_text())] == []


def test_processors_are_told_apart_by_maker_and_model(tmp_path):
    (tmp_path / "proc").mkdir()
    core = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 106\nmodel name\t: Xeon\ncpu MHz\t\t: 2899.9\n\n"
    (tmp_path / "proc/cpuinfo").write_text(2 * core)
    assert processor_model(tmp_path) == "GenuineIntel-6-106"
