"""Reads one rank's shard of a peer's pages over NIXL.

NIXL cannot cancel a read or cut it off from memory: once posted, a read may write its pages until
its handle reports an end. So `read` returns, or raises, only once that has happened.
"""

import asyncio
import contextlib
import os
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from splitserve.errors import SplitserveError, StartupError, first_line
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer import net_device, shard_map
from splitserve.transfer.shard_map import ShardRead

# A read is polled for its end, with pauses that grow from the first to the longest.
_FIRST_POLL_SECONDS = 0.001
_MAX_POLL_SECONDS = 0.1
_POLL_GROWTH = 1.2
_PROGRESS_DELAY_MICROSECONDS = 100_000
_SCRATCH_BYTES = 32 << 20


class TransferError(SplitserveError):
    """Pages could not be fetched from a peer."""

    grpc_status = "ABORTED"


class _Connection(NamedTuple):
    """What this rank knows of a peer whose metadata NIXL has loaded."""

    shard_reads: list[ShardRead]
    num_pages: int  # in the peer's pool


class NixlAgent:
    """One rank's NIXL endpoint. It exposes the rank's pool to peers, and reads from theirs.

    `first_head` and `first_layer` say which part of the model the pool holds. `shard` is all that
    a peer needs in order to read it.
    """

    def __init__(
        self,
        pool: torch.Tensor,
        host: str,
        interface: str | None,
        first_head: int,
        first_layer: int,
    ) -> None:
        # UCX reads this variable once, so it is set before NIXL is imported.
        os.environ["UCX_NET_DEVICES"] = net_device.choose(host, interface)
        from nixl import _bindings as nixl

        self._nixl = nixl
        self._pool = pool
        self._unit_bytes = pool[0, 0, 0].nbytes  # one KV head at one layer, in one page
        self._connections: dict[str, _Connection] = {}  # by the peer's boot id
        # Between local processes a read is a blocking copy, so NIXL has a thread of its own.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="nixl")
        # Bandwidth is measured by reading into this, so no page is at stake if that read stalls.
        num_scratch_pages = max(1, _SCRATCH_BYTES // pool[0].nbytes)
        self._scratch = torch.zeros_like(pool[:num_scratch_pages])
        if pool.is_cuda:  # UCX uses the calling thread's CUDA context.
            torch.cuda.set_device(pool.device)
            self._thread.submit(torch.cuda.set_device, pool.device).result()
            torch.cuda.synchronize()
        agent_name = uuid.uuid4().hex  # Rank 0's is also the worker's boot id.
        self._agent = self._start_agent(agent_name)
        self.shard = pb.Shard(
            agent_name=agent_name,
            agent_metadata=self._agent.getLocalMD(),
            address=pool.data_ptr(),
            gpu=pool.device.index,
            first_head=first_head,
            heads=pool.shape[1],
            first_layer=first_layer,
            layers=pool.shape[2],
        )

    async def connect(self, peer: pb.Pool, rank: int) -> None:
        """Load the NIXL metadata of each rank of a peer that this rank will read from.

        `rank` is this rank's number, which decides among peer ranks that hold the same heads.
        """
        shard_reads = shard_map.shard_reads(self.shard, peer.shards, rank)
        for remote, _ in shard_reads:
            await self._call(self._agent.loadRemoteMD, remote.agent_metadata)
        self._connections[peer.boot_id] = _Connection(shard_reads, peer.pages)

    async def disconnect(self, boot_id: str) -> None:
        """Forget a peer, if it is connected."""
        connection = self._connections.pop(boot_id, None)
        if connection is None:
            return
        for remote, _ in connection.shard_reads:
            with contextlib.suppress(TransferError):  # NIXL drops a dead peer by itself.
                await self._call(self._agent.invalidateRemoteMD, remote.agent_name)

    async def read(
        self, boot_id: str, remote_pages: Sequence[int], local_pages: Sequence[int]
    ) -> int:
        """Copy this rank's shard of a peer's pages into the local pool. Return the bytes read."""
        return await self._read_into(
            self._pool, boot_id, remote_pages=remote_pages, local_pages=local_pages
        )

    async def measure(self, boot_id: str) -> float:
        """Time a read from a peer, and return its bytes per second."""
        pages = range(min(len(self._scratch), self._connection(boot_id).num_pages))
        for _ in range(2):  # The first read sets up the connection, so only the second counts.
            started = time.perf_counter()
            num_bytes = await self._read_into(
                self._scratch, boot_id, remote_pages=pages, local_pages=pages
            )
        return num_bytes / (time.perf_counter() - started)

    def _start_agent(self, name: str) -> Any:
        """Create the NIXL agent, and register the pool and the scratch pages with it."""
        nixl = self._nixl
        # The bindings are called directly because nixl's Python wrapper sets `pthrDelay` to 0,
        # which makes its progress thread spin a core.
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_DELAY_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        try:
            agent = nixl.nixlAgent(name, config)
            backend = agent.createBackend("UCX", {})
            for memory in (self._pool, self._scratch):
                # A region is an address, a length, a device and optional metadata.
                region = memory.data_ptr(), memory.nbytes, memory.device.index or 0, ""
                regions = nixl.nixlRegDList(self._memory_type(memory.is_cuda), [region])
                agent.registerMem(regions, [backend])
        except Exception as error:  # NIXL's errors share no base class.
            raise StartupError(f"NIXL cannot start: {first_line(error)}") from error
        return agent

    def _connection(self, boot_id: str) -> _Connection:
        if boot_id not in self._connections:
            raise TransferError("it has been replaced")
        return self._connections[boot_id]

    async def _read_into(
        self,
        target: torch.Tensor,
        boot_id: str,
        remote_pages: Sequence[int],
        local_pages: Sequence[int],
    ) -> int:
        """Read pages into `target` from all the needed ranks of a peer at once.

        Return the number of bytes. An error is raised only when every read has ended.
        """
        local = pb.Shard()
        local.CopyFrom(self.shard)
        local.address = target.data_ptr()
        reads = []
        for remote, runs in self._connection(boot_id).shard_reads:
            local_starts, remote_starts, lengths = np.array(runs).T
            destination = self._descriptors(local, local_pages, local_starts, lengths)
            source = self._descriptors(remote, remote_pages, remote_starts, lengths)
            reads.append(self._read_from_rank(remote.agent_name, destination, source))
        for error in await asyncio.gather(*reads, return_exceptions=True):
            if error:
                raise error
        return len(local_pages) * target[0].nbytes

    async def _read_from_rank(self, agent_name: str, destination: Any, source: Any) -> None:
        """Post one NIXL read, and poll it until it ends."""
        handle = await self._call(
            self._agent.createXferReq, self._nixl.NIXL_READ, destination, source, agent_name
        )
        try:
            status = await self._call(self._agent.postXferReq, handle)
            pause = _FIRST_POLL_SECONDS
            while status == self._nixl.NIXL_IN_PROG:
                await asyncio.sleep(pause)
                pause = min(pause * _POLL_GROWTH, _MAX_POLL_SECONDS)
                status = await self._call(self._agent.getXferStatus, handle)
        finally:
            with contextlib.suppress(TransferError):
                await self._call(self._agent.releaseXferReq, handle)
        if status != self._nixl.NIXL_SUCCESS:
            raise TransferError(f"NIXL reports {status}")

    def _descriptors(
        self, shard: pb.Shard, pages: Sequence[int], starts: np.ndarray, lengths: np.ndarray
    ) -> Any:
        """Return NIXL's list of (address, bytes, device), with an entry for each run of each page.

        A run is a contiguous stretch of a page (`shard_map.Run`). `starts` and `lengths` describe
        the runs, in units of one KV head at one layer.
        """
        page_starts = np.array(pages, np.int64) * shard.heads * shard.layers
        run_starts = page_starts[:, None] + starts
        entries = np.empty((*run_starts.shape, 3), np.uint64)
        entries[..., 0] = shard.address + run_starts * self._unit_bytes
        entries[..., 1] = lengths * self._unit_bytes
        entries[..., 2] = shard.gpu
        memory_type = self._memory_type(shard.HasField("gpu"))
        return self._nixl.nixlXferDList(memory_type, entries.reshape(-1, 3))

    def _memory_type(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG

    async def _call(self, function: Callable[..., Any], *args: object) -> Any:
        """Run a NIXL function on NIXL's thread, and raise any error as a `TransferError`."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
        except Exception as error:  # NIXL's errors share no base class.
            raise TransferError(f"NIXL reports {first_line(error)}") from error
