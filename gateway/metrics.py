"""A gateway's own Prometheus metrics, and its one log line for each request."""

import asyncio
import collections
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from splitserve.errors import SplitserveError
from splitserve.gateway.budget import Budget
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.tenant_metrics import TenantMetrics
from splitserve.observability import tracing
from splitserve.reply import Chunk

logger = logging.getLogger(__name__)
# Five buckets for each power of ten, from 1 ms to 600 s.
_LATENCY_BUCKETS = [
    round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)
]
_LENGTH_BUCKETS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_OUTCOMES_BY_STATUS = {
    400: "invalid",
    401: "unauthorized",
    404: "invalid",
    408: "deadline",
    415: "invalid",
    429: "overloaded",
    431: "invalid",
    504: "deadline",
}
_OUTCOMES = "ok", "cancelled", "error", "invalid", "unauthorized", "overloaded", "deadline"
_MAX_LOGGED_CHARACTERS = 200


@dataclass
class _Route:
    """The path of an HTTP request, and whether the request has had its log line."""

    path: str
    is_logged: bool = False


_route: ContextVar[_Route | None] = ContextVar("route", default=None)


def begin_route(path: str) -> None:
    """Note the path of the HTTP request that the current task serves."""
    _route.set(_Route(path))


def log_refusal(error: SplitserveError) -> None:
    """Log the error that an HTTP request is answered with, unless the request has been logged."""
    route = _route.get()
    if route and not route.is_logged:
        outcome = _OUTCOMES_BY_STATUS.get(error.http_status, "error")
        _log_request({"outcome": outcome}, error.http_status, error.field)


def _log_request(facts: dict[str, str | int], status: int = 0, field: str | None = None) -> None:
    """Write a request's one log line. One that has failed has a `status`, and names its route."""
    route = _route.get()
    if route:
        route.is_logged = True
    if status:
        facts = facts | {"status": status}
        for name, text in {"route": route.path if route else None, "field": field}.items():
            if text:  # The caller chose it, so it is quoted.
                facts[name] = quote(text[:_MAX_LOGGED_CHARACTERS], errors="replace")
    logger.info("request", extra={"facts": facts})


class Metrics:
    """The gateway's metrics, in a registry of their own."""

    def __init__(self, fleet: Fleet, capacity: Capacity, budget: Budget) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.time_to_first_token = self._histogram(
            "time_to_first_token_seconds",
            "Seconds from reading a request to the first output token of each of its choices.",
        )
        self.inter_token_latency = self._histogram(
            "inter_token_seconds",
            "Seconds between consecutive output tokens of a choice. Tokens that arrive together"
            " share the time since the previous ones equally.",
        )
        self.phase_seconds = {
            phase: self._histogram(f"request_{phase}_seconds", f"Seconds that each choice {text}.")
            for phase, text in {
                "queue": "waited in workers' queues",
                "prefill": "took to have its prompt computed",
                "transfer": "took to have its KV pages moved between workers",
            }.items()
        }
        self.request_seconds = self._histogram(
            "request_seconds", "Seconds from reading a request to its end, if it succeeded."
        )
        self.prompt_length = self._histogram(
            "request_prompt_tokens", "Tokens in each prompt that was answered.", _LENGTH_BUCKETS
        )
        self.output_length = self._histogram(
            "request_output_tokens", "Tokens in each choice that has finished.", _LENGTH_BUCKETS
        )
        self.by_tenant = TenantMetrics(self.registry, _LATENCY_BUCKETS)
        self.requests = self._labelled_counter(
            "requests",
            "Generation requests that have ended, by outcome: ok, cancelled (the client left),"
            " invalid (status 400, 404 or 431), unauthorized (401), overloaded (429), deadline (408"
            " or 504) or error (any other). A request that is refused before its route is known,"
            " as for its key, counts too.",
            label="outcome",
            values=_OUTCOMES,
        )
        self.prompt_tokens = self._labelled_counter(
            "prompt_tokens",
            "Prompt tokens of finished requests, by source: cached (found in a prefix cache or a"
            " cache tier) or computed. A prompt counts once, however many choices it has.",
            label="source",
            values=("cached", "computed"),
        )
        self.generated_tokens = Counter(
            "splitserve_generated_tokens", "Output tokens sent to clients.", registry=self.registry
        )
        self.decoded_images = Counter(
            "splitserve_decoded_images",
            "Image files that the gateway has decoded. It does not decode one that it remembers.",
            registry=self.registry,
        )
        self.failovers = self._labelled_counter(
            "failovers",
            "Times that a request had to leave its decode worker and be submitted again, by cause:"
            " lost (the worker died or fell silent) or moved (it refused, as when draining).",
            label="cause",
            values=("lost", "moved"),
        )
        self._gauge(
            "requests_in_flight",
            "Requests that are queued or running. A request counts once for each of its choices.",
        ).set_function(lambda: capacity.num_choices)
        self._gauge(
            "queued_tokens",
            "Prompt tokens of the admitted requests that have no output token yet.",
        ).set_function(lambda: capacity.num_queued_tokens)
        self._gauge(
            "request_memory_bytes",
            "Bytes of the gateway's memory that requests are charged for, out of --request-memory.",
        ).set_function(lambda: budget.memory.used_bytes)
        workers = self._gauge(
            "workers",
            "Workers that this gateway knows of, by role and by state: up, draining (finishing its"
            " requests and taking no more) or down (loading, unreachable or unusable).",
            labels=("role", "state"),
        )
        for role in ("prefill", "decode"):
            for state in ("up", "draining", "down"):
                count = partial(_count_workers, fleet, role, state)
                workers.labels(role, state).set_function(count)

    @contextmanager
    def track_request(self, deadline: Deadline) -> Iterator["RequestObserver"]:
        """Count and log the request that the block runs, and give an observer for its chunks."""
        observer = RequestObserver(self)
        outcome = "ok"
        failure: tuple[int, str | None] = 0, None
        try:
            yield observer
        except BaseException as error:
            outcome = _outcome(error, deadline)
            if isinstance(error, SplitserveError):
                failure = error.http_status, error.field
            raise
        finally:
            self.requests.labels(outcome).inc()
            seconds = time.monotonic() - observer.started_at
            if outcome == "ok":
                self.request_seconds.observe(seconds)
            self.by_tenant.record_request(observer.adapter, outcome, observer.token_counts)
            milliseconds = round(seconds * 1e3)
            facts: dict[str, str | int] = {"outcome": outcome, **observer.token_counts}
            tracing.note(facts)
            _log_request(facts | {"milliseconds": milliseconds}, *failure)

    @contextmanager
    def track_refusals(self) -> Iterator[None]:
        """Count and log a request as refused if the block raises a `SplitserveError`.

        This is for the checks that come before the pipeline, which counts all other requests.
        """
        try:
            yield
        except SplitserveError:
            with self.track_request(Deadline()):
                raise

    def record_refusal(self, status: int, cause: str) -> None:
        """Count and log a request that reaches no route. `status` is the HTTP status."""
        outcome = _OUTCOMES_BY_STATUS[status]
        self.requests.labels(outcome).inc()
        _log_request({"outcome": outcome, "cause": cause}, status)

    def _histogram(
        self, name: str, help_text: str, buckets: Sequence[float] = _LATENCY_BUCKETS
    ) -> Histogram:
        return Histogram(f"splitserve_{name}", help_text, registry=self.registry, buckets=buckets)

    def _gauge(self, name: str, help_text: str, labels: Iterable[str] = ()) -> Gauge:
        return Gauge(f"splitserve_{name}", help_text, labelnames=labels, registry=self.registry)

    def _labelled_counter(
        self, name: str, help_text: str, *, label: str, values: Iterable[str]
    ) -> Counter:
        counter = Counter(
            f"splitserve_{name}", help_text, labelnames=[label], registry=self.registry
        )
        for value in values:
            counter.labels(value)  # Each series starts at 0, so that rate() sees its first event.
        return counter


