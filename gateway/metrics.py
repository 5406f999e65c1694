"""A gateway's own Prometheus metrics, and its one log line for each request."""

import asyncio
import logging
import time
from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from splitserve.errors import SplitserveError
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.deadline import Deadline
from splitserve.observability import tracing
from splitserve.reply import Chunk

logger = logging.getLogger(__name__)
_SECONDS = [round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_OUTCOMES = {400: "invalid", 404: "invalid", 429: "overloaded", 504: "deadline"}


class Metrics:
    def __init__(self, fleet: Fleet, capacity: Capacity) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.first_token = self._histogram("time_to_first_token_seconds", "For each choice.")
        self.inter_token = self._histogram("inter_token_seconds", "Between a choice's tokens.")
        outcomes = "ok", "cancelled", "error", *_OUTCOMES.values()
        self.requests = self._counter("requests", "By how they ended.", "outcome", *outcomes)
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Of finished requests.", "source", "cached", "computed"
        )
        self.generated = Counter("splitserve_generated_tokens", "Relayed.", registry=self.registry)
        self.failovers = self._counter(
            "failovers", "Requests resumed on another worker.", "cause", "lost", "moved"
        )
        self._gauge("requests_in_flight", "Choices admitted.").set_function(
            lambda: capacity.choices
        )
        self._gauge("queued_tokens", "Of prompts with no token yet.").set_function(
            lambda: capacity.queued_tokens
        )
        workers = self._gauge("workers", "As this gateway sees them.", "role", "state")
        for role in ("prefill", "decode"):
            for state in ("up", "draining", "down"):

                def count(kind: tuple[str, str] = (role, state)) -> int:
                    return sum((link.role, link.state) == kind for link in fleet.links.values())

                workers.labels(role, state).set_function(count)

    @contextmanager
    def request(self, deadline: Deadline) -> Iterator["Observer"]:
        observer, facts = Observer(self), {"outcome": "ok"}
        try:
            yield observer
        except BaseException as error:
            facts["outcome"] = _outcome(error, deadline)
            raise
        finally:
            self.requests.labels(facts["outcome"]).inc()
            took = {"milliseconds": round((time.monotonic() - observer.began) * 1e3)}
            tracing.note({**facts, **observer.tokens})
            logger.info("request", extra={"facts": {**facts, **observer.tokens, **took}})

    @contextmanager
    def refusals(self) -> Iterator[None]:
        """Around what a front door does before the pipeline has the request."""
        try:
            yield
        except SplitserveError:
            with self.request(Deadline()):
                raise

    def _histogram(self, name: str, summary: str) -> Histogram:
        return Histogram(f"splitserve_{name}", summary, registry=self.registry, buckets=_SECONDS)

    def _gauge(self, name: str, summary: str, *labels: str) -> Gauge:
        return Gauge(f"splitserve_{name}", summary, labels, registry=self.registry)

    def _counter(self, name: str, summary: str, label: str, *values: str) -> Counter:
        counter = Counter(f"splitserve_{name}", summary, [label], registry=self.registry)
        for value in values:
            counter.labels(value)  # So that a rate sees the first of them.
        return counter


class Observer:
    """Of one request's chunks."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self.began = metrics, time.monotonic()
        self._latest: dict[int, float] = {}
        self.tokens: Tally[str] = Tally()

    def see(self, chunk: Chunk, *, first_of_prompt: bool) -> None:
        metrics, now = self._metrics, time.monotonic()
        if count := len(chunk.tokens):
            if latest := self._latest.get(chunk.choice):
                for _ in range(count):
                    metrics.inter_token.observe((now - latest) / count)
            else:
                metrics.first_token.observe(now - self.began)
            self._latest[chunk.choice] = now
            self.tokens["completion_tokens"] += count
            metrics.generated.inc(count)
        if chunk.finish and first_of_prompt:
            total, cached = chunk.finish.prompt_tokens, chunk.finish.trace.cached
            self.tokens.update(prompt_tokens=total, cached_tokens=cached)
            metrics.prompt_tokens.labels("cached").inc(cached)
            metrics.prompt_tokens.labels("computed").inc(total - cached)


def _outcome(error: BaseException, deadline: Deadline) -> str:
    if isinstance(error, SplitserveError):
        return _OUTCOMES.get(error.http_status, "error")
    if isinstance(error, asyncio.CancelledError):
        return "deadline" if deadline.due else "cancelled"
    return "error"
