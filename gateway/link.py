"""The gateway's connection to one worker."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Container, Iterable, Mapping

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

    async def generate(
        self, branches: Mapping[int, Request], sources: list[str], wanted: Container[int]
    ) -> AsyncGenerator[dict[int, list[Token]]]:
        """Each branch's tokens, as many at a time as have arrived.

        A branch that leaves `wanted` is cancelled, and closing this cancels them all.
        """
        if self._session is None or self._session.ended:
            self._session = _Session(self._channel)
        session, inbox = self._session, _Inbox()
        live = dict(zip(session.submit(branches.values(), sources, inbox), branches, strict=True))
        try:
            while live:
                events = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
                arrived: dict[int, list[Token]] = {}
                for own_id, event in events:
                    if own_id in live and isinstance(event, Token):
                        arrived.setdefault(live[own_id], []).append(event)
                if arrived:
                    yield arrived
                for own_id in [each for each in live if live[each] not in wanted]:
                    session.cancel(own_id)
                    del live[own_id]
                for own_id, event in events:
                    if isinstance(event, WorkerLostError) and session is self._session:
                        self._lose("its stream broke")
                    if own_id in live and isinstance(event, Exception):
                        raise event
        finally:
            for own_id in live:
                session.cancel(own_id)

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


_Inbox = asyncio.Queue[tuple[int, Token | SplitserveError | WorkerLostError]]


class _Session:
    """One Generate stream. A client that reads slowly leaves its tokens in its own inbox."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._ids = itertools.count()
        self._inboxes: dict[int, _Inbox] = {}
        self._outbox: asyncio.Queue[pb.GenerateRequest | None] = asyncio.Queue()
        self._call = rpc.DecodeServiceStub(channel).Generate(self._requests())
        self._reader = asyncio.create_task(self._read())
        self.ended = False

    def submit(self, requests: Iterable[Request], sources: list[str], inbox: _Inbox) -> list[int]:
        branches = {next(self._ids): request for request in requests}
        self._inboxes |= dict.fromkeys(branches, inbox)
        self._outbox.put_nowait(pb.GenerateRequest(submit=wire.encode_requests(branches, sources)))
        return list(branches)

    def cancel(self, branch_id: int) -> None:
        if self._inboxes.pop(branch_id, None):
            self._outbox.put_nowait(pb.GenerateRequest(cancel=pb.Cancel(id=branch_id)))

    def end(self) -> None:
        self.ended = True
        self._call.cancel()
        self._outbox.put_nowait(None)
        while self._inboxes:
            branch_id, inbox = self._inboxes.popitem()
            inbox.put_nowait((branch_id, WorkerLostError()))

    async def _requests(self) -> AsyncIterator[pb.GenerateRequest]:
        while request := await self._outbox.get():
            yield request

    async def _read(self) -> None:
        try:
            async for response in self._call:
                for output in response.outputs:
                    if inbox := self._inboxes.get(output.id):
                        event = wire.decode_output(output)
                        inbox.put_nowait((output.id, event))
                        if isinstance(event, SplitserveError) or event.finish:
                            del self._inboxes[output.id]
        except grpc.aio.AioRpcError as error:
            logger.debug("a Generate stream broke: %s", error.details())
        finally:
            self.end()
