import json
import math
import os
import struct
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock

import psutil
import pytest

from baton.bench.load.results import Result
from baton.bench.prompts import Dialect
from benchmarks import trials
from benchmarks.compare import Endpoint, Score, compare, parse, play, rows, summary
from benchmarks.contenders import Contender, contenders_of
from benchmarks.gguf_sizes import number_bytes
from benchmarks.limits import Ceiling, Machine, NumberBytes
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

SMOLLM = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}


def write_gguf(path, body_bits, head_bits=8.5):
    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    tensors = [("token_embd.weight", (64, 8), head_bits), ("blk.0.attn_norm.weight", (64,), 32)]
    tensors.append(("blk.0.ffn_up_exps.weight", (64, 8, 2), body_bits))
    header, size = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), 2) + string("layers") + struct.pack("<II", 4, 1), 0
    header += string("tokens") + struct.pack("<IIQ", 9, 8, 2) + string("a") + string("bc")
    for name, shape, bits in tensors:
        header += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, size)
        size += int(math.prod(shape) * bits / 8)
    path.write_bytes(header + bytes(-len(header) % 32 + size))
    return str(path)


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


def test_the_summary_takes_the_best_peer_for_each_figure_and_gives_no_lead_if_one_failed():
    def score(limit, *values):
        return Score((), limit, [{"tokens/s": each, "gap, ms": each} for each in values])

    scores = {"ours": score(80, 40, 40, 40), "variant": score(80, 99, 99, 99)}
    scores |= {"erratic": score(80, 10, 90, 10), "steady": score(100, 20, 25, 20)}
    speed, gap = summary(scores, ["ours", "variant"])
    assert speed == ["tokens/s", "40.0", "50% of 80.0", "steady", "20.0", "20% of 100", "2.00× (1.60 to 2.00)"]
    assert (gap[3], gap[6]) == ("erratic", "0.25× (0.25 to 2.25)")
    scores["erratic"].error = "cut stream"
    assert list(summary(scores, ["ours"])) == [["", "failed: erratic", "", "", "", "", ""]]


def test_gaps_that_reach_into_the_long_prompts_time_are_kept_whole():
    result = Result(0, 1)
    for time in (1, 2, 5, 6, 9, 10):
        result.add(time, 1)
    assert list(trials.during(result, 3, 7).times) == [2, 5, 6, 9]


def test_limits_agree_with_arithmetic_done_apart():
    """SmolLM2-135M has 106.2M weights in its layers, 28.3M in its head, and 23,040 bytes of KV for a token."""
    model, machine = parse_config(SMOLLM, "LlamaForCausalLM", {}), Machine(2, 40e9, {"fp32": 400e9, "bf16": 865e9})
    limits = [each.limit(Ceiling(machine, model, "bf16")) for each in (trials.prefill(), trials.serve16(128))]
    assert limits == pytest.approx([865e9 / (2 * 106.2e6 + 35.4e6), 1280], rel=0.02)


@pytest.mark.parametrize(
    ("weights", "stored", "body_bits", "head_bits", "peak"),
    [
        ("int8", None, 8.5, 8.5, 400e9),
        ("int4", None, 4.75, 8.5, 400e9),
        ("int4", NumberBytes(4.5 / 8, 6.5 / 8), 4.5, 6.5, 400e9),
        ("fp8", NumberBytes(1, 2), 8, 16, 200e9),
    ],
)
def test_quantized_limits_count_scales_and_use_the_integer_peak(weights, stored, body_bits, head_bits, peak):
    machine = Machine(2, 40e9, {"fp32": 200e9, "int8": 400e9})
    ceiling = Ceiling(machine, parse_config(SMOLLM, "LlamaForCausalLM", {}), weights, stored)
    read = (106.2e6 * body_bits + 28.3e6 * head_bits) / 8 + 80 * 23040
    assert trials.decode(128).limit(ceiling) == pytest.approx(40e9 / read, rel=0.002)
    assert trials.prefill().limit(ceiling) == pytest.approx(1 / (2 * 106.2e6 / peak + 35.4e6 / 200e9), rel=0.002)


def test_a_gguf_gives_its_own_sizes_and_one_that_is_cut_or_unmatched_is_refused(tmp_path, capsys):
    write_gguf(path := tmp_path / "m.gguf", 4.5, 6.5)
    assert number_bytes(path) == (4.5 / 8, 6.5 / 8)
    whole = path.read_bytes()
    for length in (0, 30, 100, len(whole) - 600):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="not a whole GGUF"):
            number_bytes(path)
    with pytest.raises(SystemExit):
        parse(["--gguf", write_gguf(path, 6.5)])
    assert "6.5 bits a weight" in capsys.readouterr().err


