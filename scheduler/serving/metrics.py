"""The server's metrics, in Prometheus's format."""

from collections.abc import Iterable
from functools import cache

import prometheus_client as prometheus

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [digits * 10.0**power for power in range(-3, 2) for digits in (1, 2.5, 5)]
_ROWS = [2**power for power in range(11)]


class Metrics:
    """An app's metrics. Labels hold only configured names, so no client can add a series."""

    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        requests = prometheus.Counter(
            "trioflow_requests",
            "Requests, by how they ended.",
            ["model", "method", "protocol", "status"],
            registry=registry,
        )
        seconds = prometheus.Histogram(
            "trioflow_request_seconds",
            "The time from a successful request's arrival to its answer.",
            ["model", "method", "protocol"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self.batch_rows = prometheus.Histogram(
            "trioflow_batch_rows", "Batches' sizes.", ["model"], buckets=_ROWS, registry=registry
        )
        self.loads = prometheus.Counter(
            "trioflow_loads", "Attempts to load a version.", ["model", "status"], registry=registry
        )
        self._in_flight = prometheus.Gauge(
            "trioflow_requests_in_flight",
            "Requests that are queued or running, for each version that is available.",
            ["model", "version"],
            registry=registry,
        )

    def count_request(
        self, model: str, method: str, protocol: str, status: str, took: float
    ) -> None:
        self._requests(model, method, protocol, status).inc()
        if status == "OK":
            self._seconds(model, method, protocol).observe(took)

    def page(self, in_flight: Iterable[tuple[str, int, int]]) -> bytes:
        self._in_flight.clear()
        for model, version, count in in_flight:
            self._in_flight.labels(model, version).set(count)
        return prometheus.generate_latest(self._registry)
