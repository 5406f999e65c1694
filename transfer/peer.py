"""A worker that pages can be pulled from, and one lease on its pages."""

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

logger = logging.getLogger(__name__)
_MEASURE_SECONDS = 1.0
# Bytes per second. PCIe gives GPUs more than this, and TCP less.
_SLOW_GPU_LINK, _SLOW_HOST_LINK = 5e9, 1e8


class DeclinedError(TransferError):
    """The peer is well, but is draining or no longer has the pages."""


class Lease:
    """One Prefill stream. A deadline on each answer measures the peer's silence."""

    def __init__(self, call: Any, timeout: float) -> None:
        self._call, self._timeout = call, timeout
        self.pool: pb.Pool

    async def ask(self, **action: Any) -> pb.PrefillResponse:
        try:
            async with asyncio.timeout(self._timeout):
                with suppress(asyncio.InvalidStateError):  # It has ended, and reading tells why.
                    await self._call.write(pb.PrefillRequest(**action))
                response: pb.PrefillResponse = await self._call.read()
        except grpc.aio.AioRpcError as error:
            reason = error.details() or error.code().name
            declined = error.code() is grpc.StatusCode.NOT_FOUND or reason.endswith("is draining")
            raise (DeclinedError if declined else TransferError)(reason) from error
        except TimeoutError as error:
            raise TransferError(f"it was silent for {self._timeout:g} s") from error
        if not isinstance(response, pb.PrefillResponse):
            raise TransferError("it ended the lease")
        return response


class Peer:
    """An address. The process behind it is known by its boot id, and may be replaced."""

    def __init__(self, address: str, pools: PoolReader, timeout: float, cluster: Cluster) -> None:
        self._pools, self._timeout, self._metadata = pools, timeout, cluster.metadata
        self._channel = cluster.channel(address)
        self._stub = rpc.PrefillServiceStub(self._channel)
        self._pool: pb.Pool | None = None
        self._address = address
        self._pairing = asyncio.Lock()

    @asynccontextmanager
    async def lease(self, order: pb.Open) -> AsyncIterator[Lease]:
        known, call = self._pool, self._stub.Prefill(metadata=self._metadata)
        order.known_boot_id = known.boot_id if known else ""
        try:
            lease = Lease(call, self._timeout)
            first = await lease.ask(open=order)
            lease.pool = known if known and not first.HasField("pool") else first.pool
            pairing = asyncio.create_task(self._pair(lease.pool))
            if not (await asyncio.wait([pairing], timeout=self._timeout + _MEASURE_SECONDS))[0]:
                raise TransferError(f"it could not be paired in {self._timeout:g} s")
            if failure := pairing.result():
                raise failure
            yield lease
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()
        if self._pool:
            await self._pools.disconnect(self._pool)

    def unpair(self, pool: pb.Pool) -> None:
        """After a failed read NIXL may have dropped the peer, so the next lease pairs anew."""
        if self._pool == pool:
            self._pool = None

    async def _pair(self, pool: pb.Pool) -> TransferError | None:
        """It goes on after its caller has given up, so it returns its error."""
        async with self._pairing:
            if self._pool != pool:
                if self._pool:
                    await self._pools.disconnect(self._pool)
                    self._pool = None
                try:
                    await self._pools.connect(pool)
                except TransferError as error:
                    return error
                self._pool = pool
                # Kept, and never cancelled: if the read stalls, it ends when it ends.
                self._measuring = asyncio.create_task(self._measure(pool))
                await asyncio.wait([self._measuring], timeout=_MEASURE_SECONDS)
        return None

    async def _measure(self, pool: pb.Pool) -> None:
        with suppress(TransferError):  # The first fill will meet the same fault, and report it.
            report_bandwidth(
                self._address, await self._pools.measure(pool), pool.shards[0].HasField("gpu")
            )


def report_bandwidth(address: str, bytes_per_second: float, on_gpu: bool) -> None:
    figure = f"pages move from {address} at {bytes_per_second / 1e9:.2f} GB/s"
    if bytes_per_second >= (_SLOW_GPU_LINK if on_gpu else _SLOW_HOST_LINK):
        logger.info(figure)
    else:
        logger.warning("%s, which is slow: UCX may be using TCP (see UCX_PROTO_INFO=y)", figure)
