"""Launch lines that were written for vLLM or SGLang."""

import shlex

import pytest

from baton.cli import router, serve, worker
from baton.library.arguments import flags_of
from baton.options.foreign import OPTIONS
from baton.options.option import SETTINGS, by_name
from engine.errors import LaunchError
from engine.settings import Settings
from server.tools import formats

MTP = {"speculative_algorithm": "MTP"}

# In the manner of each family's model card: the line after the command, and what it sets besides the model and parsers.
LINES = [
    ("Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1", {}),
    ("--model-path Qwen/Qwen3-8B --reasoning-parser qwen3 --tool-call-parser qwen25 --tp 8", {"tp_size": 8}),
    (
        "Qwen/Qwen3-Coder-Next --port 8000 --tensor-parallel-size 2 --enable-auto-tool-choice"
        " --tool-call-parser qwen3_coder --max-model-len 256K --language-model-only",
        {"port": 8000, "tp_size": 2, "context_length": 262144},
    ),
    (
        """Qwen/Qwen3-Next --speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'""",
        MTP | {"speculative_num_steps": 2},
    ),
    (
        "--model-path Qwen/Qwen3-Next --mem-fraction-static 0.8 --speculative-algo NEXTN --speculative-num-steps 3"
        " --speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
        {"mem_fraction_static": 0.8, "speculative_algorithm": "NEXTN"}
        | {"speculative_num_steps": 3, "speculative_num_draft_tokens": 4},
    ),
    (
        "zai-org/GLM-4.7 -tp 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens=1"
        " --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm",
        MTP | {"tp_size": 4, "speculative_num_steps": 1, "served_model_name": "glm"},
    ),
    (
        "--model-path zai-org/GLM-4.5-Air --tool-call-parser glm45 --reasoning-parser glm45"
        " --speculative-algorithm EAGLE --speculative-num-steps 3 --disable-shared-experts-fusion --host 0.0.0.0",
        MTP | {"speculative_num_steps": 3, "host": "0.0.0.0"},
    ),
    (
        "openai/gpt-oss-20b --async-scheduling --tool-call-parser openai --reasoning-parser openai_gptoss"
        " --no-enable-prefix-caching --gpu-memory-utilization 0.95 --max-num-batched-tokens 8k --max-num-seqs 64",
        {"disable_radix_cache": True, "mem_fraction_static": 0.95}
        | {"chunked_prefill_size": 8000, "max_running_requests": 64},
    ),
    ("--model openai/gpt-oss-120b --tool-call-parser gpt-oss --reasoning-parser gpt-oss", {}),
    (
        "deepseek-ai/DeepSeek-R1 --max-model-len 32768 --enforce-eager --enable-expert-parallel --dtype half",
        {"context_length": 32768, "disable_graph": True, "dtype": "float16"},
    ),
    (
        "--model deepseek-ai/DeepSeek-V3.2 --tp 8 --dp 8 --ep 8 --enable-dp-attention --trust-remote-code"
        " --tool-call-parser deepseekv32 --reasoning-parser deepseek-v3",
        {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True, "trust_remote_code": True},
    ),
    (
        "deepseek-ai/DeepSeek-V3.2 --tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32 --max-model-len -1"
        " --kv-cache-dtype auto -pp 1 --revision main --enable-prefix-caching --enable-lora=false"
        " --cudagraph-capture-sizes 1 2 4",
        {},
    ),
    (
        "Qwen/Qwen3-8B --enable-lora --lora-modules a=org/b 'c=/my adapters/d' --max-loras 2 --max-cpu-loras 4",
        {"enable_lora": True, "lora_paths": ["a=org/b", "c=/my adapters/d"]}
        | {"max_loras_per_batch": 2, "max_loaded_loras": 4},
    ),
    (
        """Qwen/Qwen3-8B --lora-backend triton --lora-paths '{"lora_name": "a", "lora_path": "b", "pinned": true}'"""
        """ '{"name": "c", "path": "d"}'""",
        {"lora_paths": ["a=b", "c=d"]},
    ),
    ("Qwen/Qwen3-8B --scheduling-policy fcfs", {"priority_head_start": 0}),
    ("Qwen/Qwen3-8B --scheduling-policy priority --limit-mm-per-prompt.image 0 --limit_mm_per_prompt.video=0", {}),
    (
        """Qwen/Qwen3-8B --speculative-config '{"model": "Qwen/Qwen3-0.6B"}'""",
        {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "Qwen/Qwen3-0.6B"},
    ),
    (
        """Qwen/Qwen3-8B --speculative-config '{"model": "a/Qwen3-8B-EAGLE3"}'""",
        {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": "a/Qwen3-8B-EAGLE3"},
    ),
]


def parse(line, **environment):
    return serve.parse(shlex.split(line), environment)


@pytest.mark.parametrize(("line", "expected"), LINES)
def test_a_usual_launch_line_sets_what_it_means(line, expected):
    settings = parse(line)
    assert settings.model.model_path == next(word for word in line.split() if "/" in word)
    assert settings.replace(model_path="", tool_call_parser=None, reasoning_parser=None) == Settings.of(**expected)
    for name, known in (("tool_call_parser", formats.CALL_FORMATS), ("reasoning_parser", formats.REASONING_FORMATS)):
        spelling = getattr(settings.model, name)
        assert bool(formats.chosen(name, spelling, known, None)) == bool(spelling)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --kv-cache-dtype fp8", "--kv-cache-dtype is not supported, except as auto: KV has the format of --dtype"),
        ("m --quantization awq_marlin", "a quantized checkpoint needs no flag"),
        ("m --scheduling-policy lifo", "fcfs or priority"),
        ("m --default-chat-template-kwargs.enable_thinking false", "unknown flag"),
        ("m -pp 2", "use --tp-size"),
        ("m --revision v2", "serve its folder"),
        ("""m --rope-scaling '{"rope_type":"yarn","factor":4.0}'""", "edit config.json"),
        ("m --ssl-ca-certs s3cret --port 1", "reverse proxy"),
        ("m --hf-token s3cret", "set HF_TOKEN"),
        ("m --lora-paths /an/adapter", "NAME=PATH"),
        ("m --lora-paths a=b a=c", "one name to two"),
        ("m --lora-paths a=b c=d --max-loaded-loras 1", "at least that"),
        ("m --lora-modules '{name: a}'", "JSON with a name and a path"),
        ("m --enable-priority-scheduling", "lower is sooner"),
        ("m --speculative-config '{method: mtp}'", "must be a JSON object"),
        ("""m --speculative-config '{"method": "medusa"}'""", "one of these methods"),
        ("""m --speculative-config '{"method": "mtp", "num_speculative_tokens": "x"}'""", "a whole number"),
        ("m --no-enable-prefix-caching=perhaps", "true or false"),
        ("--enable-auto-tool-choice m", "must be true or false"),
        ("m --model n", "not both"),
        ("m s3cret --api-key a", "unexpected argument, not shown"),
        ("m --enable-time-travel", "unknown flag --enable-time-travel"),
    ],
)
def test_what_would_change_a_reply_is_refused_with_what_to_use(line, message):
    with pytest.raises(LaunchError, match=message) as refusal:
        parse(line)
    assert "s3cret" not in str(refusal.value)


