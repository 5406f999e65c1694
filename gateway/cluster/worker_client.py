"""The gateway's connection to one worker.

A Watch stream brings the worker's health, its load and the changes to its prefix cache. When that
stream breaks or falls silent, the worker is down, and the client reconnects until it is back.

A worker that is loading or has drained causes no warning, and is tried again quickly. One that
rejects this gateway, or that this gateway cannot use, is named in a warning and tried again slowly.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import grpc

from splitserve.errors import UnavailableError
from splitserve.gateway.cluster.generate_stream import GenerateStream, WorkerLostError
from splitserve.gateway.cluster.pixel_supply import PixelSupply, TileSender
from splitserve.gateway.cluster.placement import Placer
from splitserve.gateway.cluster.reports import outlook_of
from splitserve.gateway.cluster.router import Router
from splitserve.pretrained import fingerprint
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc import network
from splitserve.rpc.security import Cluster
from splitserve.rpc.status import from_rpc_error

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.2
_SLOW_RETRY_SECONDS = 2.0  # A wrong token, certificate or model is not put right at once.
_REFRESH_TIMEOUT_SECONDS = 1.0
_RETAIN_TIMEOUT_SECONDS = 3.0
_SET_ROLE_TIMEOUT_SECONDS = 5.0
_ROLE_POLL_SECONDS = 0.02
_COMMAND_TIMEOUT_SECONDS = 600.0  # An adapter may have to be downloaded.


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    """What all of a gateway's worker clients share."""

    model_fingerprint: Mapping[str, str]  # A worker's fingerprint must agree with this.
    vision: str  # the digest of the vision tower that images are cut for, if there is one
    pixels: PixelSupply
    cluster: Cluster
    router: Router
    placer: Placer
    gateway_id: int  # 0 unless the gateway is elastic
    timeout_seconds: float  # A worker that is silent for this long is down.
    on_change: Callable[[], None]  # of a worker's role, or of the longest sequence that it takes


class _UnusableError(Exception):
    """The worker answers, but this gateway cannot use it."""


