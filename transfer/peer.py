"""The connection to a worker that pages are fetched from, and the leases on its pages."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from splitserve.errors import SplitserveError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc.security import Cluster
from splitserve.transfer.errors import DeclinedError, SilenceError, TransferError
from splitserve.transfer.link_rate import LinkRate
from splitserve.transfer.pool_reader import PoolReader
from splitserve.transfer.server import DRAINING_METADATUM

logger = logging.getLogger(__name__)
_MEASURE_SECONDS = 1.0  # how long a first fill waits for the bandwidth to be measured
_PROBE_PAUSE_SECONDS = 0.25
_MAX_PROBING_SECONDS = 600  # after a suspended peer was last wanted
_SLOW_LINK_SECONDS = 60  # how long a link that is too slow goes unused before it is measured again
# Anything slower gets a warning. PCIe gives GPUs more than this, and TCP less.
SLOW_GPU_BYTES_PER_SECOND = 5e9
SLOW_HOST_BYTES_PER_SECOND = 1e8


class Lease:
    """The reader's side of a lease, which is one `Prefill` gRPC stream.

    The peer holds the pages that it has announced until the stream ends.
    """

    pool: pb.Pool  # The peer's pool. `Peer.lease` sets it after the first response.

    def __init__(self, call: Any, timeout: float) -> None:
        self._call = call
        self._timeout = timeout

    async def next_chunk(
        self, snapshot_places: Callable[[], Iterable[int]] = tuple
    ) -> pb.PrefillResponse:
        """Wait until the peer announces more pages, and return the announcement."""
        while True:
            wait = pb.Wait(snapshot_places=snapshot_places())
            response = await self.send(pb.PrefillRequest(wait=wait))
            if response.pages:  # A response without pages is a heartbeat.
                return response

    async def confirm(self) -> None:
        """Raise unless the lease still holds, which proves that the pages read so far are valid."""
        await self.send(pb.PrefillRequest(confirm=pb.Confirm()))

    async def send(self, request: pb.PrefillRequest) -> pb.PrefillResponse:
        """Send one request, and return its response.

        The timeout applies to each response. It limits how long the peer may be silent, and not how
        long it may take to compute the pages.
        """
        try:
            async with asyncio.timeout(self._timeout):
                # If the call has ended, the read tells why.
                with suppress(asyncio.InvalidStateError):
                    await self._call.write(request)
                response: pb.PrefillResponse = await self._call.read()
        except grpc.aio.AioRpcError as error:
            reason = error.details() or error.code().name
            if _is_declined(error):
                raise DeclinedError(reason) from error
            raise TransferError(reason) from error
        except TimeoutError as error:
            raise SilenceError(f"it was silent for {self._timeout:g} s") from error
        if not isinstance(response, pb.PrefillResponse):
            raise TransferError("it ended the lease")
        return response


class Peer:
    """The worker at one address.

    The process behind the address may be replaced, and is known by its boot id. Before the first
    read from a process, the two workers are paired: the ranks connect, and the bandwidth is
    measured.

    A peer that falls silent or fails a read is suspended, so that other fills do not wait for it
    too. Its leases are declined at once, until a probe in the background has read from it again.
    They are also declined for a while if its link is TCP, and under `min_bytes_per_second`. A
    direct link is always used, since that leaves the device to the replies in progress.
    """

    def __init__(
        self,
        address: str,
        reader: PoolReader,
        fingerprint: dict[str, str],
        timeout: float,
        cluster: Cluster,
        min_bytes_per_second: float = 0,
    ) -> None:
        self.link = LinkRate()
        self._address = address
        self._reader = reader
        self._fingerprint = fingerprint
        self._timeout = timeout
        self._cluster = cluster
        self._channel = cluster.channel(address)
        self._paired_pool: pb.Pool | None = None
        self._pairing_lock = asyncio.Lock()
        self._measuring: asyncio.Task[bool] | None = None
        self._is_suspended = False
        self._probing: asyncio.Task[None] | None = None
        self._probe_until = 0.0
        self._min_bytes_per_second = min_bytes_per_second
        self._declined_until: float | None = None  # set if the link was too slow when measured
        self._watching: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def lease(self, opening: pb.Open) -> AsyncIterator[Lease]:
        """Open a lease, and pair with the peer if need be. The lease ends with the block."""
        if self._is_suspended:
            self._keep_probing()
            raise DeclinedError("it has not recovered from an earlier failure")
        self._decline_if_slow()
        try:
            async with self._open_lease(opening) as lease:
                self._decline_if_slow()  # Pairing may just have measured the link.
                yield lease
        except SilenceError:
            self._suspend()
            raise

    def suspend_if_paired(self, pool: pb.Pool) -> None:
        """Suspend the peer because a read from `pool` has failed, unless it has been replaced."""
        if self._paired_pool == pool:
            self._suspend()

    async def close(self) -> None:
        """Close the gRPC channel and the ranks' connections."""
        for task in (self._probing, self._watching):
            if task:
                task.cancel()
        await self._channel.close()
        async with self._pairing_lock:
            await self._unpair()

    @asynccontextmanager
    async def _open_lease(self, opening: pb.Open) -> AsyncIterator[Lease]:
        known_pool = self._paired_pool
        call = rpc.PrefillServiceStub(self._channel).Prefill(metadata=self._cluster.metadata)
        opening.known_boot_id = known_pool.boot_id if known_pool else ""
        try:
            lease = Lease(call, self._timeout)
            response = await lease.send(pb.PrefillRequest(open=opening))
            if known_pool and not response.HasField("pool"):
                lease.pool = known_pool
            else:
                lease.pool = response.pool
            try:
                # Cancelling the pairing could leave some ranks connected and others not.
                pairing = asyncio.shield(self._pair(lease.pool))
                await asyncio.wait_for(pairing, self._timeout + _MEASURE_SECONDS)
            except TimeoutError as error:
                raise TransferError(f"it could not be paired in {self._timeout:g} s") from error
            yield lease
        finally:
            call.cancel()

    async def _pair(self, pool: pb.Pool) -> None:
        """Connect to a peer's pool, in place of any earlier process at this address.

        A link is measured when it is new, and when it has been declined for long enough.
        """
        async with self._pairing_lock:
            if self._paired_pool != pool:
                await self._unpair()
                self._paired_pool = pool
                await self._reader.connect(pool)
                self._watch_channel()
            elif self._declined_until is None or self._is_declined_as_slow():
                return
            self._declined_until = None
            # A read cannot be cancelled, so the task is kept and left to end in its own time.
            self._measuring = asyncio.create_task(self._measure(pool))
            await asyncio.wait([self._measuring], timeout=_MEASURE_SECONDS)

    async def _unpair(self) -> None:
        if pool := self._paired_pool:
            self._paired_pool = None
            self._declined_until = None
            await self._reader.disconnect(pool)

    async def _measure(self, pool: pb.Pool) -> bool:
        """Measure and log the bandwidth. Return whether the pool could be read."""
        try:
            link = await self._reader.measure(pool)
        except SplitserveError:  # A fill will meet the same fault, and report it.
            return False
        _log_bandwidth(self._address, link.bytes_per_second, on_gpu=pool.shards[0].HasField("gpu"))
        self.link.reset(link.bytes_per_second)
        is_too_slow = not link.is_direct and link.bytes_per_second < self._min_bytes_per_second
        if is_too_slow and self._paired_pool == pool:
            logger.warning(
                "computing is faster than fetching from %s, so it is not used", self._address
            )
            self._declined_until = time.monotonic() + _SLOW_LINK_SECONDS
        return True

    def _is_declined_as_slow(self) -> bool:
        return self._declined_until is not None and time.monotonic() < self._declined_until

    def _decline_if_slow(self) -> None:
        if self._is_declined_as_slow():
            raise DeclinedError("its link is slower than computing")

    def _watch_channel(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._watching = asyncio.create_task(self._unpair_when_gone(self._channel))

    async def _unpair_when_gone(self, channel: grpc.aio.Channel) -> None:
        """Disconnect from the peer as soon as its address takes no connection.

        On a GPU, a connection can keep a dead peer's pool allocated, which its successor needs.
        """
        states = grpc.ChannelConnectivity
        with suppress(grpc.aio.UsageError):  # The channel has been closed.
            while (state := channel.get_state(try_to_connect=True)) is not states.TRANSIENT_FAILURE:
                await channel.wait_for_state_change(state)
            self._watching = None  # From here on it must not be cancelled.
            lost_pool = self._paired_pool
            async with self._pairing_lock:
                if self._paired_pool is lost_pool:  # Its successor may have been paired meanwhile.
                    await self._unpair()

    def _suspend(self) -> None:
        self._is_suspended = True
        self._keep_probing()

    def _keep_probing(self) -> None:
        self._probe_until = time.monotonic() + _MAX_PROBING_SECONDS
        if not self._probing or self._probing.done():
            self._probing = asyncio.create_task(self._probe_until_recovered())

    async def _probe_until_recovered(self) -> None:
        while True:
            await self._channel.close()  # This also ends the leases that are still waiting.
            await asyncio.sleep(_PROBE_PAUSE_SECONDS)
            if time.monotonic() > self._probe_until:
                return
            # After a partition, an old connection may not send again for a long time.
            self._channel = self._cluster.channel(self._address)
            self._watch_channel()
            if await self._probe():
                self._is_suspended = False
                return

    async def _probe(self) -> bool:
        """Return whether the peer grants a lease, and its pool can be read."""
        if self._measuring and self._measuring.done():
            self._measuring = None
        opening = pb.Open(tokens=[0], cached_only=True, fingerprint=self._fingerprint)
        try:
            async with self._open_lease(opening) as lease:
                self._measuring = self._measuring or asyncio.create_task(self._measure(lease.pool))
        except TransferError:
            return False
        done, _ = await asyncio.wait([self._measuring], timeout=self._timeout)
        if not done:
            return False
        if done.pop().result():
            return True
        # Reconnecting is the last resort, because UCX keeps the old socket while the peer lives.
        async with self._pairing_lock:
            await self._unpair()
        return False


def _is_declined(error: grpc.aio.AioRpcError) -> bool:
    """Return whether the peer ended a lease because it lacks the pages or is draining.

    A worker of an older version does not send `DRAINING_METADATUM`. Its refusal then counts as a
    failed fill, which changes only the log and the metric.
    """
    if error.code() is grpc.StatusCode.NOT_FOUND:
        return True
    return DRAINING_METADATUM in list(error.trailing_metadata() or ())


def _log_bandwidth(address: str, bytes_per_second: float, on_gpu: bool) -> None:
    message = f"pages move from {address} at {bytes_per_second / 1e9:.2f} GB/s"
    slow = SLOW_GPU_BYTES_PER_SECOND if on_gpu else SLOW_HOST_BYTES_PER_SECOND
    if bytes_per_second >= slow:
        logger.info(message)
    else:
        logger.warning("%s, which is slow: they may be moving over TCP", message)
