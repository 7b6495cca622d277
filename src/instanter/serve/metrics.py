"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from instanter.serve.refusal import STATUS

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """Each server has its own registry, so that a process can hold several."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("instanter_requests", "Requests, by outcome.", ["outcome"], registry=registry)
        self.requests = {outcome: requests.labels(outcome) for outcome in ("ok", *STATUS)}
        swaps = Counter("instanter_swaps", "Checkpoint swaps, by outcome.", ["outcome"], registry=registry)
        self.swaps = {outcome: swaps.labels(outcome) for outcome in ("ok", "failed")}
        self.late = Counter("instanter_late_replies", "Replies that missed their deadline.", registry=registry)
        self.request_seconds = self._histogram("request_seconds", "From receipt to reply.", _SECONDS)
        self.queue_seconds = self._histogram("queue_seconds", "From receipt to the start of the batch.", _SECONDS)
        self.batch_seconds = self._histogram("batch_seconds", "The time that a batch ran for.", _SECONDS)
        self.batch_size = self._histogram("batch_size", "The requests in a batch.", (1, 2, 3, 4, 6, 8, 16, 32, 64))
        self.connections = Gauge("instanter_connections", "Sockets and HTTP requests with a place.", registry=registry)
        self.queued = Gauge("instanter_queued_requests", "Requests that wait for a batch.", registry=registry)
        self.ready = Gauge("instanter_ready", "1 while requests are taken.", registry=registry)
        self.policy = Info("instanter_policy", "The weights being served.", registry=registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"instanter_{name}", text, buckets=buckets, registry=self.registry)
