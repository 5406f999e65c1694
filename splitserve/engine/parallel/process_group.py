"""A worker's ranks, on torch.distributed. Nothing is pickled: the ranks only send numbers."""

import contextlib
import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from splitserve.config import WorkerConfig
from splitserve.errors import StartupError, first_line
from splitserve.kernels.interface import Batch
from splitserve.models.shard import Shard
from splitserve.rpc import network

logger = logging.getLogger(__name__)
_MEETING = timedelta(minutes=30)
_NEVER = timedelta(days=3650)  # An idle rank waits for its next step. The watchdog finds hangs.
_CAUSE_SECONDS = 0.5
# torch 2.13 warns of the older name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class ProcessGroup:
    """A model's `Collectives`. After a fault the ranks are out of step, so the process ends."""

    def __init__(self, config: WorkerConfig, shard: Shard, vocabulary: int) -> None:
        self.shard, self.size = shard, shard.tp * shard.pp
        self._ordered = config.device != "cuda" or config.deterministic
        self._columns_each = -(-vocabulary // shard.tp)
        self._sending: deque[list[Any]] = deque()
        host = _meet(config, self.size)
        # Held until the rank's own service takes the port over.
        self.reservation = network.bind(config.host, config.port, "--port") if shard.rank else None
        port = self.reservation.getsockname()[1] if self.reservation else 0
        self.followers: list[str] = self.share(network.address(host, port))[1:]
        backend = "nccl" if config.device == "cuda" else "gloo"
        with self.fatal_on_error():
            stages = [list(range(at, at + shard.tp)) for at in range(0, self.size, shard.tp)]
            groups = [dist.new_group(ranks, _NEVER, backend) for ranks in stages]
            self._stage = groups[shard.rank // shard.tp]
            self._pipeline = dist.new_group(None, _NEVER, backend)

    def share(self, own: Any) -> list[Any]:
        """Every rank's value, as JSON."""
        data = torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8)
        with self.fatal_on_error():
            dist.all_reduce(longest := torch.tensor(len(data)), dist.ReduceOp.MAX)
            padded = torch.nn.functional.pad(data, (0, int(longest) - len(data)), value=ord(" "))
            dist.all_gather(every := [torch.empty_like(padded) for _ in range(self.size)], padded)
        return [json.loads(each.numpy().tobytes()) for each in every]

    def send_step(self, batch: Batch, adapters: list[str]) -> None:
        """It does not wait: a stage takes its next step only when it has finished the last."""
        columns = *batch, np.frombuffer(" ".join(adapters).encode(), np.uint8).astype(np.int32)
        lengths, numbers = torch.tensor(list(map(len, columns))), np.concatenate(columns)
        parts = lengths, torch.from_numpy(numbers)
        self._sending.append([dist.isend(p, rank) for rank in range(1, self.size) for p in parts])
        while len(self._sending) > self.shard.pp + 1:
            for sent in self._sending.popleft():
                sent.wait()

    def receive_step(self) -> tuple[Batch, list[str]]:
        dist.recv(lengths := torch.empty(len(Batch._fields) + 1, dtype=torch.int64), 0)
        dist.recv(numbers := torch.empty(int(lengths.sum()), dtype=torch.int32), 0)
        *columns, names = (each.numpy() for each in numbers.split(lengths.tolist()))
        return Batch(*columns), names.astype(np.uint8).tobytes().decode().split()

    def all_reduce(self, own: Tensor, total: Tensor) -> None:
        """A ring would sum a row in an order that depends on its place in the batch."""
        if not self._ordered and len(own):
            dist.all_reduce(total.copy_(own), group=self._stage)
            return
        first, *others = self._all(own)
        total.copy_(sum(others, first.float()))

    def gather(self, own: Tensor, whole: Tensor) -> None:
        if not len(own):
            return
        each, first = self._columns_each, self.shard.rank - self.shard.index
        padded = torch.nn.functional.pad(own, (0, each - own.shape[1])).contiguous()
        parts = None if self.shard.index else list(padded.new_empty(self.shard.tp, *padded.shape))
        dist.gather(padded, parts, first, self._stage)
        for columns, part in zip(whole.split(each, dim=1), parts or (), strict=False):
            columns.copy_(part[:, : columns.shape[1]])

    def send(self, own: Tensor, nothing: Tensor) -> None:
        dist.send(own.contiguous(), self.shard.rank - self.shard.tp, self._pipeline)

    def receive(self, nothing: Tensor, theirs: Tensor) -> None:
        dense = theirs.new_empty(theirs.shape)
        dist.recv(dense, self.shard.rank + self.shard.tp, self._pipeline)
        theirs.copy_(dense)

    @contextlib.contextmanager
    def fatal_on_error(self) -> Iterator[None]:
        try:
            yield
        except StartupError:
            raise
        except Exception as error:
            from_peer = isinstance(error, dist.DistError) or "gloo" in str(error)
            if not from_peer:
                logger.exception("rank %d failed", self.shard.rank)
                os._exit(1)
            self.leave(first_line(error))

    def leave(self, reason: str) -> NoReturn:
        """Another rank has gone. Whoever started it knows why, and gets a moment to say so."""
        time.sleep(_CAUSE_SECONDS)
        level = logging.INFO if self.shard.rank else logging.CRITICAL
        logger.log(level, "rank %d stops, as another has gone: %.200s", self.shard.rank, reason)
        os._exit(0 if self.shard.rank else 1)

    def _all(self, own: Tensor) -> list[Tensor]:
        """The ranks meet even with no rows, so a step ends only when all have stored theirs."""
        flat = own.flatten().contiguous() if len(own) else own.new_zeros(1)
        every = flat.new_empty(self.shard.tp * len(flat))
        _all_gather(every, flat, self._stage)
        return [part[: own.numel()].view(own.shape) for part in every.chunk(self.shard.tp)]


def _meet(config: WorkerConfig, size: int) -> str:
    """Returns the address at which the other ranks reach this one."""
    host, port = network.parse_address(config.dist_init_addr or "")
    own = network.reachable(config.host) if config.nnodes == 1 else _toward(host, config.host)
    # Neither library has any authentication, so each gets one interface and not all.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, (config.nnodes > 1 and network.interface_of(own)) or "lo")
    if config.device == "cuda":
        torch.cuda.set_device(config.base_gpu_id)
    listener = None
    if not config.rank:
        listener = network.bind(host if config.nnodes == 1 else own, port, "--dist-init-addr")
        listener.listen()
    try:
        store = TCPStore(
            host,
            port,
            size,
            not config.rank,
            _MEETING,
            master_listen_fd=listener.detach() if listener else None,
        )
        dist.init_process_group("gloo", None, _NEVER, size, config.rank, store)
    except (RuntimeError, OSError) as error:
        message = f"the ranks did not meet at {config.dist_init_addr}: {first_line(error)}"
        raise StartupError(message) from error
    return own


def _toward(leader: str, host: str) -> str:
    """In a cluster the leader's name may appear in DNS only after this rank has started."""
    deadline = time.monotonic() + _MEETING.total_seconds()
    while not (route := network.address_toward(leader)):
        if time.monotonic() > deadline:
            raise StartupError(f"--dist-init-addr: there is no route to {leader}")
        logger.warning("waiting for a route to %s", leader)
        time.sleep(5)
    return route if network.reachable(host) != host else host
