"""Fills between simulated workers: a lease at the source, and a link that takes time."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from splitserve.engine.scheduling.fill import Delivery, Fill
from splitserve.engine.scheduling.sequence import Event, Progress, Sequence
from splitserve.planner.clock import Clock
from splitserve.planner.worker import SimulatedWorker
from splitserve.request import Request

_ROUND_TRIP_SECONDS = 0.002


class SimulatedFiller:
    """One worker's `Filler`. Its reads share one link, in turn."""

    def __init__(
        self,
        reader: SimulatedWorker,
        *,
        workers: Mapping[str, SimulatedWorker],
        clock: Clock,
        seconds_per_token: float,
    ) -> None:
        self._reader = reader
        self._workers = workers
        self._clock = clock
        self._seconds_per_token = seconds_per_token
        self._link_free_at = 0.0
        self._leases: dict[Fill, Sequence] = {}
        self._announced_ends: dict[Fill, int] = {}

    def start(self, fill: Fill) -> None:
        source = self._workers[fill.source.address]
        request = Request(prompt=fill.tokens, namespace=fill.namespace, params=None)
        num_pages = len(fill.tokens) // source.scheduler.cache.page_size
        page_hashes = fill.sequence.page_hashes[:num_pages]
        listener = partial(self._on_event, fill)
        self._announced_ends[fill] = fill.start
        self._reader.post(lambda: self._reader.scheduler.fills.reserve(fill))
        if not fill.source.computes:
            self._leases[fill] = source.lease_cached(request, listener, page_hashes)
            return
        prefix_sources = [
            replace(prefix, cached_tokens=max(prefix.cached_tokens or 0, fill.start))
            for prefix in fill.source.prefix_sources
        ]
        self._leases[fill] = source.submit(request, listener, prefix_sources, page_hashes)

    def cancel(self, fill: Fill) -> None:
        self._end(fill)

    def _on_event(self, fill: Fill, event: Event) -> None:
        if fill not in self._leases:
            return
        is_cached_only = not fill.source.computes
        start = self._announced_ends[fill]
        if isinstance(event, Progress) and event.end > start:
            self._announced_ends[fill] = event.end
            seconds = (event.end - start) * self._seconds_per_token
            self._link_free_at = max(self._link_free_at, self._clock.now) + seconds
            is_last = is_cached_only or event.end == len(fill.tokens)
            arrive = partial(self._arrive, fill, event.end, is_last)
            self._clock.after(self._link_free_at - self._clock.now + _ROUND_TRIP_SECONDS, arrive)
        elif is_cached_only or not isinstance(event, Progress):
            self._end(fill)

    def _arrive(self, fill: Fill, end: int, is_last: bool) -> None:
        delivery = Delivery(end=end, queue_seconds=0, transfer_seconds=0)
        self._reader.post(lambda: self._reader.scheduler.fills.deliver(fill, delivery))
        if is_last:
            self._end(fill)

    def _end(self, fill: Fill) -> None:
        if lease := self._leases.pop(fill, None):
            del self._announced_ends[fill]
            self._workers[fill.source.address].cancel(lease)
            self._reader.post(lambda: self._reader.scheduler.fills.end(fill))