def test_one_stream_reads_only_the_experts_that_it_takes():
    """granite-3.1-1b-a400m has 76.3M weights outside its experts, 50.3M in its head, and takes 8 experts of 32."""
    shape = {"vocab_size": 49155, "hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24}
    shape |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    model = parse_config(shape | {"num_local_experts": 32, "num_experts_per_tok": 8}, "GraniteMoeForCausalLM", {})
    limit = trials.decode(128).limit(Ceiling(Machine(2, 40e9, {"fp32": 400e9}), model, "bf16"))
    assert limit == pytest.approx(40e9 / (2 * (76.3e6 + 50.3e6 + 24 * 8 * 3 * 512 * 1024) + 80 * 49152), rel=0.01)


def test_each_side_gets_its_own_flags_for_a_load(tmp_path):
    peers = ["--llama-server", sys.executable, "--gguf", write_gguf(tmp_path / "m.gguf", 16), "--vllm", sys.executable]
    flags = ["--variant", "int8=--quantization int8", "--llama-chat-flags", "-md d.gguf", "--threads", "1"]
    ours, variant, llama, vllm = sides = contenders_of(*parse([*peers, *flags, "--llama-flags=-x"]), cores=1)["bf16"]
    assert [each.weights for each in sides] == ["bf16", "int8", "bf16", "bf16"]
    assert variant.command[-4:] == ("--threads", "1", "--quantization", "int8")
    assert ours.command_for("interference") == ours.command
    assert llama.command_for("interference")[-5:] == ("-b", "64", "-ub", "64", "-x")
    assert llama.command_for("chat") == (*llama.command, "-np", "1", "-c", "2048", "-x", "-md", "d.gguf")
    assert vllm.command_for("interference") == (*vllm.command, "--max-num-batched-tokens", "64")


def test_each_format_gets_the_files_of_its_size(tmp_path):
    a, b, c, own = (
        write_gguf(tmp_path / f"{name}.gguf", bits) for name, bits in zip("abcd", (4.5, 16, 8.5, 4.25), strict=True)
    )
    peers = ["--llama-server", sys.executable, "--ik-server", sys.executable, "--ik-gguf", own, "--gguf", a, b]
    by_format = contenders_of(*parse([*peers, c]), cores=1)
    assert {weights: [each.name for each in sides] for weights, sides in by_format.items()} == {
        "bf16": ["Baton", "llama-server b", "ik_llama.cpp b"],
        "int8": ["Baton", "llama-server c", "ik_llama.cpp c"],
        "int4": ["Baton", "llama-server a", "ik_llama.cpp d"],
    }
    assert by_format["int4"][0].command[-2:] == ("--quantization", "int4")
    assert [each.stored and 8 * each.stored.body for each in by_format["int4"]] == [None, 4.5, 4.25]
    with pytest.raises(SystemExit, match="llama-server has no GGUF file for int8"):
        contenders_of(*parse([*peers, "--formats", "int8"]), cores=1)


def test_a_server_starts_once_for_its_loads_and_formats_never_share_memory(tmp_path, monkeypatch, capsys):
    events = []

    @contextmanager
    def launched(command, environment):
        name = "Baton" if "serve" in command else f"slots {command[command.index('-np') + 1]}"
        with imitation(usual) as server:
            events.append(f"+{name}")
            yield lambda: Mock(url=server.url, counter=lambda name: 0, cores_in_use=lambda seconds: 0)
            events.append(f"-{name}")

    monkeypatch.setattr("benchmarks.compare.launched", launched)
    monkeypatch.setattr("benchmarks.compare.measure_machine", lambda: Machine(2, 40e9, {"fp32": 200e9}))
    monkeypatch.setattr("benchmarks.compare.model_folder", lambda name: name)
    monkeypatch.setattr("benchmarks.compare.load_config", lambda _: parse_config(SMOLLM, "LlamaForCausalLM", {}))
    monkeypatch.setattr("benchmarks.trials.decode", lambda tokens: trials.prefill(16))  # an imitation answers at once
    files = [write_gguf(tmp_path / f"{bits}.gguf", bits) for bits in (16, 4.5)]
    flags = ["--ik-server", sys.executable, "--rounds", "2", "--shorten", "32", "--output", str(tmp_path / "out.json")]
    assert compare(*parse([*flags, "--gguf", *files]))
    for part in (events[:6], events[6:]):
        assert part[:4] == ["+Baton", "+slots 1", "-slots 1", "+slots 16"]
        assert sorted(part[4:]) == ["-Baton", "-slots 16"]
    formats = json.loads((tmp_path / "out.json").read_text())["formats"]
    assert list(formats) == ["bf16", "int4"]
    assert len(formats["int4"]["loads"]["serve16"]["ik_llama.cpp 4.5"]["rounds"]) == 2
    assert capsys.readouterr().out.splitlines()[-1].startswith("| int4 | `serve16` | tokens/s |")


def test_a_spinning_server_is_suspended_between_its_turns_and_still_ends(monkeypatch):
    monkeypatch.setattr("benchmarks.servers.Server.cores_in_use", lambda server, seconds: 1.0)
    with serving([sys.executable, "-c", HEALTHY]) as server:
        endpoint, process = Endpoint(server.url, server, Dialect()), psutil.Process(server.pid)
        for _ in range(2):
            with endpoint.awake():
                assert process.status() != psutil.STATUS_STOPPED
            assert os.waitid(os.P_PID, server.pid, os.WSTOPPED).si_code == os.CLD_STOPPED
    assert not process.is_running()
