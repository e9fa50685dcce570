"""What one process tells Prometheus."""

from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from policyport.serving.model import Model

_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """Counts requests and reloads. Labels come only from the served models, so no client can add any."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models, self._registry = models, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._requests = Counter(
            "policyport_requests",
            "Inference requests, by HTTP status.",
            ("model", "protocol", "code"),
            registry=self._registry,
        )
        self._seconds = Histogram(
            "policyport_request_duration_seconds",
            "From a request's headers to its finished reply.",
            ("model", "protocol"),
            buckets=_SECONDS,
            registry=self._registry,
        )
        self._reloads = Counter(
            "policyport_reloads",
            "Changes of a bundle, by whether the new one was loaded or refused.",
            ("model", "outcome"),
            registry=self._registry,
        )

    def count_request(self, model: str, protocol: str, code: int, seconds: float) -> None:
        self._requests.labels(model, protocol, code).inc()
        self._seconds.labels(model, protocol).observe(seconds)

    def count_reload(self, model: str, outcome: str) -> None:
        self._reloads.labels(model, outcome).inc()

    def collect(self) -> list[Metric]:
        serving = GaugeMetricFamily(
            "policyport_model_info",
            "What is being served. sha256 is that of the bundle's policy.json.",
            labels=("model", "target", "sha256"),
        )
        for model in list(self._models.values()):
            serving.add_metric((model.name, model.target, model.sha256), 1)
        return [serving, *self._registry.collect()]


def merged(by_replica: Mapping[str, Iterable[Metric]]) -> list[Metric]:
    """Merge the metrics of several processes, with a label that tells them apart."""
    families: dict[str, Metric] = {}
    for replica, metrics in by_replica.items():
        for metric in metrics:
            family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
            family.samples += [s._replace(labels=s.labels | {"replica": replica}) for s in metric.samples]
    return list(families.values())
