"""The Prometheus page: the router's counters, a few series per rank, and latencies."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from disagg.routing.fleet import Fleet

_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 60.0, 300.0)

COUNTER_HELP = {
    "baton_steps_total": "Forward passes committed.",
    "baton_prefill_tokens_total": "Tokens whose KV was computed outside decoding, on any worker.",
    "baton_remote_prefill_tokens_total": "Tokens that prefill workers computed for decode workers.",
    "baton_kv_transfer_bytes_total": "Bytes of KV pages that decode workers received.",
    "baton_kv_lent_bytes_total": "Bytes of KV pages that decode workers lent to prefill workers.",
    "baton_kv_direct_bytes_total": "Bytes of KV pages that decode workers read from prefill workers, through NIXL.",
    "baton_kv_failed_reads_total": "Reads through NIXL that failed, so that their pages went through ZMQ.",
    "baton_kv_revocations_total": "Times that a prefill worker ended its NIXL agent, because a reader was silent.",
    "baton_kv_host_restored_tokens_total": "Tokens whose pages came back from host memory.",
    "baton_kv_host_written_bytes_total": "Bytes of pages copied to host memory.",
    "baton_kv_host_dropped_pages_total": "Pages that left a pool before they could be copied to host memory.",
    "baton_kv_store_restored_tokens_total": "Tokens whose pages came from the KV store.",
    "baton_kv_store_written_bytes_total": "Bytes of pages written to the KV store.",
    "baton_kv_store_dropped_pages_total": "Pages not written to the KV store, because it failed or fell behind.",
    "baton_kv_store_damaged_pages_total": "Pages from the KV store that failed a check, and were discarded.",
    "baton_kv_store_failures_total": "Reads, writes and probes of the KV store that failed or were late.",
    "baton_rebootstraps_total": "Requests retracted: for lack of pages, by a pause, or by a weight update.",
    "baton_failovers_total": "Requests moved off a lost or draining worker.",
    "baton_spec_draft_tokens_total": "Drafts verified.",
    "baton_spec_accepted_tokens_total": "Drafts accepted.",
    "baton_guard_syncs_total": "Steps that waited for the previous one to be committed, for a grammar on any rank.",
    "baton_war_barrier_total": "Waits of the schedule stream for a step in flight: on its event, or on a fence.",
    "baton_device_idle_seconds_total": "Time that devices spent between steps while there was work.",
    "baton_dropped_messages_total": "Messages between processes that could not be read.",
}
_RANK_LABELS = ("worker", "role", "rank")
_RANK_GAUGES = {
    "running": ("baton_running_requests", "Requests that a rank is running."),
    "queued": ("baton_queued_requests", "Requests that wait at a rank."),
    "backlog": ("baton_prefill_backlog_pages", "KV pages that a rank has yet to compute for other ranks."),
    "pages_in_use": ("baton_kv_pages_in_use", "KV pages that requests hold."),
    "pages_cached": ("baton_kv_pages_cached", "KV pages kept only for reuse."),
    "pages_total": ("baton_kv_pages_capacity", "KV pages in a rank's pool."),
    "rolling_pages_in_use": (
        "baton_rolling_pages_in_use",
        "Pages of windows, or recurrent states, that requests hold.",
    ),
    "rolling_pages_cached": ("baton_rolling_pages_cached", "Pages of windows, or snapshots, kept only for reuse."),
    "rolling_pages_total": ("baton_rolling_pages_capacity", "Rolling pages in a rank's pool; 0 if the model has none."),
}
RANK_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that a rank admitted.",
    "cached_tokens": "Those of a rank's prompt tokens that were found in a cache.",
    "spec_draft_tokens": "Drafts that a rank verified.",
    "spec_accepted_tokens": "Drafts that a rank accepted.",
}


class Histogram:
    """Unlike the library's, it takes no lock and records a step's tokens in one call."""

    def __init__(self, name: str, help: str) -> None:
        self._name = name
        self._help = help
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += times
        self._sum += seconds * times

    def family(self) -> Metric:
        buckets = list(zip([*map(str, _BOUNDS), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._help, buckets=buckets, sum_value=self._sum)


class Latencies:
    def __init__(self) -> None:
        self.first_token = Histogram(
            "baton_time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self.inter_token = Histogram("baton_inter_token_latency_seconds", "Between the tokens of a reply.")
        self.request = Histogram("baton_e2e_request_latency_seconds", "From a request's arrival to its end.")
        # These two have the names that workers report them under.
        self.queue_seconds = Histogram("baton_queue_time_seconds", "From reaching a worker to getting KV pages.")
        self.transfer_seconds = Histogram("baton_kv_transfer_seconds", "From asking for pages to having them all.")

    def observe(self, name: str, seconds: float) -> None:
        if histogram := vars(self).get(name):
            histogram.observe(seconds)


class Metrics(Collector):
    def __init__(self, fleet: Fleet, latencies: Latencies) -> None:
        self.latencies = latencies
        self.generated_tokens = 0
        self.resumed_streams = 0
        self.responses: Counter[int] = Counter()  # by status; 0 if the client left first
        self.stalled_clients = Counter(reading=0, sending=0)
        self._fleet = fleet

    def page(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_fleet()
        yield from self._of_router()
        yield from self._of_adapters()
        yield from self._of_ranks()
        for histogram in vars(self.latencies).values():
            yield histogram.family()

    def _of_fleet(self) -> Iterator[Metric]:
        for name, help in COUNTER_HELP.items():
            key, family = name.removeprefix("baton_").removesuffix("_total"), CounterMetricFamily(name, help)
            if key == "war_barrier":
                for kind in ("event", "fence"):
                    family.add_sample(name, {"kind": kind}, self._fleet.counters[f"{key}_{kind}"])
            elif key == "guard_syncs":
                for member in self._fleet.membership.ready("decode", "null"):
                    labels = {"worker": member.info.worker, "rank": str(member.info.rank)}
                    family.add_sample(name, labels, member.stats.counters.get(key, 0))
            else:
                family.add_sample(name, {}, self._fleet.counters[key])
            yield family

    def _of_router(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("baton_open_requests", "Choices admitted and not ended.", self._fleet.open_requests)
        yield CounterMetricFamily("baton_generated_tokens_total", "Tokens in replies.", self.generated_tokens)
        yield CounterMetricFamily(
            "baton_resumed_streams_total", "Streams that went on from a Last-Event-ID.", self.resumed_streams
        )
        yield _counts(
            "baton_http_responses_total", "Responses, but not to health or metrics.", "status", self.responses
        )
        yield _counts("baton_stalled_clients_total", "Clients that were cut off.", "stopped", self.stalled_clients)

    def _of_adapters(self) -> Iterator[Metric]:
        """This page needs no key, so it names none."""
        names = self._fleet.control.state.adapters
        used = [id for record in self._fleet.records.values() if (id := record.request.params.adapter)]
        yield GaugeMetricFamily("baton_adapters_loaded", "Adapters that a request can name.", len(names))
        yield GaugeMetricFamily(
            "baton_adapters_in_use", "Adapters that open choices use, unloaded ones too.", len(set(used))
        )
        yield GaugeMetricFamily("baton_adapter_requests", "Open choices that use an adapter.", len(used))

    def _of_ranks(self) -> Iterator[Metric]:
        ranks = [([str(each.id), each.role, str(each.rank)], each) for each in self._fleet.membership.statuses()]
        for field, (name, help) in _RANK_GAUGES.items():
            gauge = GaugeMetricFamily(name, help, labels=_RANK_LABELS)
            for labels, rank in ranks:
                gauge.add_metric(labels, getattr(rank, field))
            yield gauge
        for key, help in RANK_COUNTERS.items():
            counter = CounterMetricFamily(f"baton_rank_{key}_total", help, labels=_RANK_LABELS)
            for labels, rank in ranks:
                if rank.leads:  # a tensor-parallel follower serves the same requests
                    counter.add_metric(labels, rank.counters.get(key, 0))
            yield counter


def _counts(name: str, help: str, label: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(name, help, labels=[label])
    for value, count in counts.items():
        family.add_metric([str(value)], count)
    return family
