"""The Prefill service. A stream is a lease: the pages it announces are held until it ends."""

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

logger = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 0.5

Starter: TypeAlias = Callable[[EngineCore, pb.Open, Listener, tracing.Context], Sequence]


def lend_cached(
    engine: EngineCore, order: pb.Open, listener: Listener, context: tracing.Context
) -> Sequence:
    if not order.cached_only:
        raise InvalidRequestError("this worker only lends pages that it has cached")
    return engine.lend(Request(tuple(order.tokens), order.namespace, params=None), listener)


class _Announcer:
    """Turns a sequence's progress into the pages that the caller lacks, each once."""

    def __init__(self, pages_known: int, cached_only: bool) -> None:
        self._cached_only = cached_only
        self._pages_known, self._scores_known = pages_known, 0
        self._latest: Event | None = None
        self._news = asyncio.Event()

    def listen(self, event: Event) -> None:
        nothing_new = isinstance(event, Progress) and len(event.pages) <= self._pages_known
        if nothing_new and self._cached_only:
            event, nothing_new = NotFoundError("it no longer has the pages"), False
        self._latest = event
        if not nothing_new:
            self._news.set()

    async def announce(self) -> pb.PrefillResponse:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), _HEARTBEAT_SECONDS)
        self._news.clear()
        if isinstance(self._latest, SplitserveError):
            raise self._latest
        if not isinstance(progress := self._latest, Progress):
            return pb.PrefillResponse()
        pages = progress.pages[self._pages_known :]
        scores = progress.scores[self._scores_known :]
        self._pages_known += len(pages)
        self._scores_known += len(scores)
        return pb.PrefillResponse(
            pages=pages,
            end_tokens=progress.end,
            cached_tokens=progress.cached,
            queue_seconds=progress.queue_seconds,
            tier_tokens=progress.tier_tokens,
            scores=wire.encode_scores(scores),
        )


class PageServer:
    def __init__(
        self,
        engine: EngineCore,
        pool: pb.Pool,
        identity: dict[str, str],
        lease_seconds: float,
        start: Starter,
    ) -> None:
        self._engine, self._pool, self._identity = engine, pool, identity
        self._lease_seconds, self._start = lease_seconds, start

    async def Prefill(self, requests: object, context: Any) -> None:
        try:
            if first := await self._next_request(context):
                name = "lend" if first.open.cached_only else "prefill"
                with tracing.span(name, first.open.context) as onward:
                    await self._lease(first.open, onward, context)
        except SplitserveError as error:
            await context.abort(grpc.StatusCode[error.grpc_status], str(error))
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the lease has expired")

    async def _lease(self, order: pb.Open, onward: tracing.Context, context: Any) -> None:
        if mismatch := fingerprint.difference(self._identity, order.fingerprint):
            raise InvalidRequestError(f"the workers cannot be paired: {mismatch}")
        facts = {"tokens": len(order.tokens), "have_tokens": order.have_tokens}
        logger.debug("leasing pages", extra={"facts": facts})
        tracing.note(facts)
        pages_known = order.have_tokens // self._engine.scheduler.cache.page_size
        announcer = _Announcer(pages_known, order.cached_only)
        sequence = self._start(self._engine, order, announcer.listen, onward)
        try:
            paired = order.known_boot_id == self._pool.boot_id
            await context.write(pb.PrefillResponse(pool=None if paired else self._pool))
            while asked := await self._next_request(context):
                if self._engine.stuck:  # Heartbeats would keep the caller waiting for nothing.
                    raise UnavailableError("its engine is stuck")
                if asked.HasField("wait"):
                    await context.write(await announcer.announce())
                elif sequence.status is SequenceStatus.RUNNING:
                    await context.write(pb.PrefillResponse())
                else:  # A step failed, and the pages may have been reused while they were read.
                    raise SplitserveError("the lease was lost")
        finally:
            self._engine.cancel(sequence)

    async def _next_request(self, context: Any) -> pb.PrefillRequest | None:
        request = await asyncio.wait_for(context.read(), self._lease_seconds)
        return request if isinstance(request, pb.PrefillRequest) else None
