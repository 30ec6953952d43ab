"""vLLM's and SGLang's flags that are not just other names for settings. docs/reference.md lists them from here.

One that could change a reply, or who sees it, is never ignored.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from baton.options.option import SETTINGS, Option, by_name
from engine.errors import LaunchError
from server.tools.formats import TOKENIZER_MODES

Values = dict[str, Any]

SERVING_COMMANDS = "serve", "router", "worker", "run-batch"
_OWN = by_name(SETTINGS)
_SHORT_FLAG = re.compile(r"-(?=(tp|dp|pp|ep)(=|$))")
_DOTTED_FLAG = re.compile(r"--speculative[-_]config\.(method|model|num[-_]speculative[-_]tokens)(?==|$)")
_SWITCH = re.compile(r"((en|dis)able|async|skip|language)[-_][\w-]+$")
_METHODS = {"eagle": "EAGLE", "eagle3": "EAGLE3", "dflash": "DFLASH", "ngram": "NGRAM", "draft_model": "STANDALONE"}
_METHODS["suffix"] = "SUFFIX"


@dataclass(frozen=True)
class Ignored:
    names: str
    note: str

    def parse(self, source: str, text: str) -> Values:
        if _SWITCH.search(source):
            _is_on(source, text)  # or it would swallow a model that follows it
        return {}


@dataclass(frozen=True)
class Refused:
    names: str
    note: str
    neutral: tuple[str, ...] = ()  # values that ask for nothing, besides false

    def parse(self, source: str, text: str) -> Values:
        """The text may be a key, so it is not quoted."""
        if text.strip().lower() not in (*self.neutral, "false", "", "{}"):
            unless = f", except as {' or '.join(self.neutral)}" if self.neutral else ""
            raise LaunchError(f"{source} is not supported{unless}: {self.note}")
        return {}


@dataclass(frozen=True)
class Translated:
    names: str
    note: str
    parse: Callable[[str, str], Values]


def _is_on(source: str, text: str) -> bool:
    try:
        return click.BOOL(text)
    except click.BadParameter:
        raise LaunchError(f"{source} must be true or false") from None


def _method(source: str, text: str) -> Values:
    method = text.strip().lower()
    if not (algorithm := "MTP" if method.endswith("mtp") else _METHODS.get(method)):
        raise LaunchError(f"{source} needs one of these methods: mtp, {', '.join(_METHODS)}")
    return {"speculative_algorithm": algorithm}


def _speculation(source: str, text: str) -> Values:
    """Its other keys can change only the speed."""
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError):
        raise LaunchError(f"{source} must be a JSON object, in single quotes") from None
    names = {"model": "speculative_draft_model_path", "num_speculative_tokens": "speculative_num_steps"}
    values = {
        name: _OWN[name].parse(str(config[key]), f"{source}'s {key}") for key, name in names.items() if config.get(key)
    }
    method, model = config.get("method"), str(config.get("model") or "").lower()
    if model and not method:  # vLLM goes by the draft model's name too
        method = next((each for each in ("eagle3", "eagle", "dflash") if each in model), "draft_model")
    return values | _method(source, str(method))


def _policy(source: str, text: str) -> Values:
    if (policy := text.strip().lower()) not in ("fcfs", "priority"):
        raise LaunchError(f"{source} must be fcfs or priority")
    return {"priority_head_start": 0} if policy == "fcfs" else {}


ROWS: tuple[Translated | Ignored | Refused, ...] = (
    Translated(
        "enable-prefix-caching",
        "the opposite of --disable-radix-cache",
        lambda source, text: {"disable_radix_cache": not _is_on(source, text)},
    ),
    Translated(
        "no-enable-prefix-caching",
        "--disable-radix-cache",
        lambda source, text: {"disable_radix_cache": _is_on(source, text)},
    ),
    Translated("speculative-config", "its method, model and num_speculative_tokens set the drafter", _speculation),
    Translated("spec-method", "--speculative-algorithm, by vLLM's names", _method),
    Translated("scheduling-policy", "fcfs is --priority-head-start 0, and priority is the default", _policy),
    Ignored(
        "enable-auto-tool-choice enable-reasoning enable-chunked-prefill enable-mixed-chunk async-scheduling"
        " enable-deterministic-inference enable-cache-report enable-prompt-tokens-details enable-request-id-headers"
        " enable-tokenizer-info-endpoint enable-server-load-tracking schedule-low-priority-values-first",
        "it is always on",
    ),
    Ignored("enable-return-routed-experts", "each request asks for them, with return_routed_experts"),
    Ignored(
        "attention-backend prefill-attention-backend decode-attention-backend sampling-backend grammar-backend"
        " guided-decoding-backend moe-backend moe-runner-backend moe-a2a-backend all2all-backend compilation-config"
        " enable-torch-compile torch-compile-max-bs cuda-graph-max-bs cuda-graph-max-bs-decode cudagraph-capture-sizes"
        " max-cudagraph-capture-size max-seq-len-to-capture disable-custom-all-reduce disable-shared-experts-fusion"
        " enable-p2p-check optimization-level performance-mode",
        "Baton has its own kernels",
    ),
    Ignored(
        "enable-expert-parallel ep-size ep expert-parallel-size enable-eplb enable-dp-lm-head"
        " distributed-executor-backend load-balance-method",
        "--tp-size, --dp-size and --enable-dp-attention decide the layout",
    ),
    Ignored(
        "swap-space max-prefill-tokens schedule-policy schedule-conservativeness no-enable-chunked-prefill"
        " no-async-scheduling stream-interval max-mamba-cache-size mamba-full-memory-ratio tokenizer-worker-num"
        " api-server-count skip-server-warmup model-loader-extra-config",
        "it tunes a part that Baton does not have",
    ),
    Ignored(
        "disable-log-requests no-enable-log-requests disable-log-stats disable-uvicorn-access-log uvicorn-log-level"
        " log-level-http max-log-len decode-log-interval",
        "--log-level and --status-interval decide what is logged",
    ),
    Ignored(
        "language-model-only limit-mm-per-prompt mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type",
        "only text is served",
    ),
    Ignored(
        "lora-backend lora-target-modules lora-eviction-policy max-lora-chunk-size fully-sharded-loras",
        "an adapter may have any targets, and runs on Baton's own kernels",
    ),
    Refused("lora-dtype", "an adapter has the format of --dtype", ("auto",)),
    Refused("enable-priority-scheduling", "priority is always on, and lower is sooner; negate SGLang's values"),
    Refused("pipeline-parallel-size pp-size pp", "use --tp-size", ("1",)),
    Refused("kv-cache-dtype", "KV has the format of --dtype", ("auto",)),
    Refused("cpu-offload-gb", "use --tp-size, or --device cpu", ("0",)),
    Refused("seed random-seed", "give each request a seed", ("0",)),
    Refused("revision tokenizer-revision code-revision", "download that revision, and serve its folder", ("main",)),
    Refused("download-dir", "set HF_HUB_CACHE"),
    Refused("hf-token", "set HF_TOKEN"),
    Refused("load-format config-format", "a checkpoint is config.json and safetensors", ("auto", "hf", "safetensors")),
    Refused("tokenizer tokenizer-path skip-tokenizer-init", "put tokenizer.json in the model's folder"),
    Refused("tokenizer-mode", "the model's tokenizer.json is used", TOKENIZER_MODES),
    Refused("hf-overrides json-model-override-args rope-scaling rope-theta", "edit config.json in a copy of the model"),
    Refused(
        "generation-config override-generation-config sampling-defaults preferred-sampling-params",
        "send the values in each request, or edit generation_config.json",
        ("auto", "model"),
    ),
    Refused("default-chat-template-kwargs", "send chat_template_kwargs, or set them in a --chat-template"),
    Refused("chat-template-content-format", "the format is found by trying the template", ("auto",)),
    Refused("tool-parser-plugin reasoning-parser-plugin", "leave it out; formats are found from the chat template"),
    Refused("tool-server", "the client runs its tools"),
    Refused("allow-auto-truncate", "a prompt is never cut; shorten it in the client"),
    Refused("logprobs-mode", "logprobs are taken after penalties and temperature; see return_sampling_mask"),
    Refused("max-logprobs", "the most for one token is fixed, and --max-reply-logprobs bounds a whole reply"),
    Refused("task runner is-embedding", "only generation is served", ("auto", "generate")),
    Refused("kv-transfer-config", "use --prefill-workers"),
    Refused("enable-log-requests log-requests enable-log-outputs", "prompts and replies are never logged; use a proxy"),
    Refused(
        "ssl-ca-certs ssl-cert-reqs middleware root-path uds",
        "put a reverse proxy in front of the router",
    ),
)


def _option(name: str, row: Translated | Ignored | Refused) -> Option:
    return Option(name.replace("-", "_"), (), row, False, (), None, row.note)


OPTIONS = [_option(name, row) for row in ROWS for name in row.names.split()]


_FLAGS = {"--lora-paths", "--lora-modules", *(f"--{name}" for row in ROWS for name in row.names.split())}
_IGNORED_FLAGS = {f"--{name}" for row in ROWS if isinstance(row, Ignored) for name in row.names.split()}


def respelled(arguments: list[str]) -> list[str]:
    """As click can read them: a flag is long and has no dot, and has at most one word as its value."""
    words: list[str] = []
    for word in map(_long, arguments):
        follows_value = len(words) > 1 and words[-2].replace("_", "-") in _FLAGS and not words[-1].startswith("-")
        words.append(f"{words.pop()} {word}" if follows_value and not word.startswith("-") else word)
    return words


def _long(word: str) -> str:
    if found := _DOTTED_FLAG.match(word):
        return "--spec-" + re.split("[-_]", found[1])[-1] + word[found.end() :]
    if (found := re.match(r"(--[\w-]+)\.[\w.-]+", word)) and found[1].replace("_", "-") in _IGNORED_FLAGS:
        return found[1] + word[found.end() :]  # one key of its JSON
    return "-" + word if _SHORT_FLAG.match(word) else word


def with_own_layers(values: Values) -> Values:
    """To SGLang, EAGLE without a draft model means the checkpoint's MTP layers."""
    is_bare = values.get("speculative_algorithm") == "EAGLE" and not values.get("speculative_draft_model_path")
    return values | {"speculative_algorithm": "MTP"} if is_bare else values