def test_the_library_takes_a_dict_where_a_flag_takes_json():
    flags = flags_of({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}, "hf_overrides": {}})
    assert serve.parse(flags, {}) == Settings.of(speculative_algorithm="NGRAM", speculative_num_steps=2)


def test_ignored_flags_are_named_once_and_have_no_variables(capsys):
    assert parse("--swap-space 4 --enable-auto-tool-choice", BATON_REVISION="4a155b3") == Settings()
    expected = "baton: ignoring --enable-auto-tool-choice, --swap-space, which cannot change a reply\n"
    assert capsys.readouterr().err == expected


def test_a_config_file_of_vllm_is_read_and_a_flag_beats_it(tmp_path):
    (path := tmp_path / "c.yaml").write_text("model: m\nenable-prefix-caching: false\nuvicorn-log-level: info\n")
    assert parse(f"--config {path}") == Settings.of(model_path="m", disable_radix_cache=True)
    assert parse(f"n --config {path} --disable-radix-cache=false") == Settings.of(model_path="n")
    path.write_text("disable-radix-cache: false\n")
    assert parse(f"--config {path} --no-enable-prefix-caching").cache.disable_radix_cache
    path.write_text("port: 1\nssl-ca-certs: a.pem\n")
    with pytest.raises(LaunchError, match="line 2: ssl-ca-certs is not supported"):
        parse(f"--config {path}")


def test_the_router_and_a_worker_take_the_same_line():
    for command in (router, worker):
        settings = command.parse(["m", "--enable-auto-tool-choice", "--max-num-seqs", "3"], {})
        assert (settings.model.model_path, settings.schedule.max_running_requests) == ("m", 3)


def test_no_name_has_two_meanings():
    names = [each.name for each in OPTIONS]
    assert len(set(names)) == len(names) and not by_name(SETTINGS).keys() & names


def test_a_config_file_lists_adapters(tmp_path):
    (config := tmp_path / "baton.yaml").write_text(
        "lora_paths:\n  - a=org/b\n  - c=/my adapters/d,e/f\n  - g=/runs/lr=1e-4\n"
    )
    assert parse(f"m --config {config}").lora.paths == {"a": "org/b", "c": "/my adapters/d,e/f", "g": "/runs/lr=1e-4"}
