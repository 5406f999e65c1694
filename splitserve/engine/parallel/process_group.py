"""Communication between a worker's ranks, through torch.distributed or shared memory.

Nothing is pickled: the ranks send only numbers and JSON.
"""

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

from splitserve.common.arithmetic import ceil_div
from splitserve.config import WorkerConfig
from splitserve.engine.parallel.shared_memory import SharedMemoryGroup
from splitserve.engine.step_inputs import StepInputs
from splitserve.errors import StartupError, first_line
from splitserve.kernels.batch import Batch
from splitserve.models.shard import Shard
from splitserve.rpc import network

logger = logging.getLogger(__name__)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
# An idle rank waits for its next step for as long as it takes. The watchdog finds hangs.
_NO_TIMEOUT = timedelta(days=3650)
_ROUTE_RETRY_SECONDS = 5
_EXIT_DELAY_SECONDS = 0.5
# torch 2.13 warns if `all_gather_into_tensor` is called by that name.
_all_gather_into_tensor = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class ProcessGroup:
    """One rank's connection to the others, which carries steps and the model's activations.

    It implements the model's `Collectives` interface. After any fault the ranks are no longer
    synchronized, so the process ends: see `fatal_on_error`.
    """

    def __init__(self, config: WorkerConfig, shard: Shard, vocab_size: int) -> None:
        """Connect to the worker's other ranks, and wait until all of them have joined."""
        self.shard = shard
        self.world_size = shard.tp_size * shard.pp_size
        self._sums_in_rank_order = config.device != "cuda" or config.deterministic
        self._device = f"cuda:{config.base_gpu_id}" if config.device == "cuda" else "cpu"
        self._vocab_shard_size = ceil_div(vocab_size, shard.tp_size)
        self._unfinished_sends: deque[list[Any]] = deque()  # torch's handles, for each step

        host = _rendezvous(config, self.world_size)
        # A follower's port is reserved until its Rank service takes the port over.
        self.port_reservation = (
            network.bind(config.host, config.port, "--port") if shard.rank else None
        )
        port = self.port_reservation.getsockname()[1] if self.port_reservation else 0
        # The addresses of the Rank services, from rank 1 on.
        self.follower_addresses: list[str] = self.all_gather_json(network.address(host, port))[1:]

        # Activations use this back end. Steps and settings always go over gloo.
        self._backend = "nccl" if config.device == "cuda" else "gloo"
        with self.fatal_on_error(), _communicating():
            # Every rank must take part in making every group, even one that it is not in.
            tp_groups = []
            for first_rank in range(0, self.world_size, shard.tp_size):
                ranks = list(range(first_rank, first_rank + shard.tp_size))
                tp_groups.append(dist.new_group(ranks, timeout=_NO_TIMEOUT, backend=self._backend))
            self._tp_group = tp_groups[shard.rank // shard.tp_size]
            self._pp_group = dist.new_group(timeout=_NO_TIMEOUT, backend=self._backend)
            self._shared_memory = None
            if config.device != "cuda" and config.num_local_ranks % shard.tp_size == 0:
                first_rank = shard.rank - shard.tp_rank
                stage = range(first_rank, first_rank + shard.tp_size)
                self._shared_memory = SharedMemoryGroup(shard.rank, stage, self.all_gather_json)

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's value, in order of rank. The values travel as JSON."""
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        with self.fatal_on_error():
            max_length = torch.tensor(len(data))
            with _communicating():
                dist.all_reduce(max_length, dist.ReduceOp.MAX)
            padding = (0, int(max_length) - len(data))
            padded = torch.nn.functional.pad(data, padding, value=ord(" "))
            gathered = [torch.empty_like(padded) for _ in range(self.world_size)]
            with _communicating():
                dist.all_gather(gathered, padded)
        return [json.loads(rank_data.numpy().tobytes()) for rank_data in gathered]

    def send_step(self, program: int, inputs: StepInputs) -> None:
        """Send a step from rank 0 to the others: the lengths of its arrays, then their values.

        It does not wait for this step to be received, because a pipeline stage takes its next step
        only when it has finished the previous one.
        """
        adapter_text = " ".join(inputs.adapters).encode()
        image_rows = torch.empty(0) if inputs.image_rows is None else inputs.image_rows.cpu()
        columns = [
            *inputs.batch,
            np.frombuffer(adapter_text, np.uint8).astype(np.int32),
            image_rows.flatten().view(torch.int32).numpy(),
        ]
        lengths = torch.tensor([program, *map(len, columns)])
        values = torch.from_numpy(np.concatenate(columns))
        with _communicating():
            sends = []
            for rank in range(1, self.world_size):
                sends.append(dist.isend(lengths, rank))
                sends.append(dist.isend(values, rank))
            self._unfinished_sends.append(sends)
            while len(self._unfinished_sends) > self.shard.pp_size + 1:
                for send in self._unfinished_sends.popleft():
                    send.wait()

    def receive_step(self) -> tuple[int, StepInputs]:
        """Wait for rank 0's next step, and return its program and its inputs."""
        lengths = torch.empty(len(Batch._fields) + 3, dtype=torch.int64)
        with _communicating():
            dist.recv(lengths, src=0)
        program, *sizes = lengths.tolist()
        values = torch.empty(sum(sizes), dtype=torch.int32)
        with _communicating():
            dist.recv(values, src=0)
        *columns, adapter_column, image_column = values.split(sizes)
        return program, StepInputs(
            batch=Batch._make(column.numpy() for column in columns),
            adapters=adapter_column.numpy().astype(np.uint8).tobytes().decode().split(),
            image_rows=image_column.view(torch.float32) if len(image_column) else None,
        )

    def share_carried_tokens(self, batch: Batch, sampled: Tensor | None) -> Tensor | None:
        """Return the tokens that rank 0 sampled in the step before, if this batch carries any.

        Only rank 0 passes `sampled`. They go from device to device, so no rank waits for that step.
        A pipeline never carries a token.
        """
        if not len(batch.carried_rows):
            return None
        num_tokens = int(batch.carried_from.max()) + 1
        if sampled is None:
            sampled = torch.empty(num_tokens, dtype=torch.int32, device=self._device)
        tokens = sampled[:num_tokens].int()
        with _communicating(self._backend):
            dist.broadcast(tokens, src=0, group=self._tp_group)
        return tokens

    def all_reduce(self, partial_sum: Tensor, total: Tensor) -> None:
        """Sum a tensor over the ranks of this stage, into `total`, which may be the same tensor.

        A ring all-reduce would sum a row in an order that depends on its place in the batch, and so
        change its rounding. So, except on a GPU without `--deterministic`, the parts are gathered
        and then added in order of rank.
        """
        if not self._sums_in_rank_order and len(partial_sum):
            if total is not partial_sum:
                total.copy_(partial_sum)
            with _communicating(self._backend):
                dist.all_reduce(total, group=self._tp_group)
            return
        first, *others = self._all_gather(partial_sum)
        total.copy_(sum(others, first.float()))

    def gather(self, logits_shard: Tensor, logits: Tensor) -> None:
        """Join each rank's share of the vocabulary into `logits`, on this stage's first rank."""
        if not len(logits_shard):
            return
        shard_size = self._vocab_shard_size
        padding = (0, shard_size - logits_shard.shape[1])  # The last shard may be narrower.
        padded = torch.nn.functional.pad(logits_shard, padding).contiguous()
        is_first = self.shard.tp_rank == 0
        if self._shared_memory:
            shards = self._shared_memory.all_gather(padded)
        else:
            shards = list(padded.new_empty(self.shard.tp_size, *padded.shape)) if is_first else []
            first_rank = self.shard.rank - self.shard.tp_rank
            with _communicating(self._backend):
                dist.gather(padded, shards or None, dst=first_rank, group=self._tp_group)
        if is_first:
            for columns, shard in zip(logits.split(shard_size, dim=1), shards, strict=False):
                columns.copy_(shard[:, : columns.shape[1]])

    def send(self, hidden_states: Tensor, unused: Tensor) -> None:
        """Send hidden states to the next pipeline stage, whose ranks have lower numbers."""
        dense = hidden_states.contiguous()
        with _communicating(self._backend):
            dist.send(dense, dst=self.shard.rank - self.shard.tp_size, group=self._pp_group)

    def receive(self, unused: Tensor, hidden_states: Tensor) -> None:
        """Fill `hidden_states` with those that the previous pipeline stage sends."""
        dense = hidden_states.new_empty(hidden_states.shape)
        with _communicating(self._backend):
            dist.recv(dense, src=self.shard.rank + self.shard.tp_size, group=self._pp_group)
        hidden_states.copy_(dense)

    @contextlib.contextmanager
    def fatal_on_error(self) -> Iterator[None]:
        """End the process if the block raises anything but a `StartupError`.

        A fault of this rank is logged with its traceback, and the loss of another rank without.
        """
        try:
            yield
        except StartupError:
            raise
        except dist.DistError as error:
            self.exit_after_rank_loss(first_line(error))
        except Exception:
            logger.exception("rank %d failed", self.shard.rank)
            os._exit(1)

    def exit_after_rank_loss(self, reason: str) -> NoReturn:
        """End this process because another rank has gone. Only rank 0 exits with a failure."""
        # Whoever started the lost rank knows the cause, and gets a moment to log it first.
        time.sleep(_EXIT_DELAY_SECONDS)
        level = logging.INFO if self.shard.rank else logging.CRITICAL
        logger.log(level, "rank %d stops, as another has gone: %.200s", self.shard.rank, reason)
        os._exit(0 if self.shard.rank else 1)

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Return a tensor from each rank of this stage, in order of rank.

        The ranks communicate even if the tensor is empty, so that a step ends only when all of them
        have stored their keys and values.
        """
        if self._shared_memory:
            return self._shared_memory.all_gather(tensor)
        flat = tensor.flatten().contiguous() if len(tensor) else tensor.new_zeros(1)
        gathered = flat.new_empty(self.shard.tp_size * len(flat))
        with _communicating(self._backend):
            _all_gather_into_tensor(gathered, flat, self._tp_group)
        chunks = gathered.chunk(self.shard.tp_size)
        return [chunk[: tensor.numel()].view(tensor.shape) for chunk in chunks]


@contextlib.contextmanager
def _communicating(backend: str = "gloo") -> Iterator[None]:
    """Make a lost connection raise `DistError`. The block should only call torch.distributed.

    NCCL raises that already, but gloo raises a plain `RuntimeError`. Its subclasses, such as a
    device's errors, are left as they are, since those are faults of this rank.
    """
    try:
        yield
    except RuntimeError as error:
        if backend == "gloo" and type(error) is RuntimeError:
            raise dist.DistError(str(error)) from error
        raise


def _rendezvous(config: WorkerConfig, world_size: int) -> str:
    """Join the default process group, and return the host at which other ranks reach this one."""
    leader_host, port = network.parse_address(config.dist_init_addr or "")
    is_leader = config.rank == 0
    if config.nnodes == 1:
        local_host = network.reachable(config.host)
        listen_host = leader_host
        interface = "lo"
    else:
        local_host = _local_host_toward(leader_host, config.host)
        listen_host = local_host
        interface = network.interface_of(local_host) or "lo"
    # Neither library has any authentication, so each gets one interface and not all.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, interface)
    if config.device == "cuda":
        torch.cuda.set_device(config.base_gpu_id)

    listener = None
    if is_leader:
        listener = network.bind(listen_host, port, "--dist-init-addr")
        listener.listen()
    try:
        store = TCPStore(
            host_name=leader_host,
            port=port,
            world_size=world_size,
            is_master=is_leader,
            timeout=_RENDEZVOUS_TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )
        dist.init_process_group(
            "gloo", timeout=_NO_TIMEOUT, world_size=world_size, rank=config.rank, store=store
        )
    except (RuntimeError, OSError) as error:
        message = f"the ranks did not meet at {config.dist_init_addr}: {first_line(error)}"
        raise StartupError(message) from error
    return local_host


def _local_host_toward(leader_host: str, bound_host: str) -> str:
    """Return the address at which the other ranks can reach this machine.

    That is `bound_host`, unless it is a wildcard such as 0.0.0.0. Then it is this machine's address
    on the route to rank 0. This waits for that route, since in a cluster rank 0's name may appear
    in DNS only after this rank has started.
    """
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    while not (route_address := network.address_toward(leader_host)):
        if time.monotonic() > deadline:
            raise StartupError(f"--dist-init-addr: there is no route to {leader_host}")
        logger.warning("waiting for a route to %s", leader_host)
        time.sleep(_ROUTE_RETRY_SECONDS)
    is_wildcard = network.reachable(bound_host) != bound_host
    return route_address if is_wildcard else bound_host