class WorkerClient:
    """The client for the worker at one address, through any number of its restarts."""

    def __init__(self, role: str, address: str, settings: ClientSettings) -> None:
        self.listed_role = role  # that it must have started in, or "" for either
        self.role = role or "unknown"  # as it last reported
        self.address = address
        self.info: pb.InfoResponse | None = None  # its latest report, or None while it is down
        self.problem = ""  # why it is down
        self.max_length = 0  # the longest sequence that it takes: 0 while draining or down
        # Workers with equal `numerics` have equal fingerprints, and so can share pages. With equal
        # `exact_numerics` their parallel sizes are equal too, and so are the tokens they generate.
        self.numerics = ""
        self.exact_numerics = ""
        self.retain_problems: dict[str, str] = {}  # why `retain` has failed, by digest
        self.last_update_at = 0.0  # on the monotonic clock
        self.tried = asyncio.Event()  # set once the first connection has succeeded or failed
        self._settings = settings
        self._metadata = settings.cluster.metadata
        self._channel: grpc.aio.Channel
        self._generate_stream: GenerateStream | None = None
        self._was_draining = False  # as of its last update; this is kept when `info` is cleared

    @property
    def state(self) -> Literal["up", "draining", "down"]:
        """Return the worker's state, as the metrics name it."""
        if not self.info:
            return "down"
        return "draining" if self.info.draining else "up"

    @property
    def adapter_entries(self) -> dict[str, pb.Adapter]:
        """Return the worker's adapter entries by name, including unloaded and failed adapters."""
        return {entry.name: entry for entry in self.info.adapters} if self.info else {}

    def has_adapter(self, digest: str) -> bool:
        """Return whether the worker can run this adapter. An empty digest is the base model."""
        return not digest or (self.info is not None and digest in self.info.adapter_digests)

    def knows(self, features: frozenset[str]) -> bool:
        """Return whether the worker has said that it knows all of these `request.FEATURES`."""
        return not features or (self.info is not None and features.issubset(self.info.features))

    @property
    def generate_stream(self) -> GenerateStream:
        """Return the stream for requests to this worker, which is opened at its first use."""
        if not self._generate_stream:
            self._generate_stream = GenerateStream(
                self._channel,
                metadata=self._metadata,
                on_break=lambda: self._mark_disconnected("its stream broke"),
            )
        return self._generate_stream

    async def watch(self) -> None:
        """Follow the worker until cancelled, and reconnect whenever it is lost."""
        try:
            while True:
                retry_seconds = await self._follow_until_lost()
                self.tried.set()
                await asyncio.sleep(retry_seconds)
        finally:
            self._mark_down("the gateway is stopping", warn=False)

    async def refresh(self) -> None:
        """Replace `info` with a fresh report, without waiting for the next update."""
        if not self.info:
            return
        info = await rpc.WorkerServiceStub(self._channel).Info(
            pb.InfoRequest(), timeout=_REFRESH_TIMEOUT_SECONDS, metadata=self._metadata
        )
        if self.info:  # The worker may have gone down meanwhile.
            self.info = info

    async def flush(self) -> int:
        """Drop the unused pages from the worker's prefix cache, and return how many."""
        response: pb.FlushResponse = await self._command("Flush", pb.FlushRequest())
        return response.pages

    async def set_role(self, role: str) -> None:
        """Change the worker's role, and wait until a report shows that or the worker is lost."""
        await self._command("SetRole", pb.SetRoleRequest(role=role), _SET_ROLE_TIMEOUT_SECONDS)
        with contextlib.suppress(TimeoutError):  # Another gateway may have changed it back.
            async with asyncio.timeout(_SET_ROLE_TIMEOUT_SECONDS):
                while self.info and self.role != role:
                    await asyncio.sleep(_ROLE_POLL_SECONDS)

    async def embed(self, request: pb.EmbedRequest) -> pb.EmbedResponse:
        """Have the worker compute an embedding. Raise `WorkerLostError` if it dies or is silent."""
        try:
            stub = rpc.EmbedServiceStub(self._channel)
            response: pb.EmbedResponse = await stub.Embed(request, metadata=self._metadata)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError, asyncio.CancelledError):
            _raise_if_cancelled()
            raise WorkerLostError from None
        return response

    async def set_adapter(self, entry: pb.Adapter) -> pb.Adapter:
        """Load or unload an adapter, and return the entry that the worker then has for its name."""
        request = pb.SetAdapterRequest(adapter=entry)
        response: pb.SetAdapterResponse = await self._command("SetAdapter", request)
        with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
            await self.refresh()
        return response.adapter

    async def retain(self, paths: dict[str, str]) -> None:
        """Ask the worker to keep some adapters a while longer. `paths` has their paths by digest.

        This updates `retain_problems`, and raises nothing if the worker does not answer.
        """
        if not paths or not self.info:
            self.retain_problems = {}
            return
        try:
            response = await rpc.AdapterServiceStub(self._channel).Retain(
                pb.RetainRequest(paths=paths),
                timeout=_RETAIN_TIMEOUT_SECONDS,
                metadata=self._metadata,
            )
            self.retain_problems = dict(response.problems)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self.retain_problems = dict.fromkeys(paths, "the worker is of an older version")
        except (grpc.aio.UsageError, asyncio.CancelledError):
            _raise_if_cancelled()

    async def _command(
        self, method: str, request: object, seconds: float = _COMMAND_TIMEOUT_SECONDS
    ) -> Any:
        """Call a unary gRPC method of the worker. Any error that is raised names the worker."""
        worker = f"the {self.role} worker at {self.address}"
        try:
            call = getattr(rpc.WorkerServiceStub(self._channel), method)
            return await call(request, timeout=seconds, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error, prefix=f"{worker}: ") from None
        except (grpc.aio.UsageError, asyncio.CancelledError):
            _raise_if_cancelled()
            raise UnavailableError(f"{worker} was lost") from None

    async def _follow_until_lost(self) -> float:
        """Connect, and follow the worker until it is lost. Return the seconds until a retry."""
        if not await self._check_listening():
            return _RETRY_SECONDS
        connected_at = time.monotonic()
        async with self._settings.cluster.channel(self.address) as self._channel:
            try:
                while True:
                    await self._read_updates()
            except TimeoutError:
                self._mark_silent()
            except EOFError:
                self._mark_disconnected("it has stopped")
            except _UnusableError as error:
                self._mark_down(str(error))
                return _SLOW_RETRY_SECONDS
            except grpc.aio.AioRpcError as error:
                if self.last_update_at < connected_at:  # It listens, but has not let us in.
                    self._mark_down(_describe_rejection(error))
                    return _SLOW_RETRY_SECONDS
                self._mark_disconnected(str(from_rpc_error(error)))
        return _RETRY_SECONDS

    async def _check_listening(self) -> bool:
        """Return whether the worker's port accepts a TCP connection. If not, mark the worker down.

        gRPC gives the same status, UNAVAILABLE, for a closed port and for a failed TLS handshake.
        The first is normal, and the second is a mistake that someone has to hear about.
        """
        host, port = network.parse_address(self.address)
        try:
            async with asyncio.timeout(self._settings.timeout_seconds):
                _, writer = await asyncio.open_connection(host, port)
        except ConnectionRefusedError:
            self._mark_down("its port is closed: it is loading, or has stopped", warn=False)
        except TimeoutError:
            self._mark_silent()
        except OSError as error:
            self._mark_down(f"it cannot be reached: {error}")
        else:
            writer.close()
            return True
        return False

    async def _read_updates(self) -> None:
        """Apply the updates of one Watch call, which begins with a snapshot of the cache.

        Return when a new snapshot is needed, because an update was missed or the worker has been
        marked down.
        """
        stub = rpc.WorkerServiceStub(self._channel)
        request = pb.WatchRequest(follows_roles=True, gateway_id=self._settings.gateway_id)
        call = stub.Watch(request, metadata=self._metadata)
        tile_sender = TileSender(self._settings.pixels, self._channel, self._metadata)
        try:
            for expected_number in itertools.count():
                async with asyncio.timeout(self._settings.timeout_seconds):
                    update = await call.read()
                if not isinstance(update, pb.WatchResponse):
                    raise EOFError
                if update.number != expected_number or not (update.snapshot or self.info):
                    return
                self._apply(update)
                tile_sender.answer(update.info.wanted_tiles)
        finally:
            tile_sender.answer([])
            call.cancel()

    def _apply(self, update: pb.WatchResponse) -> None:
        info = update.info
        start_role = info.start_role or info.role
        if self.listed_role not in ("", start_role):
            raise _UnusableError(f"it is a {start_role} worker")
        if info.stuck:
            raise _UnusableError("its engine is stuck")
        if update.snapshot:
            mismatch = fingerprint.difference(self._settings.model_fingerprint, info.fingerprint)
            if mismatch:
                raise _UnusableError(f"it does not match this gateway: {mismatch}")
            if len({info.vision, self._settings.vision} - {""}) > 1:
                raise _UnusableError("it does not match this gateway: the vision_config differs")
            self._settings.router.reset(self.address, info.role, info.snapshot_pages)
            self.numerics = repr(sorted(info.fingerprint.items()))
            self.exact_numerics = f"{self.numerics} {info.parallel}"
        if self.problem:
            logger.info("using the %s worker at %s", info.role, self.address)
        elif self.info and info.role != self.role:
            logger.info("the worker at %s is now a %s worker", self.address, info.role)
        self._settings.router.set_role(self.address, info.role)
        if outlook := outlook_of(info):
            self._settings.placer.update(self.address, outlook)
        self._settings.router.update(
            self.address,
            added=list(update.added),
            removed=list(update.removed),
            num_sequences=info.load.waiting + info.load.running,
            num_backlog_tokens=info.load.backlog_tokens,
        )
        self.info = info
        self.problem = ""
        self._was_draining = info.draining
        self.last_update_at = time.monotonic()
        self._set_offer(info.role, 0 if info.draining else info.max_length_tokens)
        self.tried.set()

    def _set_offer(self, role: str, max_length: int) -> None:
        if (role, max_length) != (self.role, self.max_length):
            self.role = role
            self.max_length = max_length
            self._settings.on_change()

    def _mark_silent(self) -> None:
        self._mark_down(f"it was silent for {self._settings.timeout_seconds:g} s")

    def _mark_disconnected(self, problem: str) -> None:
        """Mark the worker down because a stream has ended. Warn unless it was draining."""
        self._mark_down(problem, warn=not self._was_draining)

    def _mark_down(self, problem: str, *, warn: bool = True) -> None:
        """Stop using the worker, so that its requests resume elsewhere.

        With `warn`, the problem is logged, unless it is the same as last time.
        """
        if warn and problem != self.problem:
            logger.warning("not using the %s worker at %s: %s", self.role, self.address, problem)
        if self.info:  # If it was down already, its address may be another client's by now.
            self._settings.router.forget(self.address)
            self._settings.placer.forget(self.address)
        self.info = None
        self.problem = problem
        self.retain_problems = {}
        self._set_offer(self.role, 0)
        if stream := self._generate_stream:
            self._generate_stream = None
            stream.close()


def _raise_if_cancelled() -> None:
    """Raise if this task is being cancelled. Closing a channel cancels only its calls."""
    task = asyncio.current_task()
    if task and task.cancelling():
        raise asyncio.CancelledError


def _describe_rejection(error: grpc.aio.AioRpcError) -> str:
    """Explain why a worker whose port is open has failed the first call on a connection."""
    cause = str(from_rpc_error(error))
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        # If it is the worker that rejects the handshake, gRPC reports only a closed socket.
        hint = "--cluster-tls may differ, or a proxy may be answering for a worker that is down"
        return f"its port is open, but gRPC cannot connect ({hint}): {cause}"
    return cause
