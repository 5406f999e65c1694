"""The gateway's metrics by tenant and by adapter. Each label takes a bounded number of values."""

from collections.abc import Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from splitserve.gateway.tenants import current_tenant

MAX_LABEL_VALUES = 64
_LABELS_HELP = (
    " A label is empty without tenants, or for the base model. After the first"
    f" {MAX_LABEL_VALUES} names of either, it is (other)."
)


class _BoundedLabel:
    """Gives the first names that it sees a series each, and all later ones a series together."""

    def __init__(self) -> None:
        self._names = {""}

    def __call__(self, name: str) -> str:
        if len(self._names) <= MAX_LABEL_VALUES:
            self._names.add(name)
        return name if name in self._names else "(other)"


class TenantMetrics:
    """Records requests under the tenant of the current task."""

    def __init__(self, registry: CollectorRegistry, latency_buckets: Sequence[float]) -> None:
        self._tenant_label = _BoundedLabel()
        self._adapter_label = _BoundedLabel()
        self._requests = Counter(
            "splitserve_tenant_requests",
            "Requests that have ended, by tenant, LoRA adapter and outcome." + _LABELS_HELP,
            labelnames=["tenant", "adapter", "outcome"],
            registry=registry,
        )
        self._tokens = Counter(
            "splitserve_tenant_tokens",
            "Tokens of the requests that have ended, by tenant, LoRA adapter and kind: prompt,"
            " cached (which are part of those) or completion." + _LABELS_HELP,
            labelnames=["tenant", "adapter", "kind"],
            registry=registry,
        )
        self._time_to_first_token = Histogram(
            "splitserve_tenant_time_to_first_token_seconds",
            "Seconds from reading a request to each choice's first token, by tenant.",
            labelnames=["tenant"],
            buckets=latency_buckets,
            registry=registry,
        )

    def record_first_token(self, seconds: float) -> None:
        """Record the time to a choice's first token."""
        self._time_to_first_token.labels(self._tenant()).observe(seconds)

    def record_request(self, adapter: str, outcome: str, token_counts: Mapping[str, int]) -> None:
        """Record a request that has ended. The counts have names such as "prompt_tokens"."""
        labels = self._tenant(), self._adapter_label(adapter)
        self._requests.labels(*labels, outcome).inc()
        for name, count in token_counts.items():
            self._tokens.labels(*labels, name.removesuffix("_tokens")).inc(count)

    def _tenant(self) -> str:
        return self._tenant_label(current_tenant.get().name)
