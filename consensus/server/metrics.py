"""The service's Prometheus metrics."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from consensus.core.records import Record


class ServerMetrics:
    def __init__(self, get_queue_length: Callable[[], float]) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "consensus_requests", "Requests for scores or completions.", ["status"], registry=registry
        )
        self._rows = Counter("consensus_rows", "Rows by outcome.", ["outcome"], registry=registry)
        self._confidence = Histogram(
            "consensus_confidence",
            "Confidence of the scored rows.",
            buckets=[n / 10 for n in range(1, 11)],
            registry=registry,
        )
        self._latency = Histogram(
            "consensus_latency_seconds",
            "Request latency.",
            buckets=[0.005 * 2**n for n in range(15)],
            registry=registry,
        )
        self._tokens = Counter("consensus_tokens", "Tokens used for scoring.", ["kind"], registry=registry)
        self._cost = Counter("consensus_cost", "Token cost at the configured prices.", registry=registry)
        self._cached = Counter("consensus_cached_rows", "Rows whose scores came from the cache.", registry=registry)
        self.unlogged_rows = Counter(
            "consensus_unlogged_rows", "Rows whose write to the log failed.", registry=registry
        )
        self._decided_count = self._answered_count = 0
        Gauge("consensus_queue_rows", "Rows waiting or being scored.", registry=registry).set_function(get_queue_length)
        coverage = Gauge("consensus_coverage", "Fraction of the decided rows that were answered.", registry=registry)
        coverage.set_function(
            lambda: self._answered_count / self._decided_count if self._decided_count else float("nan")
        )

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._latency.observe(seconds)

    def count_rows(self, records: Sequence[Record]) -> None:
        for record in records:
            self._rows.labels("failed" if record.error else record.decision or "scored").inc()
            self._tokens.labels("prompt").inc(record.meta.get("prompt_tokens", 0))
            self._tokens.labels("completion").inc(record.meta.get("completion_tokens", 0))
            self._cost.inc(record.meta.get("cost", 0))
            self._cached.inc(record.meta.get("cached", 0))
            self._decided_count += record.decision is not None
            self._answered_count += record.decision == "answer"
            if record.confidence is not None:
                self._confidence.observe(record.confidence)

    def render_text(self) -> bytes:
        return generate_latest(self._registry)
