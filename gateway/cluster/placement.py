"""Decides where a prompt is computed: on a prefill worker, or where its reply will be generated.

The router has chosen the decode worker, and ranked the prefill workers. The prompt goes to the one
of the two that would give its first token sooner, by the rates and the backlogs that they report.
Like the router, this has no clock and does no input or output, so a simulation can drive it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from splitserve.common.arithmetic import ceil_div
from splitserve.common.rates import Rates
from splitserve.config import STREAMING_CHUNK_DIVISOR
from splitserve.gateway.cluster.router import Booking, Placement, Router
from splitserve.request import ImageSpan, Source

_MAX_PREFILL_WORKERS = 2  # the best one, and another for the decode worker to fall back on
_ROUND_TRIPS_SECONDS = 0.005  # of the calls of one fill
# After a fill, the pages wait for half a step, and then the last token takes a step of its own.
_STEPS_AFTER_FILL = 1.5
# A short prompt belongs on the decode worker, where it only lengthens a step. A long one belongs on
# a prefill worker, as it would slow the streams for long. Estimates are rough, so either goes to
# the other place only if its first token comes this many times sooner there.
_MIN_SPEEDUP = 2.0
_MIN_SPEEDUP_ON_SHARED_CORES = 4.0  # What one worker gains there, the other loses.
_MIN_SPEEDUP_WITHOUT_STREAMS = 1.5  # Some may start before a long prompt is done.


class Outlook(NamedTuple):
    """What a worker's latest report says of how soon it could compute a new prompt."""

    rates: Rates
    backlog_seconds: float
    stream_step_seconds: float  # 0 if it has no streams
    prompt_share: float  # of its time, while its streams keep their gap
    chunk_tokens: int
    bytes_per_token: float
    links: Mapping[str, float]  # the bytes per second at which it reads from each peer, if known
    core_table: str = ""  # Workers with the same one borrow each other's cores.

    def shares_cores(self, other: "Outlook") -> bool:
        """Return whether each of two workers gets the other's cores while that one is idle."""
        return bool(self.core_table) and self.core_table == other.core_table


class Prompt(NamedTuple):
    """The tokens that a request needs pages for."""

    page_hashes: Sequence[bytes]
    page_size: int
    num_tokens: int
    num_sequences: int = 1
    backlog_share: float = 1  # how much of a worker's backlog goes before it, among tenants
    images: Sequence[ImageSpan] = ()


@dataclass(eq=False)
class _Worker:
    """A worker's outlook, and the prompts that were sent to it too lately to be part of that."""

    outlook: Outlook
    sent_earlier: dict[object, float] = field(default_factory=dict)  # seconds, by route
    sent_lately: dict[object, float] = field(default_factory=dict)  # since its last report

    def seconds_to_compute(self, prompt: Prompt, start: int) -> float:
        """Return how long it would take until a prompt is computed, from position `start` on."""
        outlook = self.outlook
        seconds = outlook.rates.prompt_seconds(start, prompt.num_tokens)
        if not outlook.stream_step_seconds:
            num_steps = ceil_div(max(0, prompt.num_tokens - start), outlook.chunk_tokens)
            seconds += num_steps * outlook.rates.step
        return self.seconds_to_wait() * prompt.backlog_share + seconds / outlook.prompt_share

    def seconds_to_wait(self) -> float:
        """Return how long it needs for the prompts that it has."""
        backlog = max(self.outlook.backlog_seconds, sum(self.sent_earlier.values()))
        return (backlog + sum(self.sent_lately.values())) / self.outlook.prompt_share

    def seconds_to_read(self, address: str, num_tokens: int) -> float:
        """Return how long a peer's pages take to come. A link that is not known gets a try."""
        bytes_per_second = self.outlook.links.get(address)
        num_bytes = num_tokens * self.outlook.bytes_per_token
        return num_bytes / bytes_per_second if bytes_per_second else 0

    def gains_from(self, address: str) -> bool:
        """Return whether it reads a peer's pages faster than it computes them."""
        return self.seconds_to_read(address, 1) < self.outlook.rates.prompt_token


