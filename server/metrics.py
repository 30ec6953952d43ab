"""The Prometheus page: the router's counters, a few gauges per worker, and latencies as clients see them."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from disagg.router import COUNTER_HELP, Router

_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 60.0, 300.0)

_WORKER_GAUGES = {
    "running": ("baton_running_requests", "Requests that a worker is running."),
    "queued": ("baton_queued_requests", "Requests that wait at a worker."),
    "pages_in_use": ("baton_kv_pages_in_use", "KV pages that requests hold."),
    "pages_cached": ("baton_kv_pages_cached", "KV pages kept only for reuse."),
    "pages_total": ("baton_kv_pages_capacity", "KV pages in a worker's pool."),
}


class Histogram:
    """Unlike the library's, it takes no lock and records a whole burst in one call."""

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


class Metrics(Collector):
    def __init__(self, router: Router) -> None:
        self.latencies = Latencies()
        self._router = router

    def page(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        counters = {name: CounterMetricFamily(name, help) for name, help in COUNTER_HELP.items()}
        for name, labels, value in self._router.counters():
            counters[name].add_sample(name, labels, value)
        yield from counters.values()
        workers = self._router.workers()
        for field, (name, help) in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(name, help, labels=["worker", "role", "rank"])
            for worker in workers:
                gauge.add_metric([str(worker.id), worker.role, str(worker.rank)], getattr(worker, field))
            yield gauge
        for histogram in vars(self.latencies).values():
            yield histogram.family()
