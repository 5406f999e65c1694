"""One rank's NIXL endpoint, which exposes the rank's memory to peers and reads from theirs.

NIXL cannot cancel a read or cut it off from memory: once posted, a read may write its target until
its handle reports an end. So `read` returns, or raises, only once that has happened.
"""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from splitserve.errors import StartupError, first_line
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.errors import TransferError
from splitserve.transfer.shard_map import Spans

# A read is polled for its end, with pauses that grow from the first to the longest.
_FIRST_POLL_SECONDS = 0.001
_MAX_POLL_SECONDS = 0.1
_POLL_GROWTH = 1.2
_PROGRESS_DELAY_MICROSECONDS = 100_000
_GPU_UCX_DEFAULTS = {
    # Without NVLink, UCX would not read another process's GPU memory directly, even on one GPU.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # Its cache would keep a dead peer's whole pool allocated until this process exits.
    "UCX_CUDA_IPC_CACHE": "n",
}


class NixlAgent:
    """A NIXL agent with `memories` registered, which uses the network devices in `devices`.

    Where neither shared memory nor RDMA reaches a peer, UCX can emulate a read by asking the peer
    for the bytes. UCX 1.23 aborts that peer if it answers a reader that has just died. So such a
    read fails here, unless `emulate` is true.
    """

    def __init__(self, memories: Sequence[torch.Tensor], devices: str, *, emulate: bool) -> None:
        # UCX reads these variables once, so they are set before NIXL is imported.
        os.environ["UCX_NET_DEVICES"] = devices
        # Otherwise connecting to a peer that is cut off blocks the reads from all the others.
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")
        if memories[0].is_cuda:
            for variable, value in _GPU_UCX_DEFAULTS.items():
                os.environ.setdefault(variable, value)
        from nixl import _bindings as nixl

        self._nixl = nixl
        # Between local processes a read is a blocking copy, so NIXL has a thread of its own.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="nixl")
        if memories[0].is_cuda:  # UCX uses the calling thread's CUDA context.
            torch.cuda.set_device(memories[0].device)
            self._thread.submit(torch.cuda.set_device, memories[0].device).result()
            torch.cuda.synchronize()
        self.name = uuid.uuid4().hex
        self._agent = self._start(memories, emulate)
        self.metadata: bytes = self._agent.getLocalMD()

    async def connect(self, remote: pb.Shard) -> None:
        """Load the metadata of a peer's rank. This does not wait for the peer."""
        await self._call(self._agent.loadRemoteMD, remote.agent_metadata)

    async def disconnect(self, remote: pb.Shard) -> None:
        """Forget a peer's rank.

        No read from it may be in progress, because NIXL would report that read as ended and go on
        writing.
        """
        with contextlib.suppress(TransferError):  # NIXL drops a dead peer by itself.
            await self._call(self._agent.invalidateRemoteMD, remote.agent_name)

    async def read(self, remote: pb.Shard, target: torch.Tensor, spans: Spans) -> None:
        """Copy spans of a peer's shard into `target`, which is one of the registered memories."""
        destination = self._descriptors(
            starts=target.data_ptr() + spans.local_starts,
            lengths=spans.lengths,
            gpu=target.device.index,
        )
        source = self._descriptors(
            starts=remote.address + spans.remote_starts,
            lengths=spans.lengths,
            gpu=remote.gpu if remote.HasField("gpu") else None,
        )
        handle = await self._call(
            self._agent.createXferReq, self._nixl.NIXL_READ, destination, source, remote.agent_name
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

    def _start(self, memories: Sequence[torch.Tensor], emulate: bool) -> Any:
        """Create the agent, and register the memories with it."""
        nixl = self._nixl
        # The bindings are called directly because nixl's Python wrapper sets `pthrDelay` to 0,
        # which makes its progress thread spin a core.
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_DELAY_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        ucx_options = {} if emulate else {"engine_config": "PROTO_EMULATION_ENABLE=n"}
        try:
            agent = nixl.nixlAgent(self.name, config)
            backend = agent.createBackend("UCX", ucx_options)
            for memory in memories:
                # A region is an address, a length, a device and optional metadata.
                region = memory.data_ptr(), memory.nbytes, memory.device.index or 0, ""
                regions = nixl.nixlRegDList(self._memory_type(memory.is_cuda), [region])
                agent.registerMem(regions, [backend])
        except Exception as error:  # NIXL's errors share no base class.
            raise StartupError(f"NIXL cannot start: {first_line(error)}") from error
        return agent

    def _descriptors(self, starts: np.ndarray, lengths: np.ndarray, gpu: int | None) -> Any:
        """Return NIXL's list of (address, bytes, device). `gpu` is None for host memory."""
        entries = np.empty((len(starts), 3), np.uint64)
        entries[:, 0] = starts
        entries[:, 1] = lengths
        entries[:, 2] = gpu or 0
        return self._nixl.nixlXferDList(self._memory_type(gpu is not None), entries)

    def _memory_type(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG

    async def _call(self, function: Callable[..., Any], *args: object) -> Any:
        """Run a NIXL function on NIXL's thread, and raise any error as a `TransferError`."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
        except Exception as error:  # NIXL's errors share no base class.
            raise TransferError(f"NIXL reports {first_line(error)}") from error
