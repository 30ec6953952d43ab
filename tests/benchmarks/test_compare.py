import os
import sys
from contextlib import ExitStack

import psutil
import pytest

from baton.bench.load.results import Result
from baton.bench.prompts import Dialect
from benchmarks import trials
from benchmarks.compare import Endpoint, Score, parse, play, rows
from benchmarks.contenders import Contender, contenders_of
from benchmarks.limits import Ceiling, Machine
from benchmarks.servers import serving
from engine.families.config import parse_config
from tests.baton.bench.imitation import imitation, usual

HEALTHY = """
import http.server, sys
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Healthy).serve_forever()
"""


def test_rounds_alternate_with_equal_requests_and_a_short_reply_gives_no_figure():
    order = []

    def answering(name, tokens):
        return lambda body: order.append((name, body["prompt"])) or usual(body | {"max_tokens": tokens})

    with ExitStack() as stack:
        servers = {name: stack.enter_context(imitation(answering(name, 2 if name == "c" else 1))) for name in "abc"}
        scores = {name: Score((), None) for name in servers}
        endpoints = [
            (Contender(name), Endpoint(each.url, None, Dialect()), scores[name]) for name, each in servers.items()
        ]
        play(trials.prefill(), 3, endpoints)
    assert "".join(name for name, _ in order) == "abc" + "ba" + "ab"
    assert order[0][1] == order[1][1] != order[3][1] == order[4][1]
    assert [len(score.rounds) for score in scores.values()] == [3, 3, 0]
    assert "failed: it gave 2 tokens of 1" in list(rows("prefill", scores, ["a"]))[-1]


def test_a_lead_is_the_median_of_the_rounds_ratios_and_above_one_is_better():
    def score(*values):
        return Score((), 80, [{"tokens/s": each, "gap, ms": each} for each in values])

    table = list(rows("decode", {"ours": score(20, 40, 60), "theirs": score(10, 10, 40)}, ["ours"]))
    assert table[0][3:5] == ["40.0 (20.0 to 60.0)", "50% of 80.0"]
    assert [row[5] for row in table] == ["", "2.00× (1.50 to 4.00)", "", "0.50× (0.25 to 0.67)"]


def test_gaps_that_reach_into_the_long_prompts_time_are_kept_whole():
    result = Result(0, 1)
    for time in (1, 2, 5, 6, 9, 10):
        result.add(time, 1)
    assert list(trials.during(result, 3, 7).times) == [2, 5, 6, 9]


def test_limits_agree_with_arithmetic_done_apart():
    """SmolLM2-135M has 106.2M weights in its layers, 28.3M in its head, and 23,040 bytes of KV for a token."""
    shape = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    shape |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}
    model, machine = parse_config(shape, "LlamaForCausalLM", {}), Machine(2, 40e9, {"fp32": 400e9, "bf16": 865e9})
    limits = [each.limit(Ceiling(machine, model, "bf16")) for each in (trials.prefill(), trials.serve16(128))]
    assert limits == pytest.approx([865e9 / (2 * 106.2e6 + 35.4e6), 1280], rel=0.02)
    int8 = trials.decode(128).limit(Ceiling(machine, model, "int8"))
    assert int8 == pytest.approx(40e9 / (134.5e6 + 80 * 23040), rel=0.01)


def test_one_stream_reads_only_the_experts_that_it_takes():
    """granite-3.1-1b-a400m has 76.3M weights outside its experts, 50.3M in its head, and takes 8 experts of 32."""
    shape = {"vocab_size": 49155, "hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24}
    shape |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    model = parse_config(shape | {"num_local_experts": 32, "num_experts_per_tok": 8}, "GraniteMoeForCausalLM", {})
    limit = trials.decode(128).limit(Ceiling(Machine(2, 40e9, {"fp32": 400e9}), model, "bf16"))
    assert limit == pytest.approx(40e9 / (2 * (76.3e6 + 50.3e6 + 24 * 8 * 3 * 512 * 1024) + 80 * 49152), rel=0.01)


def test_each_side_gets_its_own_flags_for_a_load(tmp_path):
    (gguf := tmp_path / "m-Q8_0.gguf").touch()
    peers = ["--llama-server", sys.executable, "--gguf", str(gguf), "--vllm", sys.executable]
    flags = ["--variant", "int8=--quantization int8", "--llama-chat-flags", "-md d.gguf", "--threads", "1"]
    ours, variant, llama, vllm = sides = contenders_of(*parse(peers + flags), cores=1)
    assert [each.weights for each in sides] == ["bf16", "int8", "int8", "bf16"]
    assert variant.command[-4:] == ("--threads", "1", "--quantization", "int8")
    assert ours.command_for("interference") == ours.command
    assert llama.command_for("interference") == (*llama.command, "-b", "64", "-ub", "64")
    assert llama.command_for("chat") == (*llama.command, "-md", "d.gguf")
    assert vllm.command_for("interference") == (*vllm.command, "--max-num-batched-tokens", "64")


def test_a_spinning_server_is_suspended_between_its_turns_and_still_ends(monkeypatch):
    monkeypatch.setattr("benchmarks.servers.Server.cores_in_use", lambda server, seconds: 1.0)
    with serving([sys.executable, "-c", HEALTHY]) as server:
        endpoint, process = Endpoint(server.url, server, Dialect()), psutil.Process(server.pid)
        for _ in range(2):
            with endpoint.awake():
                assert process.status() != psutil.STATUS_STOPPED
            assert os.waitid(os.P_PID, server.pid, os.WSTOPPED).si_code == os.CLD_STOPPED
    assert not process.is_running()