class RequestObserver:
    """Records the latencies and the token counts of one request's chunks."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._last_token_at: dict[int, float] = {}  # by choice
        self.started_at = time.monotonic()
        self.adapter = ""  # the name of the request's LoRA adapter, once it is known to be one
        self.token_counts: collections.Counter[str] = collections.Counter()  # for the log line

    def observe(self, chunk: Chunk, *, counts_prompt: bool) -> None:
        """Record a chunk. `counts_prompt` is true for just one choice of each prompt."""
        metrics = self._metrics
        now = time.monotonic()
        if num_tokens := len(chunk.tokens):
            if last_token_at := self._last_token_at.get(chunk.choice):
                for _ in range(num_tokens):
                    metrics.inter_token_latency.observe((now - last_token_at) / num_tokens)
            else:
                metrics.time_to_first_token.observe(now - self.started_at)
                metrics.by_tenant.record_first_token(now - self.started_at)
            self._last_token_at[chunk.choice] = now
            self.token_counts["completion_tokens"] += num_tokens
            metrics.generated_tokens.inc(num_tokens)
        if chunk.finish:
            metrics.output_length.observe(chunk.finish.completion_tokens)
            for phase, histogram in metrics.phase_seconds.items():
                histogram.observe(getattr(chunk.finish.trace, f"{phase}_ms") / 1e3)
        if chunk.finish and counts_prompt:
            num_prompt_tokens = chunk.finish.prompt_tokens
            metrics.prompt_length.observe(num_prompt_tokens)
            num_cached = chunk.finish.trace.cached
            self.token_counts.update(prompt_tokens=num_prompt_tokens, cached_tokens=num_cached)
            metrics.prompt_tokens.labels("cached").inc(num_cached)
            metrics.prompt_tokens.labels("computed").inc(num_prompt_tokens - num_cached)


def _count_workers(fleet: Fleet, role: str, state: str) -> int:
    return sum(worker.role == role and worker.state == state for worker in fleet.workers.values())


def _outcome(error: BaseException, deadline: Deadline) -> str:
    if isinstance(error, SplitserveError):
        return _OUTCOMES_BY_STATUS.get(error.http_status, "error")
    if isinstance(error, asyncio.CancelledError):
        return "deadline" if deadline.is_nearly_over else "cancelled"
    return "error"
