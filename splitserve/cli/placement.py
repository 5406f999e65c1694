"""Shares this machine's ports, cores, GPUs and memory among the processes of `serve`."""

import argparse
import os
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

from splitserve.config import WorkerConfig
from splitserve.rpc import network
from splitserve.system import cores
from splitserve.system.cuda import gpu_count
from splitserve.system.host import core_count

_LOOPBACK = "127.0.0.1"


def worker_host(config: WorkerConfig) -> str:
    """Return where a worker of `serve` listens: on loopback, unless it spans machines."""
    return _LOOPBACK if config.nnodes == 1 else config.host


def place_workers(
    configs: list[WorkerConfig], args: argparse.Namespace, resources: ExitStack
) -> list[WorkerConfig]:
    """Return each worker's config with its address and its share of the machine filled in.

    The workers' ports stay reserved until `resources` is closed. The shared table of who is using
    each CPU core lasts as long.
    """
    num_cores = core_count()
    core_table = resources.enter_context(cores.new_table(num_cores))
    core_table_path = f"/proc/{os.getpid()}/fd/{core_table.fileno()}"
    core_shares = cores.partition_cores(num_cores, len(configs))
    device_shares = _assign_devices(configs)
    default_memory_shares = memory_shares(configs)

    placed = []
    for index, config in enumerate(configs):
        host = worker_host(config)
        config = replace(
            config,
            host=host,
            port=reserve_port(resources, host, port=0, flag="--port"),
            probe_port=None,
            base_gpu_id=device_shares[index].start,
            memory_share=args.memory_share or default_memory_shares[index],
        )
        if config.dist_init_addr:  # Each worker's ranks meet on a port of their own.
            first_host, first_port = network.parse_address(config.dist_init_addr)
            config = replace(config, dist_init_addr=network.address(first_host, first_port + index))
        if not config.threads:
            core_share = core_shares[index]
            shared_cores = f"{core_share.start}:{core_table_path}"
            config = replace(config, threads=len(core_share), shared_cores=shared_cores)
        placed.append(config)
    return placed


def memory_shares(configs: list[WorkerConfig]) -> list[float]:
    """Return each worker's share of its devices' memory, if those on one device share equally."""
    device_shares = _assign_devices(configs)
    num_workers_by_device = Counter(device for devices in device_shares for device in devices)
    return [
        1 / max(num_workers_by_device[device] for device in devices) for devices in device_shares
    ]


def reserve_port(resources: ExitStack, host: str, *, port: int, flag: str) -> int:
    """Reserve a port, or any free one for 0, and return its number.

    It stays reserved until `resources` is closed, so a restarted process finds it free. An error
    tells the user to change `flag`.
    """
    reservation = resources.enter_context(network.bind(host, port, flag))
    return int(reservation.getsockname()[1])


def _assign_devices(configs: list[WorkerConfig]) -> list[range]:
    """Return the indices of each worker's GPUs. The CPU counts as device 0, which all share.

    Workers take the GPUs in turn, and start again from the first when too few are left.
    """
    if configs[0].device != "cuda":
        return [range(1)] * len(configs)
    first_gpu = configs[0].base_gpu_id
    next_gpu = first_gpu
    shares = []
    for config in configs:
        if next_gpu + config.num_local_ranks > gpu_count():
            next_gpu = first_gpu
        shares.append(range(next_gpu, next_gpu + config.num_local_ranks))
        next_gpu += config.num_local_ranks
    return shares
