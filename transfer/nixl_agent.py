"""Reading a peer's pages over NIXL.

NIXL has no cancel and no fence: a read that has been posted may write its pages until its handle
reports an end. So `read` returns, or raises, only once that has happened.
"""

import asyncio
import contextlib
import os
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from splitserve.errors import SplitserveError, StartupError, first_line
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer import net_device, shard_map
from splitserve.transfer.shard_map import Run

_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.001, 0.1
_PROBE_BYTES = 32 << 20


class TransferError(SplitserveError):
    """Pages could not be had from a peer."""

    grpc_status = "ABORTED"


class NixlAgent:
    """One rank's end. `starts` are the first KV head and the first layer that its pool has."""

    def __init__(
        self, pool: torch.Tensor, host: str, asked_interface: str | None, starts: tuple[int, int]
    ) -> None:
        os.environ["UCX_NET_DEVICES"] = net_device.choose(host, asked_interface)  # It is read once.
        from nixl import _bindings as nixl

        self._nixl, self._pool = nixl, pool
        self._unit_bytes = pool[0, 0, 0].nbytes  # of one head at one layer
        self._peers: dict[str, tuple[list[tuple[pb.Shard, list[Run]]], int]] = {}  # and their pages
        # Between local processes a read is a blocking copy, so it has a thread of its own.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="nixl")
        # Somewhere to read to when measuring a link: no page is at stake if that read stalls.
        self._probe = torch.zeros_like(pool[: max(1, _PROBE_BYTES // pool[0].nbytes)])
        if pool.is_cuda:  # UCX uses the calling thread's CUDA context.
            torch.cuda.set_device(pool.device)
            self._thread.submit(torch.cuda.set_device, pool.device).result()
            torch.cuda.synchronize()
        # nixl's Python wrapper fixes the delay at 0, and its progress thread then spins a core.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        boot_id = uuid.uuid4().hex
        try:
            self._agent = nixl.nixlAgent(boot_id, config)
            backend = self._agent.createBackend("UCX", {})
            for memory in (pool, self._probe):
                region = memory.data_ptr(), memory.nbytes, memory.device.index or 0, ""
                self._agent.registerMem(
                    nixl.nixlRegDList(self._kind(memory.is_cuda), [region]), [backend]
                )
        except Exception as error:  # NIXL's errors share no base class.
            raise StartupError(f"NIXL cannot start: {first_line(error)}") from error
        self.shard = pb.Shard(
            agent_name=boot_id,
            agent_metadata=self._agent.getLocalMD(),
            address=pool.data_ptr(),
            gpu=pool.device.index,
            first_head=starts[0],
            heads=pool.shape[1],
            first_layer=starts[1],
            layers=pool.shape[2],
        )

    async def connect(self, peer: pb.Pool, turn: int) -> None:
        sources = shard_map.sources(self.shard, peer.shards, turn)
        for shard, _ in sources:
            await self._call(self._agent.loadRemoteMD, shard.agent_metadata)
        self._peers[peer.boot_id] = sources, peer.pages

    async def disconnect(self, boot_id: str) -> None:
        for shard, _ in self._peers.pop(boot_id, ([], 0))[0]:
            with contextlib.suppress(TransferError):  # NIXL drops a dead peer by itself.
                await self._call(self._agent.invalidateRemoteMD, shard.agent_name)

    async def read(self, boot_id: str, theirs: Sequence[int], ours: Sequence[int]) -> int:
        """Copy our part of these pages into our pool. Returns how many bytes that is."""
        return await self._read_all(boot_id, theirs, self._pool, ours)

    async def measure(self, boot_id: str) -> float:
        """Bytes per second from a peer. The first read sets up the connection."""
        pages = range(min(len(self._probe), self._peer(boot_id)[1]))
        for _ in range(2):
            began = time.perf_counter()
            size = await self._read_all(boot_id, pages, self._probe, pages)
        return size / (time.perf_counter() - began)

    def _peer(self, boot_id: str) -> tuple[list[tuple[pb.Shard, list[Run]]], int]:
        if boot_id not in self._peers:
            raise TransferError("it has been replaced")
        return self._peers[boot_id]

    async def _read_all(
        self, boot_id: str, theirs: Sequence[int], target: torch.Tensor, ours: Sequence[int]
    ) -> int:
        local, reads = pb.Shard(), []
        local.CopyFrom(self.shard)
        local.address = target.data_ptr()
        for shard, runs in self._peer(boot_id)[0]:
            to, start, lengths = np.array(runs).T
            sides = (
                self._descriptors(local, ours, to, lengths),
                self._descriptors(shard, theirs, start, lengths),
            )
            reads.append(self._read(shard.agent_name, *sides))
        for error in await asyncio.gather(*reads, return_exceptions=True):
            if error:
                raise error
        return len(ours) * target[0].nbytes

    async def _read(self, agent: str, *sides: Any) -> None:
        handle = await self._call(self._agent.createXferReq, self._nixl.NIXL_READ, *sides, agent)
        try:
            status, pause = await self._call(self._agent.postXferReq, handle), _FIRST_POLL_SECONDS
            while status == self._nixl.NIXL_IN_PROG:
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, _SLOWEST_POLL_SECONDS)
                status = await self._call(self._agent.getXferStatus, handle)
        finally:
            with contextlib.suppress(TransferError):
                await self._call(self._agent.releaseXferReq, handle)
        if status != self._nixl.NIXL_SUCCESS:
            raise TransferError(f"NIXL reports {status}")

    def _descriptors(
        self, shard: pb.Shard, pages: Sequence[int], starts: np.ndarray, lengths: np.ndarray
    ) -> Any:
        units = np.array(pages, np.int64)[:, None] * shard.heads * shard.layers + starts
        rows = np.empty((*units.shape, 3), np.uint64)
        rows[..., 0] = shard.address + units * self._unit_bytes
        rows[..., 1], rows[..., 2] = lengths * self._unit_bytes, shard.gpu
        return self._nixl.nixlXferDList(self._kind(shard.HasField("gpu")), rows.reshape(-1, 3))

    def _kind(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG

    async def _call(self, function: Callable[..., Any], *args: object) -> Any:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
        except Exception as error:  # NIXL's errors share no base class.
            raise TransferError(f"NIXL reports {first_line(error)}") from error
