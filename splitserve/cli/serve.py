"""`splitserve serve`: a gateway and its workers, as processes of this machine."""

import argparse
import json
import os
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from splitserve.cli import settings
from splitserve.cli.preflight import check_doors
from splitserve.cli.supervisor import Child, supervise
from splitserve.config import GatewayConfig, WorkerConfig
from splitserve.pretrained import checkpoint
from splitserve.rpc import network
from splitserve.system import cores
from splitserve.system.host import core_count, gpu_count

_WORKER_HOST = "127.0.0.1"


def serve(args: argparse.Namespace) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    gateway = settings.gateway_config(args)
    roles = (["prefill"] * args.prefill + ["decode"] * args.decode) * args.dp_size
    configs = [settings.worker_config(args, role) for role in roles]
    with ExitStack() as held:
        if not args.node_rank:
            check_doors(gateway)
            port = _reserve(held, args.host, gateway.port, "--port")
            grpc_port = _reserve(held, args.host, gateway.grpc_port, "--grpc-port")
        model = str(checkpoint.fetch(args.model, weights=args.load_format != "dummy"))
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # The download has been shown.
        placed = _placed([replace(config, model=model) for config in configs], args, held)
        workers = [Child(role, own, {own.port}) for role, own in zip(roles, placed, strict=True)]
        if args.node_rank:  # The gateway, and each worker's first rank, are on the first machine.
            supervise(workers, lambda: print(f"node {args.node_rank} is ready", flush=True))
            return

        def addresses(role: str) -> tuple[str, ...]:
            own = (worker.config for worker in workers if worker.role == role)
            return tuple(network.address(network.reachable(w.host), w.port) for w in own)

        gateway = replace(
            gateway,
            model=model,
            served_model_name=args.served_model_name or args.model,
            port=port,
            grpc_port=grpc_port,
            prefill_workers=addresses("prefill"),
            decode_workers=addresses("decode"),
        )
        front = Child("gateway", gateway, {port, grpc_port}, ("--wait-for-workers",))
        supervise([front, *workers], on_ready=lambda: print(_greeting(gateway), flush=True))


def _placed(
    configs: list[WorkerConfig], args: argparse.Namespace, held: ExitStack
) -> Iterator[WorkerConfig]:
    """Each worker's settings, with its ports and its share of the machine."""
    core_total, gpus = core_count(), _gpus(configs)
    table = f"/proc/{os.getpid()}/fd/{held.enter_context(cores.new_table(core_total)).fileno()}"
    users = Counter(gpu for own in gpus for gpu in own)
    for index, owned in enumerate(cores.share_out(core_total, len(configs))):
        config = configs[index]
        host = _WORKER_HOST if config.nnodes == 1 else args.host
        config = replace(
            config,
            host=host,
            port=_reserve(held, host, 0, "--port"),
            probe_port=None,
            base_gpu_id=gpus[index].start,
            memory_share=args.memory_share or 1 / max(map(users.__getitem__, gpus[index])),
        )
        if config.dist_init_addr:
            leader, first_port = network.parse_address(config.dist_init_addr)
            config = replace(config, dist_init_addr=network.address(leader, first_port + index))
        if not config.threads:
            config = replace(config, threads=len(owned), shared_cores=f"{owned.start}:{table}")
        yield config


def _gpus(configs: list[WorkerConfig]) -> list[range]:
    """Workers take the GPUs in turn, and share those that come round again. A CPU counts as one."""
    if configs[0].device != "cuda":
        return [range(1)] * len(configs)
    places, first, at = [], configs[0].base_gpu_id, configs[0].base_gpu_id
    for count in (config.ranks // config.nnodes for config in configs):
        at = at if at + count <= gpu_count() else first
        places.append(range(at, at := at + count))
    return places


def _reserve(held: ExitStack, host: str, port: int, flag: str) -> int:
    """A port is held to the end, so that a restarted process finds it free."""
    return int(held.enter_context(network.bind(host, port, flag)).getsockname()[1])


def _greeting(config: GatewayConfig) -> str:
    host, model = network.reachable(config.host), config.served_model_name
    url = f"{'https' if config.ssl_certfile else 'http'}://{network.address(host, config.port)}"
    route = "chat/completions"
    prompt: dict[str, object] = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    if config.load_format == "dummy":
        route, prompt = "completions", {"prompt": [1, 2, 3]}  # There may be no tokenizer.
    body = shlex.quote(json.dumps({"model": model, **prompt, "max_tokens": 64}))
    grpc_address = network.address(host, config.grpc_port)
    key = ' -H "Authorization: Bearer $SPLITSERVE_API_KEY"' if config.api_key else ""
    return (
        f"\nsplitserve is ready: HTTP on {url}, gRPC on {grpc_address}. Try:\n\n"
        f"curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {body}\n"
    )
