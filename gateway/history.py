"""A gateway's last few minutes of latency and hit rate, for the console and for `top`."""

import asyncio
import math
import time
from collections import deque
from typing import NamedTuple

from prometheus_client import Counter, Histogram

from splitserve.gateway.metrics import Metrics

_SAMPLE_SECONDS = 2.0
_WINDOW_SAMPLES = 5  # Each point covers this many, so that it has enough requests.
_MAX_POINTS = 150


class Point(NamedTuple):
    """The figures of the ten seconds before `time`. Each is None if nothing was measured."""

    time: float  # in seconds since 1970
    first_token_p50_ms: float | None = None
    first_token_p99_ms: float | None = None
    gap_p50_ms: float | None = None
    gap_p99_ms: float | None = None
    hit_rate: float | None = None
    output_tokens_per_second: float = 0


class _Totals(NamedTuple):
    """The metrics at one moment. A histogram has its count up to each bound."""

    time: float
    first_token: dict[float, float]
    gap: dict[float, float]
    cached_tokens: float
    computed_tokens: float
    output_tokens: float


class History:
    """Samples the gateway's metrics. Percentiles are as exact as the histograms' buckets."""

    def __init__(self, metrics: Metrics) -> None:
        self.points: deque[Point] = deque(maxlen=_MAX_POINTS)
        self._metrics = metrics
        self._window = deque([self._totals()], maxlen=_WINDOW_SAMPLES)

    async def sample_forever(self) -> None:
        """Add a point every two seconds, until cancelled."""
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            totals = self._totals()
            self.points.append(_between(self._window[0], totals))
            self._window.append(totals)

    def recent(self) -> Point:
        """Return the figures up to this moment."""
        return _between(self._window[0], self._totals())

    def _totals(self) -> _Totals:
        metrics = self._metrics
        return _Totals(
            time=time.monotonic(),
            first_token=_buckets(metrics.time_to_first_token),
            gap=_buckets(metrics.inter_token_latency),
            cached_tokens=_total(metrics.prompt_tokens.labels("cached")),
            computed_tokens=_total(metrics.prompt_tokens.labels("computed")),
            output_tokens=_total(metrics.generated_tokens),
        )


def _buckets(histogram: Histogram) -> dict[float, float]:
    (family,) = histogram.collect()
    samples = (sample for sample in family.samples if "le" in sample.labels)
    return {float(sample.labels["le"]): sample.value for sample in samples}


def _total(counter: Counter) -> float:
    (family,) = counter.collect()
    return family.samples[0].value


def _between(earlier: _Totals, later: _Totals) -> Point:
    num_cached = later.cached_tokens - earlier.cached_tokens
    num_prompt = num_cached + later.computed_tokens - earlier.computed_tokens
    num_output = later.output_tokens - earlier.output_tokens
    return Point(
        time=time.time(),
        first_token_p50_ms=quantile_ms(earlier.first_token, later.first_token, 0.5),
        first_token_p99_ms=quantile_ms(earlier.first_token, later.first_token, 0.99),
        gap_p50_ms=quantile_ms(earlier.gap, later.gap, 0.5),
        gap_p99_ms=quantile_ms(earlier.gap, later.gap, 0.99),
        hit_rate=num_cached / num_prompt if num_prompt else None,
        output_tokens_per_second=num_output / max(later.time - earlier.time, 1e-3),
    )


def quantile_ms(
    earlier: dict[float, float], later: dict[float, float], share: float
) -> float | None:
    """Return a quantile of what a histogram has gained, interpolated as Prometheus does."""
    rank = share * (later[math.inf] - earlier[math.inf])
    if not rank:
        return None
    lower_bound = 0.0
    num_below = 0.0
    for bound, total in later.items():
        count = total - earlier[bound]
        if count >= rank and bound < math.inf:
            fraction = (rank - num_below) / (count - num_below)
            return 1e3 * (lower_bound + fraction * (bound - lower_bound))
        if bound < math.inf:
            lower_bound = bound
            num_below = count
    return 1e3 * lower_bound
