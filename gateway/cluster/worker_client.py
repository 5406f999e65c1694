"""The gateway's connection to one worker."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from splitserve.errors import UnavailableError, from_grpc_status
from splitserve.gateway.cluster.generate_stream import GenerateStream
from splitserve.gateway.cluster.router import Router
from splitserve.pretrained import fingerprint
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc.security import Cluster

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.2
_REFUSAL_SECONDS = 2.0  # A wrong key, certificate or model is not put right at once.
_REFRESH_SECONDS = 1.0
_ORDER_SECONDS = 600.0  # An adapter may have to be downloaded.


@dataclass(frozen=True)
class Terms:
    """What all of a gateway's links have in common."""

    identity: Mapping[str, str]
    cluster: Cluster
    router: Router
    silence_seconds: float
    on_room_change: Callable[[], None]


class _UnusableError(Exception):
    pass


class WorkerClient:
    def __init__(self, role: str, address: str, terms: Terms) -> None:
        self.role, self.address, self._terms = role, address, terms
        self.info: pb.InfoResponse | None = None  # None while the worker cannot be used
        self.max_length = 0  # the longest request that it takes now
        self.numerics = ""  # equal for workers with equal fingerprints
        self.exact_numerics = ""  # and equal parallel sizes
        self.problem = ""
        self.heard_at = 0.0  # on the monotonic clock
        self.tried = asyncio.Event()
        self._channel: grpc.aio.Channel
        self._session: GenerateStream | None = None

    @property
    def state(self) -> str:
        return "down" if not self.info else "draining" if self.info.draining else "up"

    @property
    def named_adapters(self) -> dict[str, pb.Adapter]:
        return {entry.name: entry for entry in self.info.adapters} if self.info else {}

    def serves(self, adapter: str) -> bool:
        return not adapter or (self.info is not None and adapter in self.info.adapter_digests)

    @property
    def session(self) -> GenerateStream:
        if not self._session:
            metadata = self._terms.cluster.metadata
            self._session = GenerateStream(
                self._channel, metadata, lambda: self._lose("its stream broke")
            )
        return self._session

    async def watch(self) -> None:
        """Follow the worker until cancelled, through any number of its deaths."""
        try:
            while True:
                async with self._terms.cluster.channel(self.address) as self._channel:
                    pause = await self._follow_until_lost()
                self.tried.set()
                await asyncio.sleep(pause)
        finally:
            self._lose("the gateway is stopping", quietly=True)

    async def refresh(self) -> None:
        """Get figures that are newer than the latest update."""
        if self.info:
            stub, metadata = rpc.WorkerServiceStub(self._channel), self._terms.cluster.metadata
            info = await stub.Info(pb.InfoRequest(), timeout=_REFRESH_SECONDS, metadata=metadata)
            self.info = self.info and info

    async def flush(self) -> int:
        """Returns how many pages were dropped."""
        return int((await self._order("Flush", pb.FlushRequest())).pages)

    async def set_adapter(self, entry: pb.Adapter) -> pb.Adapter:
        order = pb.SetAdapterRequest(adapter=entry)
        standing: pb.Adapter = (await self._order("SetAdapter", order)).adapter
        with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
            await self.refresh()
        return standing

    async def _order(self, method: str, request: object) -> Any:
        worker, metadata = f"the {self.role} worker at {self.address}", self._terms.cluster.metadata
        try:
            call = getattr(rpc.WorkerServiceStub(self._channel), method)
            return await call(request, timeout=_ORDER_SECONDS, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            raise from_grpc_status(error.code().name, f"{worker}: {error.details()}") from None
        except (grpc.aio.UsageError, asyncio.CancelledError):
            # Closing a channel cancels its calls, though nobody has cancelled this task.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise UnavailableError(f"{worker} was lost") from None

    async def _follow_until_lost(self) -> float:
        """Returns the pause before the next try."""
        try:
            while True:
                await self._follow()
        except TimeoutError:
            self._lose(f"it was silent for {self._terms.silence_seconds:g} s")
        except EOFError:
            self._lose("it has stopped")
        except _UnusableError as error:
            self._lose(str(error))
            return _REFUSAL_SECONDS
        except grpc.aio.AioRpcError as error:
            # A worker that refuses connections is loading, or has drained.
            refused = "refused" in (error.details() or "") and self.state != "up"
            drained = self.state == "draining"
            self._lose(error.details() or error.code().name, quietly=refused or drained)
            if error.code().name == "UNAUTHENTICATED" or "handshake" in self.problem.lower():
                return _REFUSAL_SECONDS
        return _RETRY_SECONDS

    async def _follow(self) -> None:
        """One Watch call, up to a gap. The next begins with a snapshot."""
        stub, metadata = rpc.WorkerServiceStub(self._channel), self._terms.cluster.metadata
        call = stub.Watch(pb.WatchRequest(), metadata=metadata)
        try:
            for number in itertools.count():
                async with asyncio.timeout(self._terms.silence_seconds):
                    update = await call.read()
                if not isinstance(update, pb.WatchResponse):
                    raise EOFError
                if update.number != number or not (update.snapshot or self.info):
                    return
                self._apply(update)
        finally:
            call.cancel()

    def _apply(self, update: pb.WatchResponse) -> None:
        info, router = update.info, self._terms.router
        if info.role != self.role:
            raise _UnusableError(f"it is a {info.role} worker")
        if info.stuck:
            raise _UnusableError("its engine is stuck")
        if update.snapshot:
            if mismatch := fingerprint.difference(self._terms.identity, info.fingerprint):
                raise _UnusableError(f"it does not match this gateway: {mismatch}")
            router.reset(self.address, self.role)
            self.numerics = repr(sorted(info.fingerprint.items()))
            self.exact_numerics = f"{self.numerics} {info.parallel}"
        if self.problem:
            logger.info("using the %s worker at %s", self.role, self.address)
        sequences = info.load.waiting + info.load.running
        names = list(update.added), list(update.removed)
        router.update(self.address, *names, sequences, info.load.backlog_tokens)
        self.info, self.problem, self.heard_at = info, "", time.monotonic()
        self._set_room(0 if info.draining else info.max_length_tokens)
        self.tried.set()

    def _set_room(self, max_length: int) -> None:
        if max_length != self.max_length:
            self.max_length = max_length
            self._terms.on_room_change()

    def _lose(self, problem: str, *, quietly: bool = False) -> None:
        if problem != self.problem and not quietly:
            logger.warning("not using the %s worker at %s: %s", self.role, self.address, problem)
        if self.info:  # Otherwise the address may be another link's by now.
            self._terms.router.forget(self.address)
        self.info, self.problem = None, problem
        self._set_room(0)
        if session := self._session:
            self._session = None
            session.end()
