"""What workers say of themselves, as Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from splitserve.proto.worker.v1 import worker_pb2 as pb


@dataclass(frozen=True)
class _Family:
    kind: str
    summary: str
    field: str  # of an InfoResponse, with {} for the label's value
    label: str = ""
    values: tuple[str, ...] = ("",)


_FAMILIES = {
    "requests": _Family("gauge", "Live sequences.", "load.{}", "state", ("waiting", "running")),
    "backlog_tokens": _Family(
        "gauge", "Prompt tokens still to compute or fetch.", "load.backlog_tokens"
    ),
    "pages": _Family(
        "gauge",
        "Pages of the pool.",
        "pages.{}",
        "state",
        ("free", "cached", "held", "quarantined"),
    ),
    "prompt_tokens": _Family(
        "counter",
        "Prompt tokens, by where their keys and values came from.",
        "totals.{}_tokens",
        "source",
        ("cache", "peer", "host", "storage", "computed"),
    ),
    "generated_tokens": _Family("counter", "Tokens sampled.", "totals.generated_tokens"),
    "drafted_tokens": _Family("counter", "Guesses that were checked.", "totals.drafted_tokens"),
    "accepted_tokens": _Family("counter", "Guesses that were right.", "totals.accepted_tokens"),
    "preemptions": _Family(
        "counter", "Sequences put back for lack of pages.", "totals.preemptions"
    ),
    "transfer_bytes": _Family("counter", "Bytes read from peers.", "transfers.bytes"),
    "transfer_seconds": _Family("counter", "Time spent reading from peers.", "transfers.seconds"),
    "transfer_failures": _Family("counter", "Fills that failed.", "transfers.failures"),
    "transfer_bandwidth_bytes_per_second": _Family(
        "gauge", "As measured at the latest pairing.", "transfers.bytes_per_second"
    ),
}


class WorkerMetrics(Collector):
    def __init__(self, workers: Callable[[], Mapping[str, pb.InfoResponse]]) -> None:
        """The workers by address. A worker's own is "", and gets no label."""
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        workers = self._workers()
        for name, family in _FAMILIES.items():
            metric = Metric(f"splitserve_worker_{name}", family.summary, family.kind)
            sample = metric.name + "_total" * (family.kind == "counter")
            for address, info in workers.items():
                for value in family.values:
                    labels = {"role": info.role, "worker": address, family.label: value}
                    given = {label: own for label, own in labels.items() if own}
                    metric.add_sample(sample, given, attrgetter(family.field.format(value))(info))
            yield metric
