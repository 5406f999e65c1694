"""One attempt to run a request: it chooses the workers, and streams the tokens back."""

from collections.abc import AsyncGenerator, Container, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from splitserve.common.page_hash import hash_pages
from splitserve.gateway.budget import TimeSlice
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.cluster.generate_stream import TokensByChoice
from splitserve.gateway.cluster.router import Booking, Placement
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.gateway.deadline import Deadline
from splitserve.observability import tracing
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request, Retention, Source
from splitserve.rpc import wire

_MAX_PREFILL_WORKERS = 2  # the best one, and another for the decode worker to fall back on


@dataclass(frozen=True, kw_only=True)
class CallContext:
    """Settings that go with a request to its workers, but do not affect which tokens it gets."""

    trace_context: tracing.Context
    deadline: Deadline
    # The caller gave no `max_tokens`, so the request may begin on a worker with a smaller pool.
    open_ended: bool
    retention: Retention | None = None
    job_id: int = 0  # tells workers which requests belong to one API call
    # A job's groups share this. When a worker is lost, thousands may start an attempt at once.
    time_slice: TimeSlice = field(default_factory=TimeSlice)


class Attempt:
    """One attempt to generate a request's choices, all on the same decode worker.

    The constructor chooses the workers, and adds the request to their load in the router.

    The gateway talks only to the decode worker, and tells it where to fetch the prompt's pages.
    """

    def __init__(
        self,
        fleet: Fleet,
        requests: dict[int, Request],
        *,
        decode_workers: list[WorkerClient],
        call: CallContext,
    ) -> None:
        router = fleet.router
        first_request = next(iter(requests.values()))
        info = decode_workers[0].info
        page_size = info.page_size_tokens if info else 1
        page_hashes = hash_pages(first_request.namespace, first_request.prompt, page_size)

        (decode,) = router.rank(_addresses(decode_workers), page_hashes, page_size)
        self.worker = fleet.workers[decode.address]
        self.max_length = self.worker.max_length
        prefill_addresses = _addresses(_usable_prefill_workers(fleet, self.worker, requests))
        prefills = router.rank(
            prefill_addresses, page_hashes, page_size, max_results=_MAX_PREFILL_WORKERS
        )
        # Another decode worker may have more of the prompt: a conversation's earlier answers were
        # generated there, and its next turn has them in its prompt.
        peer_addresses = _addresses(fleet.usable("decode", numerics=self.worker.numerics))
        holder = router.best_holder(peer_addresses, page_hashes, more_than=decode.num_pages)
        sources = _page_sources(decode, prefills, holder=holder, page_size=page_size)

        self._requests = requests
        if call.open_ended:
            self._requests = {
                choice: _limited_to(request, self.max_length)
                for choice, request in requests.items()
            }
        self._routing = pb.Submit(
            sources=wire.encode_sources(sources),
            context=call.trace_context,
            timeout_seconds=call.deadline.remaining_seconds,
            job=call.job_id,
        )
        if call.retention:
            self._routing.retention.MergeFrom(pb.Retention(**call.retention._asdict()))
            fleet.record_program(call.retention.program, decode.address)

        self._decode_booking = router.book(
            decode, page_hashes, page_size, num_sequences=len(requests)
        )
        self._prefill_booking: Booking | None = None
        if prefills and decode.num_pages < len(page_hashes):
            self._prefill_booking = router.book(prefills[0], page_hashes, page_size)

    async def stream(self, unfinished: Container[int]) -> AsyncGenerator[TokensByChoice]:
        """Submit the requests, and yield tokens until no choice is left in `unfinished`."""
        stream = self.worker.generate_stream.generate(self._requests, self._routing, unfinished)
        async with aclosing(stream):
            async for new_tokens in stream:
                self._finish_prompt()
                yield new_tokens

    def close(self) -> None:
        """Remove this attempt from the load that the router counts for its workers."""
        self._finish_prompt()
        self._decode_booking.close()

    def _finish_prompt(self) -> None:
        self._decode_booking.finish_prompt()
        if self._prefill_booking:
            self._prefill_booking.close()
            self._prefill_booking = None


def _usable_prefill_workers(
    fleet: Fleet, decode_worker: WorkerClient, requests: dict[int, Request]
) -> list[WorkerClient]:
    """Return the prefill workers that can compute these prompts for a decode worker."""
    longest_prompt = max(len(request.prompt) for request in requests.values())
    return fleet.usable(
        "prefill",
        length=max(1, longest_prompt - 1),  # The decode worker computes the last token itself.
        numerics=decode_worker.numerics,
        adapter=next(iter(requests.values())).adapter,
    )


def _page_sources(
    decode: Placement, prefills: Sequence[Placement], *, holder: Placement | None, page_size: int
) -> list[Source]:
    """Return where the decode worker can get the prompt's pages, in order of preference.

    The prefill workers come first. Then comes `holder`, which is another decode worker that has
    more of the prompt in its cache. A prefill worker can in turn fetch the start of the prompt from
    the cache of `holder` or of the chosen decode worker.
    """
    caches = []
    if holder:
        caches.append(Source(address=holder.address, cached_tokens=holder.num_pages * page_size))
    caches_for_prefill = (*caches, Source(address=decode.address, cached_tokens=0))
    prefill_sources = [
        Source(address=prefill.address, prefix_sources=caches_for_prefill) for prefill in prefills
    ]
    return prefill_sources + caches


def _limited_to(request: Request, max_length: int) -> Request:
    """Return the request with a `max_tokens` that keeps the sequence within `max_length`."""
    assert request.params
    max_tokens = min(request.params.max_tokens, max_length - len(request.prompt))
    return replace(request, params=replace(request.params, max_tokens=max_tokens))


def _addresses(workers: list[WorkerClient]) -> list[str]:
    return [worker.address for worker in workers]