@dataclass(eq=False)
class Route:
    """Where a request's decode worker gets its pages, and the load that the request is."""

    sources: list[Source]  # in order of preference
    decode_booking: Booking
    prefill_booking: Booking | None
    computing_worker: _Worker | None

    def finish_prompt(self) -> None:
        """Stop counting the prompt as load. Further calls do nothing."""
        self.decode_booking.finish_prompt()
        if self.prefill_booking:
            self.prefill_booking.close()
            self.prefill_booking = None
        if self.computing_worker:
            self.computing_worker.sent_earlier.pop(self, None)
            self.computing_worker.sent_lately.pop(self, None)
            self.computing_worker = None

    def close(self) -> None:
        """Stop counting the request as load."""
        self.finish_prompt()
        self.decode_booking.close()


class Placer:
    """Makes each request's `Route`. It follows the load of the workers that it has outlooks for."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._workers: dict[str, _Worker] = {}

    def update(self, address: str, outlook: Outlook) -> None:
        """Take a worker's report. It may lack what was sent just before it."""
        worker = self._workers.setdefault(address, _Worker(outlook))
        worker.outlook = outlook
        worker.sent_earlier = worker.sent_lately
        worker.sent_lately = {}

    def forget(self, address: str) -> None:
        """Remove a worker, if it is known."""
        self._workers.pop(address, None)

    def route(
        self,
        prompt: Prompt,
        decode: Placement,
        *,
        prefill_addresses: Sequence[str],
        peer_addresses: Sequence[str],
        follows_load: bool,
    ) -> Route:
        """Choose where a prompt's pages come from, and add the request to the workers' load.

        `peer_addresses` are the decode workers whose caches it may read. Without `follows_load`,
        a prefill worker computes whatever the decode worker lacks.
        """
        router = self._router
        page_hashes, page_size, *_ = prompt
        prefills = router.rank(
            prefill_addresses,
            page_hashes,
            page_size,
            max_results=_MAX_PREFILL_WORKERS,
            images=prompt.images,
        )
        follows_load = follows_load and {decode.address, *prefill_addresses} <= self._workers.keys()
        # The estimates leave encoding out, so for images the router's choice stands.
        if follows_load and len(prefills) > 1 and not _needs_tiles(prompt, decode):
            prefills = self._with_quickest_first(prompt, prefills, prefill_addresses)
        # Another decode worker may have more of the prompt: a conversation's earlier answers were
        # generated there, and its next turn has them in its prompt.
        holder = router.best_holder(peer_addresses, page_hashes, more_than=decode.num_pages)
        caches = [Source(holder.address, holder.num_pages * page_size)] if holder else []
        # A prefill worker can fetch the prompt's start from that cache, or from the decode worker.
        caches_for_prefill = [*caches, Source(decode.address, cached_tokens=0)]
        prefill_sources = [Source(prefill.address) for prefill in prefills]

        computer = prefills[0] if prefills else decode
        if follows_load:
            caches = self._worth_reading(decode.address, caches)
            caches_for_prefill = self._worth_reading(computer.address, caches_for_prefill)
            if prefills and self._stays_in_place(prompt, decode, computer, caches):
                computer = decode
                # The prefill workers stay as sources, in case its cache has lost the prefix.
                min_tokens = prompt.num_tokens - (decode.num_pages - 1) * page_size
                prefill_sources = [replace(item, min_tokens=min_tokens) for item in prefill_sources]

        prefix_sources = tuple(caches_for_prefill)
        sources = [replace(source, prefix_sources=prefix_sources) for source in prefill_sources]
        return self._book(prompt, sources + caches, decode, computer)

    def _with_quickest_first(
        self, prompt: Prompt, ranked: list[Placement], addresses: Sequence[str]
    ) -> list[Placement]:
        """Put the least busy prefill worker before the router's choice, if it is much sooner."""
        workers = self._workers

        def seconds(placement: Placement) -> float:
            start = placement.num_pages * prompt.page_size
            return workers[placement.address].seconds_to_compute(prompt, start)

        def busyness(address: str) -> tuple[float, float]:
            return workers[address].seconds_to_wait(), -workers[address].outlook.prompt_share

        (quickest,) = self._router.rank(
            [min(addresses, key=busyness)], prompt.page_hashes, prompt.page_size
        )
        if _MIN_SPEEDUP * seconds(quickest) < seconds(ranked[0]):
            return [quickest, ranked[0]]
        return ranked

    def _worth_reading(self, reader: str, caches: list[Source]) -> list[Source]:
        return [cache for cache in caches if self._workers[reader].gains_from(cache.address)]

    def _stays_in_place(
        self, prompt: Prompt, decode: Placement, prefill: Placement, caches: list[Source]
    ) -> bool:
        """Return whether the decode worker computes a prompt. It never encodes by choice."""
        held = max([decode.num_pages * prompt.page_size, *(c.cached_tokens or 0 for c in caches)])
        if self._router.num_unencoded_tokens(decode.address, prompt.images, held):
            return False
        start = max(held, prefill.num_pages * prompt.page_size)
        if self._router.num_unencoded_tokens(prefill.address, prompt.images, start):
            return True
        return self._is_sooner_in_place(prompt, decode, prefill, caches)

    def _is_sooner_in_place(
        self, prompt: Prompt, decode: Placement, prefill: Placement, caches: list[Source]
    ) -> bool:
        decoder = self._workers[decode.address]
        prefiller = self._workers[prefill.address]
        if decoder.outlook.shares_cores(prefiller.outlook):
            # Their rates differ only by how many cores each has lately had.
            prefiller = replace(
                prefiller, outlook=prefiller.outlook._replace(rates=decoder.outlook.rates)
            )
        step_seconds = decoder.outlook.stream_step_seconds or decoder.outlook.rates.step
        held = decode.num_pages * prompt.page_size

        start = held
        here = 0.0
        holder_address = decode.address
        for cache in caches:
            holder_address = cache.address
            start = cache.cached_tokens or 0
            here += decoder.seconds_to_read(cache.address, start - held) + _ROUND_TRIPS_SECONDS
        here += decoder.seconds_to_compute(prompt, start)
        here *= _bias(prompt.num_tokens - start, decoder.outlook, prefiller.outlook)

        prefill_start = prefill.num_pages * prompt.page_size
        there = 0.0
        if start > prefill_start and prefiller.gains_from(holder_address):
            there += prefiller.seconds_to_read(holder_address, start - prefill_start)
            there += _ROUND_TRIPS_SECONDS + step_seconds / 2
            prefill_start = start
        there += prefiller.seconds_to_compute(prompt, prefill_start)
        # Each chunk moves while the next is computed.
        num_moved = prompt.num_tokens - held
        last_chunk = min(num_moved, prefiller.outlook.chunk_tokens)
        there += decoder.seconds_to_read(prefill.address, last_chunk)
        there = max(there, decoder.seconds_to_read(prefill.address, num_moved))
        return here < there + _ROUND_TRIPS_SECONDS + _STEPS_AFTER_FILL * step_seconds

    def _book(
        self, prompt: Prompt, sources: list[Source], decode: Placement, computer: Placement
    ) -> Route:
        page_hashes, page_size, *_ = prompt
        needs_tiles = _needs_tiles(prompt, decode)
        is_split = computer is not decode and (decode.num_pages < len(page_hashes) or needs_tiles)
        book = partial(self._router.book, page_hashes=page_hashes, page_size=page_size)
        route = Route(
            sources=sources,
            decode_booking=book(
                decode, num_sequences=prompt.num_sequences, images=() if is_split else prompt.images
            ),
            prefill_booking=book(computer, images=prompt.images) if is_split else None,
            computing_worker=self._workers.get(computer.address),
        )
        if worker := route.computing_worker:
            start = max(decode.num_pages, computer.num_pages) * page_size
            worker.sent_lately[route] = worker.outlook.rates.prompt_seconds(
                start, prompt.num_tokens
            )
        return route


def _needs_tiles(prompt: Prompt, decode: Placement) -> bool:
    """Return whether a prompt has an image that goes beyond the decode worker's pages."""
    return any(span.end > decode.num_pages * prompt.page_size for span in prompt.images)


def _bias(num_tokens: int, decoder: Outlook, prefiller: Outlook) -> float:
    """Return the factor for a prompt's time on a decode worker, which keeps it where it belongs."""
    shares_cores = decoder.shares_cores(prefiller)
    min_speedup = _MIN_SPEEDUP_ON_SHARED_CORES if shares_cores else _MIN_SPEEDUP
    if num_tokens > decoder.chunk_tokens:
        return min_speedup if decoder.stream_step_seconds else _MIN_SPEEDUP_WITHOUT_STREAMS
    is_short = shares_cores or num_tokens <= decoder.chunk_tokens // STREAMING_CHUNK_DIVISOR
    return 1 / min_speedup if is_short else 1
