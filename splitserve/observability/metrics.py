"""Turns the state that workers report into Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from splitserve.proto.worker.v1 import worker_pb2 as pb

_SHARED_LABELS_HELP = (
    "The role label is the worker's role, prefill or decode."
    " Where a gateway reports on its workers, the worker label is the worker's address."
)


@dataclass(frozen=True, kw_only=True)
class _Family:
    """One metric, and where its values are in an `InfoResponse`."""

    name: str  # without the prefix splitserve_worker_, and without a counter's _total
    type: Literal["gauge", "counter"]
    help: str
    field: str  # a dotted path, in which {} stands for the value of `label`
    label: str = ""  # the name of the metric's own label, if it has one
    label_values: tuple[str, ...] = ("",)


_FAMILIES = (
    _Family(
        name="requests",
        type="gauge",
        help="This is the number of unfinished sequences on the worker. The state label is running"
        " for those that have been admitted and can be computed, and waiting for those that are"
        " queued, preempted or still fetching their KV pages.",
        field="load.{}",
        label="state",
        label_values=("waiting", "running"),
    ),
    _Family(
        name="backlog_tokens",
        type="gauge",
        help="This is the number of prompt tokens that the worker has yet to compute or fetch for"
        " its unfinished sequences.",
        field="load.backlog_tokens",
    ),
    _Family(
        name="backlog_seconds",
        type="gauge",
        help="This is how long the worker needs, at its measured rates, for the prompt tokens that"
        " it has yet to compute itself.",
        field="load.backlog_seconds",
    ),
    _Family(
        name="busy_share",
        type="gauge",
        help="This is the share of the last five seconds that the worker spent in steps. One stream"
        " is enough to keep a decode worker busy.",
        field="timing.busy_share",
    ),
    _Family(
        name="work_seconds",
        type="counter",
        help="This adds up the time that work has added to the fixed time of the worker's steps."
        " The kind label is prompt or decode.",
        field="timing.{}_seconds",
        label="kind",
        label_values=("prompt", "decode"),
    ),
    _Family(
        name="tier_bytes",
        type="gauge",
        help="This is the size of the pages in the tiered cache. The tier label is host or storage."
        " Workers that share their storage each report all of it.",
        field="tiers.{}_bytes",
        label="tier",
        label_values=("host", "storage"),
    ),
    _Family(
        name="tier_capacity_bytes",
        type="gauge",
        help="This is the most that a tier may hold, or 0 if the worker lacks it. The tier label is"
        " host or storage.",
        field="tiers.{}_capacity_bytes",
        label="tier",
        label_values=("host", "storage"),
    ),
    _Family(
        name="pages",
        type="gauge",
        help="This is the number of pages in the worker's KV pool. The state label is free for"
        " empty pages, cached for unused pages that the prefix cache can reuse or evict, held for"
        " pages in use, and quarantined for pages that a timed-out transfer may still write.",
        field="pages.{}",
        label="state",
        label_values=("free", "cached", "held", "quarantined"),
    ),
    _Family(
        name="state_pages",
        type="gauge",
        help="This is the number of pages in the worker's state pool, which holds recurrent states"
        " or sliding windows. The state label is as for the KV pool. Most models have none.",
        field="state_pages.{}",
        label="state",
        label_values=("free", "cached", "held", "quarantined"),
    ),
    _Family(
        name="prompt_tokens",
        type="counter",
        help="This counts the prompt tokens for which the worker obtained keys and values. The"
        " source label is cache for its own prefix cache, peer for another worker, host for the"
        " host memory tier, storage for the storage tier, and computed for its own prefill.",
        field="totals.{}_tokens",
        label="source",
        label_values=("cache", "peer", "host", "storage", "computed"),
    ),
    _Family(
        name="generated_tokens",
        type="counter",
        help="This counts the output tokens that the worker generated, including accepted draft"
        " tokens.",
        field="totals.generated_tokens",
    ),
    _Family(
        name="drafted_tokens",
        type="counter",
        help="This counts the draft tokens that speculative decoding proposed and the model"
        " checked.",
        field="totals.drafted_tokens",
    ),
    _Family(
        name="accepted_tokens",
        type="counter",
        help="This counts the draft tokens of speculative decoding that matched what the model"
        " sampled, and were kept.",
        field="totals.accepted_tokens",
    ),
    _Family(
        name="encoded_image_tokens",
        type="counter",
        help="This counts the image tokens that the worker's vision tower made.",
        field="totals.encoded_tokens",
    ),
    _Family(
        name="pixel_bytes",
        type="counter",
        help="This counts the bytes of pixels that gateways sent to the worker.",
        field="totals.pixel_bytes",
    ),
    _Family(
        name="preemptions",
        type="counter",
        help="This counts the times that the worker put a sequence back in its queue because the"
        " KV pool ran out of pages.",
        field="totals.preemptions",
    ),
    _Family(
        name="transfer_bytes",
        type="counter",
        help="This counts the bytes of KV pages that the worker read from other workers.",
        field="transfers.bytes",
    ),
    _Family(
        name="transfer_seconds",
        type="counter",
        help="This adds up the seconds that the worker's successful reads of KV pages from other"
        " workers took. Reads that overlap each count in full.",
        field="transfers.seconds",
    ),
    _Family(
        name="transfer_failures",
        type="counter",
        help="This counts the worker's failed attempts to fetch KV pages from another worker. After"
        " one, it tries the next source or computes the pages itself.",
        field="transfers.failures",
    ),
    _Family(
        name="transfer_bandwidth_bytes_per_second",
        type="gauge",
        help="This is the rate at which the worker read KV pages in a test when it last connected"
        " to another worker. It is 0 until then.",
        field="transfers.bytes_per_second",
    ),
)


class WorkerMetrics(Collector):
    """Collects the splitserve_worker_ metrics, for one worker or for all those of a gateway.

    `workers` returns the workers' present state by address. A worker that reports on itself gives
    the address "", and its samples then have no `worker` label.
    """

    def __init__(self, workers: Callable[[], Mapping[str, pb.InfoResponse]]) -> None:
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        workers = self._workers()
        for family in _FAMILIES:
            yield _build_metric(family, workers)


def _build_metric(family: _Family, workers: Mapping[str, pb.InfoResponse]) -> Metric:
    name = f"splitserve_worker_{family.name}"
    metric = Metric(name, f"{family.help} {_SHARED_LABELS_HELP}", family.type)
    sample_name = f"{name}_total" if family.type == "counter" else name
    for address, info in workers.items():
        for label_value in family.label_values:
            labels = {"role": info.role, "worker": address, family.label: label_value}
            nonempty_labels = {label: text for label, text in labels.items() if text}
            read_value = attrgetter(family.field.format(label_value))
            metric.add_sample(sample_name, nonempty_labels, read_value(info))
    return metric
