"""The Prefill service. A stream is a lease: the pages it announces are held until it ends."""

import asyncio
import contextlib
from typing import Any

import grpc

from splitserve import fingerprint, wire
from splitserve.engine.loop import Engine
from splitserve.engine.sequence import Event, Progress, Stage
from splitserve.errors import InvalidRequestError, SplitserveError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request

_HEARTBEAT_SECONDS = 0.5


class _Announcer:
    """Turns a sequence's progress into the pages that the caller lacks, each once."""

    def __init__(self, pages_known: int) -> None:
        self._pages_known, self._scores_known = pages_known, 0
        self._latest: Event | None = None
        self._news = asyncio.Event()

    def listen(self, event: Event) -> None:
        self._latest = event
        if not isinstance(event, Progress) or len(event.pages) > self._pages_known:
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
            scores=wire.encode_scores(scores),
        )


class PrefillService:
    def __init__(
        self, engine: Engine, pool: pb.Pool, identity: dict[str, str], lease_seconds: float
    ) -> None:
        self._engine, self._pool, self._identity = engine, pool, identity
        self._lease_seconds = lease_seconds

    async def Prefill(self, requests: object, context: Any) -> None:
        try:
            await self._lease(context)
        except SplitserveError as error:
            await context.abort(grpc.StatusCode[error.grpc_status], str(error))
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the lease has expired")

    async def _lease(self, context: Any) -> None:
        if not (first := await self._next_request(context)):
            return
        order = first.open
        if mismatch := fingerprint.difference(self._identity, order.fingerprint):
            raise InvalidRequestError(f"the workers cannot be paired: {mismatch}")
        announcer = _Announcer(order.have_tokens // self._engine.scheduler.cache.page_size)
        scoring = wire.decode_scoring(order.scoring)
        request = Request(tuple(order.tokens), order.namespace, params=None, scoring=scoring)
        self._engine.check(request)
        sequence = self._engine.submit(request, announcer.listen)
        try:
            paired = order.known_boot_id == self._pool.boot_id
            await context.write(pb.PrefillResponse(pool=None if paired else self._pool))
            while asked := await self._next_request(context):
                if asked.HasField("wait"):
                    await context.write(await announcer.announce())
                elif sequence.stage is Stage.RUNNING:
                    await context.write(pb.PrefillResponse())
                else:  # A step failed, and the pages may have been reused while they were read.
                    raise SplitserveError("the lease was lost")
        finally:
            self._engine.cancel(sequence)

    async def _next_request(self, context: Any) -> pb.PrefillRequest | None:
        request = await asyncio.wait_for(context.read(), self._lease_seconds)
        return request if isinstance(request, pb.PrefillRequest) else None
