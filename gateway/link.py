"""The gateway's connection to one worker."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Mapping

import grpc

from splitserve import fingerprint, network, wire
from splitserve.errors import SplitserveError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.request import Request, Token

logger = logging.getLogger(__name__)
_PROBE_TIMEOUT_SECONDS = 5.0


class WorkerLostError(Exception):
    """The worker died or fell silent. Its requests can resume elsewhere."""


class WorkerLink:
    def __init__(self, role: str, address: str, identity: Mapping[str, str]) -> None:
        self.role, self.address, self._identity = role, address, identity
        self.info: pb.InfoResponse | None = None  # None while the worker cannot be used
        self._problem = ""
        self._channel = grpc.aio.insecure_channel(address, network.CHANNEL_OPTIONS)
        self._stub = rpc.WorkerServiceStub(self._channel)
        self._session: _Session | None = None

    async def probe(self) -> None:
        try:
            info = await self._stub.Info(pb.InfoRequest(), timeout=_PROBE_TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            # A worker that has never answered is probably still loading.
            self._lose(f"it does not answer ({error.code().name})", quietly=self.info is None)
            return
        if info.role != self.role:
            self._lose(f"it is a {info.role} worker")
        elif mismatch := fingerprint.difference(self._identity, info.fingerprint):
            self._lose(f"it does not match this gateway: {mismatch}")
        else:
            self.info, self._problem = info, ""

    async def generate(self, request: Request, sources: list[str]) -> AsyncGenerator[list[Token]]:
        """The request's tokens, as many at a time as have arrived. Closing this cancels it."""
        if self._session is None or self._session.ended:
            self._session = _Session(self._channel)
        session = self._session
        request_id, inbox = session.submit(wire.encode_request(request, sources))
        try:
            while True:
                events = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
                tokens = [event for event in events if isinstance(event, Token)]
                if tokens:
                    yield tokens
                    if tokens[-1].finish:
                        return
                if isinstance(events[-1], WorkerLostError) and session is self._session:
                    self._lose("its stream broke")
                if isinstance(events[-1], Exception):
                    raise events[-1]
        finally:
            session.cancel(request_id)

    async def close(self) -> None:
        self._lose("the gateway is stopping", quietly=True)
        await self._channel.close()

    def _lose(self, problem: str, *, quietly: bool = False) -> None:
        if problem != self._problem and not quietly:
            logger.warning("not using the %s worker at %s: %s", self.role, self.address, problem)
        self.info, self._problem = None, problem
        if self._session:
            self._session.end()
            self._session = None


_Inbox = asyncio.Queue[Token | SplitserveError | WorkerLostError]


class _Session:
    """One Generate stream. A client that reads slowly leaves its tokens in its own inbox."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._ids = itertools.count()
        self._inboxes: dict[int, _Inbox] = {}
        self._outbox: asyncio.Queue[pb.GenerateRequest | None] = asyncio.Queue()
        self._call = rpc.DecodeServiceStub(channel).Generate(self._requests())
        self._reader = asyncio.create_task(self._read())
        self.ended = False

    def submit(self, submit: pb.Submit) -> tuple[int, _Inbox]:
        request_id = next(self._ids)
        self._inboxes[request_id] = asyncio.Queue()
        self._outbox.put_nowait(pb.GenerateRequest(id=request_id, submit=submit))
        return request_id, self._inboxes[request_id]

    def cancel(self, request_id: int) -> None:
        if self._inboxes.pop(request_id, None):
            self._outbox.put_nowait(pb.GenerateRequest(id=request_id, cancel=pb.Cancel()))

    def end(self) -> None:
        self.ended = True
        self._call.cancel()
        self._outbox.put_nowait(None)
        while self._inboxes:
            self._inboxes.popitem()[1].put_nowait(WorkerLostError())

    async def _requests(self) -> AsyncIterator[pb.GenerateRequest]:
        while request := await self._outbox.get():
            yield request

    async def _read(self) -> None:
        try:
            async for response in self._call:
                for output in response.outputs:
                    if inbox := self._inboxes.get(output.id):
                        event = wire.decode_output(output)
                        inbox.put_nowait(event)
                        if isinstance(event, SplitserveError) or event.finish:
                            del self._inboxes[output.id]
        except grpc.aio.AioRpcError as error:
            logger.debug("a Generate stream broke: %s", error.details())
        finally:
            self.end()
