"""The connection to a worker that pages are fetched from, and the leases on its pages."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc.security import Cluster
from splitserve.transfer.nixl_agent import TransferError
from splitserve.transfer.pool_reader import PoolReader
from splitserve.transfer.server import DRAINING_METADATUM

logger = logging.getLogger(__name__)
_MEASURE_SECONDS = 1.0  # how long a first fill waits for the bandwidth to be measured
# Anything slower gets a warning. PCIe gives GPUs more than this, and TCP less.
_SLOW_GPU_BYTES_PER_SECOND = 5e9
_SLOW_HOST_BYTES_PER_SECOND = 1e8


class DeclinedError(TransferError):
    """The peer is healthy, but is draining or no longer has the pages. This is no failure."""


class Lease:
    """The reader's side of a lease, which is one `Prefill` gRPC stream.

    The peer holds the pages that it has announced until the stream ends.
    """

    pool: pb.Pool  # The peer's pool. `Peer.lease` sets it after the first response.

    def __init__(self, call: Any, timeout: float) -> None:
        self._call = call
        self._timeout = timeout

    async def next_chunk(self) -> pb.PrefillResponse:
        """Wait until the peer announces more pages, and return the announcement."""
        while True:
            response = await self.send(pb.PrefillRequest(wait=pb.Wait()))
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
            raise TransferError(f"it was silent for {self._timeout:g} s") from error
        if not isinstance(response, pb.PrefillResponse):
            raise TransferError("it ended the lease")
        return response


class Peer:
    """The worker at one address.

    The process behind the address may be replaced, and is known by its boot id. Before the first
    read from a process, the two workers are paired: NIXL connects, and the bandwidth is measured.
    """

    def __init__(self, address: str, reader: PoolReader, timeout: float, cluster: Cluster) -> None:
        self._address = address
        self._reader = reader
        self._timeout = timeout
        self._metadata = cluster.metadata
        self._channel = cluster.channel(address)
        self._stub = rpc.PrefillServiceStub(self._channel)
        self._paired_pool: pb.Pool | None = None
        self._pairing_lock = asyncio.Lock()

    @asynccontextmanager
    async def lease(self, opening: pb.Open) -> AsyncIterator[Lease]:
        """Open a lease, and pair with the peer if need be. The lease ends with the block."""
        known_pool = self._paired_pool
        call = self._stub.Prefill(metadata=self._metadata)
        opening.known_boot_id = known_pool.boot_id if known_pool else ""
        try:
            lease = Lease(call, self._timeout)
            response = await lease.send(pb.PrefillRequest(open=opening))
            if known_pool and not response.HasField("pool"):
                lease.pool = known_pool
            else:
                lease.pool = response.pool
            pairing = asyncio.create_task(self._pair(lease.pool))
            done, _ = await asyncio.wait([pairing], timeout=self._timeout + _MEASURE_SECONDS)
            if not done:
                raise TransferError(f"it could not be paired in {self._timeout:g} s")
            if error := pairing.result():
                raise error
            yield lease
        finally:
            call.cancel()

    async def close(self) -> None:
        """Close the gRPC channel and the NIXL connection."""
        await self._channel.close()
        if self._paired_pool:
            await self._reader.disconnect(self._paired_pool)

    def unpair(self, pool: pb.Pool) -> None:
        """Make the next lease reconnect over NIXL, which may drop a peer after a failed read."""
        if self._paired_pool == pool:
            self._paired_pool = None

    async def _pair(self, pool: pb.Pool) -> TransferError | None:
        """Connect to a peer's pool over NIXL, in place of any earlier process at this address.

        An error is returned and not raised, because this task may outlive a caller that timed out.
        """
        async with self._pairing_lock:
            if self._paired_pool == pool:
                return None
            if self._paired_pool:
                await self._reader.disconnect(self._paired_pool)
                self._paired_pool = None
            try:
                await self._reader.connect(pool)
            except TransferError as error:
                return error
            self._paired_pool = pool
            # A read cannot be cancelled, so the task is kept and left to end in its own time.
            self._measuring = asyncio.create_task(self._measure(pool))
            await asyncio.wait([self._measuring], timeout=_MEASURE_SECONDS)
        return None

    async def _measure(self, pool: pb.Pool) -> None:
        with suppress(TransferError):  # The first fill will meet the same fault, and report it.
            bytes_per_second = await self._reader.measure(pool)
            _log_bandwidth(self._address, bytes_per_second, on_gpu=pool.shards[0].HasField("gpu"))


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
    slow = _SLOW_GPU_BYTES_PER_SECOND if on_gpu else _SLOW_HOST_BYTES_PER_SECOND
    if bytes_per_second >= slow:
        logger.info(message)
    else:
        logger.warning("%s, which is slow: UCX may be using TCP (see UCX_PROTO_INFO=y)", message)
