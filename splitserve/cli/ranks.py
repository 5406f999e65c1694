"""Starts the other ranks that a worker has on this machine, and dies with any of them."""

import os
import threading
from dataclasses import replace

from splitserve.cli.supervisor import Child, Process
from splitserve.config import WorkerConfig
from splitserve.rpc import network
from splitserve.system import child_process, cores
from splitserve.system.host import core_count


def start_ranks(role: str, config: WorkerConfig) -> WorkerConfig:
    """Returns the settings of this process, which is the machine's first rank."""
    if config.ranks == 1 or config.rank:
        return config
    count = config.ranks // config.nnodes
    if not config.dist_init_addr:
        # The port stays reserved for as long as this descriptor, which is never closed.
        reservation = network.bind("127.0.0.1", 0, "--dist-init-addr")
        config = replace(config, dist_init_addr=network.address(*reservation.getsockname()))
        reservation.detach()
    first_core, _, table = (config.shared_cores or "0").partition(":")
    own, *others = (
        replace(
            config,
            rank=config.node_rank * count + index,
            base_gpu_id=config.base_gpu_id + index * (config.device == "cuda"),
            memory_share=config.memory_share / (1 if config.device == "cuda" else count),
            threads=len(share),
            shared_cores=f"{int(first_core) + share.start}:{table}" if table else None,
        )
        for index, share in enumerate(cores.share_out(config.threads or core_count(), count))
    )
    for other in others:
        process = Process(Child(role, replace(other, port=0, probe_port=None), set()))
        threading.Thread(target=_die_with, args=(process, other.rank), daemon=True).start()
    return own


def _die_with(process: Process, rank: int) -> None:
    """A rank that only leaves because another has gone exits with 0."""
    if process.popen.wait():
        child_process.report_failure(f"rank {rank}: {process.cause_of_death()}")
        os._exit(1)
