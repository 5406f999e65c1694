"""The one Generate stream that carries all of a gateway's requests to a decode worker."""

import asyncio
import contextvars
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container, Mapping
from typing import TypeAlias

import grpc

from splitserve.errors import SplitserveError
from splitserve.gateway.cluster.coalescer import TokenCoalescer
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.request import Request, Token
from splitserve.rpc import wire

logger = logging.getLogger(__name__)


class WorkerLostError(Exception):
    """The worker died or fell silent. Its requests can resume elsewhere."""


Arrived: TypeAlias = dict[int, list[Token]]
_Inbox = asyncio.Queue[tuple[int, Token | SplitserveError | WorkerLostError]]


class GenerateStream:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        metadata: tuple[tuple[str, str], ...],
        on_break: Callable[[], None],
    ) -> None:
        self._ids, self._on_break = itertools.count(), on_break
        self._inboxes: dict[int, _Inbox] = {}
        self._held: list[tuple[_Inbox, int, Token | SplitserveError]] = []
        self._pace = TokenCoalescer(self._deliver)
        self._outbox: asyncio.Queue[pb.GenerateRequest | None] = asyncio.Queue()
        self._call = rpc.DecodeServiceStub(channel).Generate(self._requests(), metadata=metadata)
        # It outlives the request that opened it, whose id must not be on its log lines.
        self._reader = asyncio.create_task(self._read(), context=contextvars.Context())

    async def generate(
        self, branches: Mapping[int, Request], route: pb.Submit, wanted: Container[int]
    ) -> AsyncGenerator[Arrived]:
        """Each branch's tokens, as many at a time as have arrived. `route` has the other fields.

        A branch that leaves `wanted` is cancelled, and closing this cancels them all.
        """
        live, inbox = {next(self._ids): branch for branch in branches}, _Inbox()
        submit = wire.encode_requests({own_id: branches[live[own_id]] for own_id in live})
        submit.MergeFrom(route)
        self._inboxes |= dict.fromkeys(live, inbox)
        self._outbox.put_nowait(pb.GenerateRequest(submit=submit))
        try:
            while live:
                events = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
                arrived: Arrived = {}
                for own_id, event in events:
                    if own_id in live and isinstance(event, Token):
                        arrived.setdefault(live[own_id], []).append(event)
                if arrived:
                    yield arrived
                for own_id in [each for each in live if live[each] not in wanted]:
                    self._cancel(own_id)
                    del live[own_id]
                for own_id, event in events:
                    if own_id in live and isinstance(event, Exception):
                        raise event
        finally:
            for own_id in live:
                self._cancel(own_id)

    def release(self, program: str) -> None:
        self._outbox.put_nowait(pb.GenerateRequest(release=pb.Retention(program=program)))

    def end(self) -> None:
        self._reader.cancel()
        self._call.cancel()
        self._outbox.put_nowait(None)
        self._deliver()
        while self._inboxes:
            branch_id, inbox = self._inboxes.popitem()
            inbox.put_nowait((branch_id, WorkerLostError()))

    def _cancel(self, branch_id: int) -> None:
        if self._inboxes.pop(branch_id, None):
            self._outbox.put_nowait(pb.GenerateRequest(cancel=pb.Cancel(id=branch_id)))

    def _deliver(self) -> None:
        for inbox, branch_id, event in self._held:
            inbox.put_nowait((branch_id, event))
        self._held.clear()

    async def _requests(self) -> AsyncIterator[pb.GenerateRequest]:
        while request := await self._outbox.get():
            yield request

    async def _read(self) -> None:
        try:
            while isinstance(response := await self._call.read(), pb.GenerateResponse):
                for output in response.outputs:
                    if inbox := self._inboxes.get(output.id):
                        event = wire.decode_output(output)
                        self._held.append((inbox, output.id, event))
                        if isinstance(event, SplitserveError) or event.finish:
                            del self._inboxes[output.id]
                self._pace.ask()
        except grpc.aio.AioRpcError as error:
            logger.debug("a Generate stream broke: %s", error.details())
        except Exception:
            logger.exception("a Generate stream could not be read")
        self._on_break()
