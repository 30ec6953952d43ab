"""Every setting, defined once. A field's name is its flag, its config key and its BATON_ variable.

A class takes the group that it reads. Only the code that puts a process together takes all of `Settings`.
"""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, dataclass_transform

from engine.errors import LaunchError

Role = Literal["prefill", "decode", "null"]

_SHORTEST_CLUSTER_KEY = 16
_URLS = "state_store", "kv_store", "otlp_traces_endpoint"  # which may hold a password


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    low: float | None = None,
    high: float | None = None,
    positive: bool = False,
) -> Any:
    """In a list, the bounds are for each item."""
    metadata = {"help": help, "aliases": aliases, "low": low, "high": high, "positive": positive}
    return field(default=default, metadata=metadata)


def secret(help: str) -> Any:
    """A key. It is left out of `repr` and of `Settings.public()`, and NAME_file is another way to give it."""
    return field(default=None, repr=False, metadata=setting(None, help).metadata)


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class SettingsGroup:
    """Each subclass is a frozen dataclass, whose fields are made by `setting`."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for each in fields(self):
            given, low, high = getattr(self, each.name), each.metadata["low"], each.metadata["high"]
            for value in given if isinstance(given, list) else [] if given is None else [given]:
                if low is not None and not low <= value <= (high or float("inf")):
                    allowed = f"at least {low}" if high is None else f"between {low} and {high}"
                    raise LaunchError(f"{flag_of(each.name)} must be {allowed}, got {value}")
                if each.metadata["positive"] and not value > 0:
                    raise LaunchError(f"{flag_of(each.name)} must be a number above 0, got {value:g}")


class ModelSettings(SettingsGroup):
    """What is served, and how its text is read."""

    model_path: str = setting("", "Hugging Face name or folder of the model.", aliases=("model",))
    served_model_name: str | None = setting(None, "The name that clients use. Default: the model path.")
    chat_template: str | None = setting(None, "A Jinja file to use instead of the model's chat template.")
    context_length: int | None = setting(
        None,
        "Most tokens in a prompt and its reply. Default: the model's, or what the pool holds if less.",
        aliases=("max_model_len",),
        low=2,
    )
    tool_call_parser: str | None = setting(None, "Format of the model's tool calls. Default: from its chat template.")
    reasoning_parser: str | None = setting(None, "Format of the model's reasoning. Default: from its chat template.")
    trust_remote_code: bool = setting(False, "Accepted and ignored: a model's code is never run.")


class HttpSettings(SettingsGroup):
    """The router's HTTP server, and who may call it."""

    host: str = setting("127.0.0.1", "Address to serve HTTP on.")
    port: int = setting(30000, "Port to serve HTTP on.", low=0, high=65535)
    ssl_certfile: str | None = setting(None, "A PEM file of the certificate and its chain, to serve HTTPS with.")
    ssl_keyfile: str | None = setting(None, "A PEM file of its private key. Default: the one in `--ssl-certfile`.")
    allowed_origins: list[str] | None = setting(
        None, "Web pages that may call the server, by origin, or * for all. Default: only its own."
    )
    allowed_hosts: list[str] | None = setting(
        None, "Further `Host` names that a server without an API key answers to, or * for all."
    )
    incremental_streaming_output: bool = setting(False, "Stream only what is new from /generate.")
    disable_event_ids: bool = setting(
        False, "Leave the `id:` lines out of streams, for clients that cannot skip them. Such streams cannot resume."
    )
    shutdown_timeout: float = setting(30.0, "Seconds that open streams get to finish after a SIGTERM.", low=0)
    client_timeout: float = setting(
        60.0, "Seconds that a client may take to send a request, or go without reading its reply.", low=0.1
    )
    api_key: str | None = secret("The key that clients must send. Health routes and metrics need none.")
    api_key_file: str | None = setting(None, "A file that holds the API key.")
    admin_api_key: str | None = secret("The key for routes that pause, update, abort or drain. Default: the API key.")
    admin_api_key_file: str | None = setting(None, "A file that holds the admin key.")
    allow_unauthenticated_admin: bool = setting(False, "With no key, serve admin routes on any address.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.allow_unauthenticated_admin and (self.api_key or self.admin_api_key):
            raise LaunchError("--allow-unauthenticated-admin cannot go with --api-key or --admin-api-key")


class AdmissionSettings(SettingsGroup):
    """How much the router takes on."""

    max_queued_requests: int = setting(
        4096, "Most open requests; more get a 429.", aliases=("max_num_queued_reqs",), low=1
    )
    max_queued_tokens: int = setting(1 << 26, "Most prompt tokens, times n, in open requests; more get a 429.", low=1)
    priority_head_start: int = setting(
        4096,
        "Earlier requests that one of `priority` -1 goes ahead of. 0 serves all in their order.",
        low=0,
        high=1 << 30,
    )
    max_reply_logprobs: int = setting(1 << 22, "Most logprobs in one reply; it fails past that.", low=1)
    max_mask_bytes: int = setting(256 << 20, "Most bytes of masks and routed experts in one choice.", low=1)
    max_total_mask_bytes: int = setting(2 << 30, "Most bytes of those in all open requests; the largest fails.", low=1)


class FleetSettings(SettingsGroup):
    """Which workers there are, and how they reach the router and each other."""

    prefill_workers: int = setting(
        1,
        "Prefill workers to start. 0 makes the others colocated engines, and is the default if no GPU is spare.",
        low=0,
    )
    decode_workers: int = setting(1, "Decode workers to start.", low=1)
    prefill_tp_size: int = setting(1, "Tensor-parallel ranks in each prefill worker of `serve`.", low=1, high=256)
    disaggregation_mode: Role = setting("null", "This worker's role; null does both.")
    router: str | None = setting(None, "The worker endpoint of each router, with commas between, for a worker to dial.")
    worker_endpoint: str | None = setting(None, "Where the router listens for workers (ipc://PATH or tcp://H:P).")
    kv_host: str | None = setting(
        None, "This host's address, for other workers to dial over TCP. Default: the one that faces the router."
    )
    kv_port: int = setting(0, "The first of this worker's KV ports. Default: any that are free.", low=0, high=65535)
    disaggregation_transfer_backend: Literal["zmq", "nixl"] = setting("zmq", "What moves KV pages between workers.")
    cluster_key: str | None = secret("Authenticates and encrypts worker links. Required for any over TCP.")
    cluster_key_file: str | None = setting(None, "A file that holds the cluster key.")
    local_prefill_tokens: int = setting(
        64, "A decode worker that lacks fewer tokens than this computes them itself.", low=0
    )
    worker_timeout: float = setting(
        10.0, "Seconds without progress after which a worker, or a rank in a collective, is given up.", low=1
    )
    health_dir: str | None = setting(
        None, "Folder in which a worker shows `baton health` that it advances. With it, a wedged worker exits."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cluster_key is not None and len(self.cluster_key) < _SHORTEST_CLUSTER_KEY:
            raise LaunchError(
                f"--cluster-key must have at least {_SHORTEST_CLUSTER_KEY} characters; `openssl rand -hex 32` makes one"
            )


class StateSettings(SettingsGroup):
    """Weight updates, and the router's saved state."""

    weights_dir: str | None = setting(
        None,
        "Folder for this host's copy of updated weights. Default: one in the router's `--state-store` if that is given,"
        " or else in $TMPDIR or /var/tmp.",
    )
    state_store: str | None = setting(
        None,
        "Where the served weights' version, a pause and drains are kept: file:///DIR, or for several routers"
        " etcd://H:P[,H:P]."
        " Default: a folder for this host, port and model in ~/.local/state/baton.",
    )
    fresh: bool = setting(False, "Discard the saved state and any updated weights, and serve the model path.")
    trainer_timeout: float = setting(
        300.0, "Seconds that a trainer may be silent: while it joins, in an update, or in a pause.", low=1
    )
    bucket_timeout: float = setting(
        5.0, "Seconds of silence that end a step whose buckets come without a pause and leave tensors out.", low=0.1
    )


class ParallelSettings(SettingsGroup):
    """A worker's ranks, and what they share on a host. With `serve` these size the decode workers."""

    dp_size: int = setting(
        1,
        "Data-parallel ranks in a worker, each with its own requests and KV.",
        aliases=("data_parallel_size", "dp"),
        low=1,
        high=256,
    )
    enable_dp_attention: bool = setting(False, "Data-parallel ranks share one copy of the MLP or the experts.")
    tp_size: int = setting(
        1, "Tensor-parallel ranks that share each request.", aliases=("tensor_parallel_size", "tp"), low=1, high=256
    )
    nnodes: int = setting(1, "Hosts that share this worker's ranks. Each runs `baton worker`.", low=1, high=256)
    node_rank: int = setting(0, "Which of those hosts this is.", low=0)
    dist_init_addr: str | None = setting(
        None, "HOST:PORT on node 0, where the nodes meet.", aliases=("nccl_init_addr",)
    )
    host_memory: float | None = setting(
        None, "GiB for all workers on this host. Default: what the machine or container has free.", low=0.001
    )
    workers_per_host: int = setting(1, "Ranks, of all workers, that share this host's memory. `serve` sets it.", low=1)
    weight_sharers: int | None = setting(
        None,
        "Ranks on this host that hold the same weights as this one, and on the cpu device need memory for one copy."
        " `serve` sets it. Default: `--workers-per-host`, or 1 if ranks divide the model.",
        low=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pools_tokens and self.tp_size not in (1, self.dp_size):
            raise LaunchError("with --enable-dp-attention, --tp-size must equal --dp-size or be left out")
        if self.node_rank >= self.nnodes:
            raise LaunchError("--node-rank must be less than --nnodes")
        if self.nnodes > 1 and (self.group_size == 1 or self.group_size != self.ranks):
            raise LaunchError(
                "--nnodes needs ranks that share one model: --tp-size, or --dp-size with --enable-dp-attention."
                " Start independent ranks as separate workers"
            )
        if self.ranks % self.nnodes:
            raise LaunchError(f"{self.ranks} ranks cannot be divided among {self.nnodes} nodes")

    @property
    def pools_tokens(self) -> bool:
        return self.enable_dp_attention and self.dp_size > 1

    @property
    def group_size(self) -> int:
        """How many ranks meet in each collective."""
        return self.dp_size if self.pools_tokens else self.tp_size

    @property
    def ranks(self) -> int:
        """Processes in a worker."""
        return self.dp_size if self.pools_tokens else self.dp_size * self.tp_size


class ComputeSettings(SettingsGroup):
    """A rank's device, and the numbers that it computes with."""

    device: Literal["auto", "cpu", "cuda", "reference"] = setting(
        "auto", "Where to compute. auto is cuda if there is a GPU, and otherwise cpu."
    )
    base_gpu_id: int = setting(
        0, "The first GPU to use; each further rank takes the next. With one GPU, all share it.", low=0
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto", "Number format of weights and KV. auto is bfloat16, the only one on the cpu device."
    )
    quantization: Literal["int8", "fp8", "int4"] | None = setting(
        None, "Round unquantized weights to this format as they load. Replies change slightly, and stay exact."
    )
    threads: int | None = setting(None, "Most compute threads per worker. Default: one per core.", low=1, high=1024)
    disable_weight_sharing: bool = setting(False, "On the cpu device, give each rank its own copy of the weights.")
    enable_memory_saver: bool = setting(
        False,
        "On the cuda device, let /release_memory_occupation free weights and KV. Other devices always can.",
        aliases=("enable_sleep_mode",),
    )
    disable_graph: bool = setting(False, "Launch kernels one by one.", aliases=("disable_cuda_graph", "enforce_eager"))


class CacheSettings(SettingsGroup):
    """A rank's KV pool."""

    page_size: int = setting(16, "Tokens in a KV page.", aliases=("block_size",), low=1, high=1024)
    max_total_tokens: int | None = setting(None, "Tokens in a worker's KV pool. Default: what memory allows.", low=1)
    max_rolling_pages: int | None = setting(
        None,
        "A worker's pages for sliding windows, or its recurrent states and snapshots. Default: a share of memory.",
        low=1,
    )
    mem_fraction_static: float = setting(
        0.7,
        "The part of a worker's share of memory that its weights and KV pool may take. On a GPU the default is 0.9.",
        aliases=("gpu_memory_utilization", "mem_fraction"),
        low=0.0001,
        high=1,
    )
    disable_radix_cache: bool = setting(False, "Never reuse KV pages between requests.")
    kv_host_cache_size: float = setting(
        0.0, "GiB of host memory in which a rank keeps pages that leave its pool.", low=0
    )
    kv_store: str | None = setting(
        None, "Where pages outlive their worker: file:///DIR or redis://[:PASSWORD@]H:P[/DB]."
    )
    kv_store_size: float = setting(32.0, "GiB that the pages in `--kv-store` may take.", positive=True)


class ScheduleSettings(SettingsGroup):
    """What goes into a step."""

    max_running_requests: int = setting(
        256, "Most requests that a worker runs at once.", aliases=("max_num_seqs",), low=1, high=65536
    )
    chunked_prefill_size: int = setting(
        512,
        "Most tokens in one step. On a GPU the default is 2048.",
        aliases=("max_num_batched_tokens",),
        low=1,
        high=65536,
    )
    disable_overlap_schedule: bool = setting(False, "Finish each step before planning the next.")


class SpeculationSettings(SettingsGroup):
    """The drafter."""

    speculative_algorithm: (
        Literal["EAGLE", "EAGLE3", "DFLASH", "NEXTN", "MTP", "STANDALONE", "NGRAM", "SUFFIX"] | None
    ) = setting(None, "How to draft tokens. It changes the speed and never the reply.", aliases=("speculative_algo",))
    speculative_draft_model_path: str | None = setting(
        None,
        "Hugging Face name or folder of the draft head or model.",
        aliases=("speculative_draft_model", "spec_model"),
    )
    speculative_num_steps: int | None = setting(
        None,
        "Drafts per step. Default: whatever is measured to be fastest, down to none.",
        aliases=("spec_tokens",),
        low=1,
        high=16,
    )
    speculative_num_draft_tokens: int | None = setting(
        None,
        "Tokens verified per step: another way to give the drafts per step, plus one.",
        low=2,
        high=17,
        aliases=("speculative_dflash_block_size",),
    )
    speculative_cache_megabytes: int = setting(
        64, "What NGRAM may remember of earlier replies, on each rank.", low=1, high=8192
    )
    speculative_eagle_topk: int = setting(1, "Branches per draft. Only 1, a chain, is supported.", low=1)
    enable_multi_layer_eagle: bool = setting(False, "The EAGLE head has a separate layer for each draft step.")
    speculative_draft_graph: Literal["single", "per-step"] = setting(
        "single", "Replay a step's draft passes as one graph, or as one graph each."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        algorithm, path = self.speculative_algorithm, self.speculative_draft_model_path
        if self.speculative_eagle_topk > 1:
            raise LaunchError("--speculative-eagle-topk above 1 is not supported: drafts are chains, not trees")
        if self.speculative_num_draft_tokens not in (None, (self.draft_steps or 0) + 1):
            raise LaunchError("--speculative-num-draft-tokens must be --speculative-num-steps plus one")
        if algorithm is None and (path or self.draft_steps):
            raise LaunchError("a draft model or length needs --speculative-algorithm")
        if self.enable_multi_layer_eagle and algorithm not in ("EAGLE", "EAGLE3", "NEXTN", "MTP"):
            raise LaunchError("--enable-multi-layer-eagle needs --speculative-algorithm EAGLE")
        if algorithm and not self.drafts_from_target and bool(path) == self.drafts_from_text:
            raise LaunchError(f"{algorithm} {'takes no' if path else 'needs a'} --speculative-draft-model-path")

    @property
    def drafts_from_target(self) -> bool:
        """With layers that the target's own checkpoint holds."""
        return self.speculative_algorithm in ("NEXTN", "MTP")

    @property
    def drafts_from_text(self) -> bool:
        """With no network. SUFFIX is vLLM's name for what NGRAM does."""
        return self.speculative_algorithm in ("NGRAM", "SUFFIX")

    @property
    def draft_steps(self) -> int | None:
        """None if the number adapts."""
        return self.speculative_num_steps or (self.speculative_num_draft_tokens or 1) - 1 or None


class LoraSettings(SettingsGroup):
    """LoRA adapters."""

    lora_paths: list[str] | None = setting(
        None,
        "PEFT adapters to load at launch, each as NAME=PATH, with a folder or a Hugging Face name.",
        aliases=("lora_modules",),
    )
    enable_lora: bool = setting(
        False, "Set memory aside for adapters at launch. A GPU needs this or `--lora-paths`; a CPU needs neither."
    )
    max_loras_per_batch: int = setting(
        8, "Most adapters in one step. Requests for others wait their turn.", aliases=("max_loras",), low=1, high=256
    )
    max_lora_rank: int = setting(64, "The highest rank that an adapter may have.", low=1, high=1024)
    max_loaded_loras: int = setting(
        64, "Most adapters that are loaded at once.", aliases=("max_cpu_loras",), low=1, high=1024
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        pairs = [each.partition("=") for each in self.lora_paths or ()]
        if not all(name and path for name, _, path in pairs):
            raise LaunchError("--lora-paths must give each adapter as NAME=PATH")
        if len(self.paths) < len(pairs):
            raise LaunchError("--lora-paths gives one name to two adapters")
        if len(pairs) > self.max_loaded_loras:
            raise LaunchError(f"--lora-paths has {len(pairs)} adapters, so --max-loaded-loras must be at least that")

    @property
    def paths(self) -> dict[str, str]:
        return {name: path for name, _, path in (each.partition("=") for each in self.lora_paths or ())}

    @property
    def reserves(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)


class ObservabilitySettings(SettingsGroup):
    """Logs and traces."""

    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "How much to log.")
    status_interval: float = setting(10.0, "Seconds between status lines while there is activity. 0 is off.", low=0)
    profile: str | None = setting(None, "A file to write a Chrome trace of every rank's host and device to.")
    profile_megabytes: int = setting(256, "The size at which the trace stops growing.", low=1)
    otlp_traces_endpoint: str | None = setting(
        None, "An OpenTelemetry collector's URL, to send each request's spans to."
    )
    enable_metrics: bool = setting(False, "Accepted and ignored: /metrics is always on.")


@dataclass(frozen=True)
class Settings:
    model: ModelSettings = ModelSettings()
    http: HttpSettings = HttpSettings()
    admission: AdmissionSettings = AdmissionSettings()
    fleet: FleetSettings = FleetSettings()
    state: StateSettings = StateSettings()
    parallel: ParallelSettings = ParallelSettings()
    compute: ComputeSettings = ComputeSettings()
    cache: CacheSettings = CacheSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    speculation: SpeculationSettings = SpeculationSettings()
    lora: LoraSettings = LoraSettings()
    observability: ObservabilitySettings = ObservabilitySettings()

    @staticmethod
    def of(**values: Any) -> "Settings":
        """From flags' names: `Settings.of(model_path="m", tp_size=2)`."""
        return Settings().replace(**values)

    def replace(self, **values: Any) -> "Settings":
        changes: dict[str, dict[str, Any]] = {}
        for name, value in values.items():
            changes.setdefault(_GROUP_OF[name], {})[name] = value
        return replace(self, **{group: replace(getattr(self, group), **each) for group, each in changes.items()})

    def flat(self) -> dict[str, Any]:
        """By flags' names, keys included."""
        return {name: value for group in asdict(self).values() for name, value in group.items()}

    def public(self) -> dict[str, Any]:
        shown = {name: value for name, value in self.flat().items() if name not in SECRETS}
        return shown | {name: shown[name] and without_password(shown[name]) for name in _URLS}


def without_password(url: str) -> str:
    """It hides too much of a malformed URL, rather than too little."""
    if url.startswith("file://") or not re.search("[@?#]", url):
        return url
    scheme = re.match(r"(\w+://)?", url)
    assert scheme
    return f"{scheme[0]}***@{'' if re.search('[?#]', url) else url.rpartition('@')[2]}"


GROUPS: dict[str, Any] = {name: type(group) for name, group in vars(Settings()).items()}
_GROUP_OF = {each.name: name for name, group in GROUPS.items() for each in fields(group)}
SECRETS = tuple(each.name for group in GROUPS.values() for each in fields(group) if not each.repr)
