"""Percentiles of recent latency, and the bound on label values."""

import math

import pytest
from prometheus_client import CollectorRegistry

from splitserve.gateway.history import quantile_ms
from splitserve.gateway.tenant_metrics import MAX_LABEL_VALUES, TenantMetrics


def test_a_quantile_is_of_what_the_histogram_has_gained():
    earlier = {0.1: 50, 0.2: 50, math.inf: 50}
    later = {0.1: 52, 0.2: 58, math.inf: 60}
    assert quantile_ms(earlier, later, 0.5) == pytest.approx(150)
    assert quantile_ms(earlier, later, 0.99) == pytest.approx(200)
    assert quantile_ms(later, later, 0.5) is None


def test_adapters_beyond_the_bound_share_a_series():
    registry = CollectorRegistry()
    metrics = TenantMetrics(registry, latency_buckets=[1])
    for number in range(MAX_LABEL_VALUES + 10):
        metrics.record_request(str(number), "ok", {})
    labels = {"tenant": "", "adapter": "(other)", "outcome": "ok"}
    assert registry.get_sample_value("splitserve_tenant_requests_total", labels) == 10
