"""The Prefill service, through which a worker serves its pages to others.

Each stream is a lease: the pages that it announces are held until it ends. The caller reads them
from the ranks' memory, so no page passes through here.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc

from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.sequence import (
    Event,
    Listener,
    Progress,
    Sequence,
    SequenceStatus,
)
from splitserve.errors import InvalidRequestError, NotFoundError, SplitserveError, UnavailableError
from splitserve.observability import tracing
from splitserve.pretrained import fingerprint
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request
from splitserve.rpc import wire
from splitserve.rpc.status import abort_on_error

logger = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 0.5

DRAINING_METADATUM = ("splitserve-draining", "1")
"""Trailing metadata that tells a draining worker's UNAVAILABLE from that of a fault.

Older callers look for "is draining" at the end of the error's message, so that wording must stay.
"""

Starter: TypeAlias = Callable[[EngineCore, pb.Open, Listener, tracing.Context], Sequence]
"""Starts the sequence that holds a lease's pages."""


def serve_cached(
    engine: EngineCore, order: pb.Open, listener: Listener, context: tracing.Context
) -> Sequence:
    """Start a sequence that holds the prompt's cached pages, and computes nothing."""
    request = Request(
        prompt=tuple(order.tokens),
        namespace=order.namespace,
        params=None,
        images=wire.decode_images(order.images),
    )
    return engine.lease_cached(request, listener)


class _Announcer:
    """Turns a lease's `Progress` events into responses that list the pages the caller lacks."""

    def __init__(self, num_known_pages: int, cached_only: bool, parallel: str) -> None:
        self._cached_only = cached_only
        self._parallel = parallel
        # The caller had these from the start, or has been told of them.
        self._num_known_pages = num_known_pages
        self._num_known_scores = 0
        self._latest_event: Event | None = None
        self._has_news = asyncio.Event()

    def listen(self, event: Event) -> None:
        """Take an event of the sequence, and wake `announce` if there is something to tell."""
        self._latest_event = event
        if isinstance(event, Progress) and len(event.pages) <= self._num_known_pages:
            if not self._cached_only:
                return  # More pages will be computed.
            self._latest_event = NotFoundError("it no longer has the pages")
        self._has_news.set()

    async def announce(self) -> pb.PrefillResponse:
        """Wait for new pages and return them, or a heartbeat without pages if none come soon.

        If the sequence has failed, raise its error.
        """
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _HEARTBEAT_SECONDS)
        self._has_news.clear()
        event = self._latest_event
        if isinstance(event, SplitserveError):
            raise event
        if not isinstance(event, Progress):
            return pb.PrefillResponse()
        new_pages = event.pages[self._num_known_pages :]
        new_scores = event.scores[self._num_known_scores :]
        self._num_known_pages += len(new_pages)
        self._num_known_scores += len(new_scores)
        return pb.PrefillResponse(
            pages=new_pages,
            end_tokens=event.end,
            cached_tokens=event.num_cached_tokens,
            queue_seconds=event.queue_seconds,
            tier_tokens=event.tier_tokens,
            scores=wire.encode_scores(new_scores),
            parallel="" if event.is_foreign else self._parallel,
            recomputed_tokens=event.num_recomputed_tokens,
            state_pages=event.state_pages,
            encode_seconds=event.encode_seconds,
        )


class PageServer:
    """Grants leases on this worker's pages to workers with the same fingerprint.

    A lease expires when its caller has been silent for `lease_seconds`.
    """

    def __init__(
        self,
        engine: EngineCore,
        pool: pb.Pool,
        fingerprint: dict[str, str],
        parallel: str,
        lease_seconds: float,
        start: Starter,
    ) -> None:
        self._engine = engine
        self._pool = pool
        self._fingerprint = fingerprint
        self._parallel = parallel
        self._lease_seconds = lease_seconds
        self._start = start

    async def Prefill(self, requests: object, context: Any) -> None:
        """Serve one lease."""
        async with abort_on_error(context):
            try:
                if first_request := await self._next_request(context):
                    opening = first_request.open
                    span_name = "lend" if opening.cached_only else "prefill"
                    with tracing.span(span_name, opening.context) as trace_context:
                        await self._serve_lease(opening, trace_context, context)
            except UnavailableError:
                if self._engine.draining and not self._engine.stuck:
                    context.set_trailing_metadata([DRAINING_METADATUM])
                raise
            except TimeoutError:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the lease has expired")

    async def _serve_lease(
        self, opening: pb.Open, trace_context: tracing.Context, context: Any
    ) -> None:
        """Start the lease's sequence, answer each request, and release the pages at the end."""
        if mismatch := fingerprint.difference(self._fingerprint, opening.fingerprint):
            raise InvalidRequestError(f"the workers cannot be paired: {mismatch}")
        facts = {"tokens": len(opening.tokens), "have_tokens": opening.have_tokens}
        logger.debug("leasing pages", extra={"facts": facts})
        tracing.note(facts)
        num_known_pages = opening.have_tokens // self._engine.scheduler.cache.page_size
        announcer = _Announcer(num_known_pages, opening.cached_only, self._parallel)
        sequence = self._start(self._engine, opening, announcer.listen, trace_context)
        try:
            is_paired = opening.known_boot_id == self._pool.boot_id
            await context.write(pb.PrefillResponse(pool=None if is_paired else self._pool))
            while request := await self._next_request(context):
                if self._engine.stuck:  # Heartbeats would keep the caller waiting for nothing.
                    raise UnavailableError("its engine is stuck")
                if request.HasField("wait"):
                    self._engine.want_snapshots(sequence, request.wait.snapshot_places)
                    await context.write(await announcer.announce())
                elif sequence.status is SequenceStatus.RUNNING:  # The request is a Confirm.
                    await context.write(pb.PrefillResponse())
                else:  # A step failed, and the pages may have been reused while they were read.
                    raise SplitserveError("the lease was lost")
        finally:
            self._engine.cancel(sequence)

    async def _next_request(self, context: Any) -> pb.PrefillRequest | None:
        """Return the next request, or None at the stream's end. Silence raises TimeoutError."""
        request = await asyncio.wait_for(context.read(), self._lease_seconds)
        return request if isinstance(request, pb.PrefillRequest) else None
