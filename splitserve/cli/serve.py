"""`splitserve serve`: a gateway and its workers, as processes of this machine."""

import argparse
import json
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from splitserve import checkpoint, cores, network
from splitserve.cli import settings
from splitserve.cli.doors import check_doors
from splitserve.cli.supervisor import Child, supervise
from splitserve.config import GatewayConfig, WorkerConfig
from splitserve.host import core_count, gpu_count

_WORKER_HOST = "127.0.0.1"


def serve(args: argparse.Namespace) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    gateway = settings.gateway_config(args)
    check_doors(gateway)
    with ExitStack() as held:
        port = _reserve(held, args.host, gateway.port, "--port")
        grpc_port = _reserve(held, args.host, gateway.grpc_port, "--grpc-port")
        model = str(checkpoint.fetch(args.model, weights=args.load_format != "dummy"))
        workers = list(_workers(args, model, held))

        def addresses(role: str) -> tuple[str, ...]:
            return tuple(network.address(w.host, w.port) for own, w in workers if own == role)

        gateway = replace(
            gateway,
            model=model,
            served_model_name=args.served_model_name or args.model,
            port=port,
            grpc_port=grpc_port,
            prefill_workers=addresses("prefill"),
            decode_workers=addresses("decode"),
        )
        children = [Child("gateway", gateway, {port, grpc_port}, ("--wait-for-workers",))]
        children += [Child(role, config, {config.port}) for role, config in workers]
        supervise(children, on_ready=lambda: print(_greeting(gateway), flush=True))


def _workers(
    args: argparse.Namespace, model: str, held: ExitStack
) -> Iterator[tuple[str, WorkerConfig]]:
    """Each worker's role and settings, with its port and its share of the machine."""
    roles, core_total = ["prefill"] * args.prefill + ["decode"] * args.decode, core_count()
    table = f"/proc/{os.getpid()}/fd/{held.enter_context(cores.new_table(core_total)).fileno()}"
    common = replace(settings.worker_config(args), model=model, host=_WORKER_HOST, probe_port=None)
    # Workers take the GPUs in turn, and those on the same device share its memory.
    gpus = range(common.base_gpu_id, gpu_count()) if common.device == "cuda" else range(1)
    places = [gpus[index % len(gpus)] for index in range(len(roles))]
    for role, gpu, owned in zip(
        roles, places, cores.share_out(core_total, len(roles)), strict=True
    ):
        port, share = _reserve(held, _WORKER_HOST, 0, "--port"), 1 / places.count(gpu)
        config = replace(
            common, port=port, base_gpu_id=gpu, memory_share=args.memory_share or share
        )
        if not config.threads:
            config = replace(config, threads=len(owned), shared_cores=f"{owned.start}:{table}")
        yield role, config


def _reserve(held: ExitStack, host: str, port: int, flag: str) -> int:
    """A port is held to the end, so that a restarted process finds it free."""
    return int(held.enter_context(network.bind(host, port, flag)).getsockname()[1])


def _greeting(config: GatewayConfig) -> str:
    host, model = network.reachable(config.host), config.served_model_name
    url = f"{'https' if config.ssl_certfile else 'http'}://{network.address(host, config.port)}"
    prompt: dict[str, object]
    route, prompt = (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    )
    if config.load_format == "dummy":
        route, prompt = "completions", {"prompt": [1, 2, 3]}  # There may be no tokenizer.
    body = shlex.quote(json.dumps({"model": model, **prompt, "max_tokens": 64}))
    grpc_address = network.address(host, config.grpc_port)
    key = ' -H "Authorization: Bearer $SPLITSERVE_API_KEY"' if config.api_key else ""
    return (
        f"\nsplitserve is ready: HTTP on {url}, gRPC on {grpc_address}. Try:\n\n"
        f"curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {body}\n"
    )
