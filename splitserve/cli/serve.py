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
from splitserve.cli import flags
from splitserve.cli.supervisor import Child, supervise
from splitserve.config import WorkerConfig
from splitserve.errors import StartupError
from splitserve.host import core_count, gpu_count

_WORKER_HOST = "127.0.0.1"


def serve(args: argparse.Namespace) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    if args.port and args.port == flags.grpc_port(args):
        raise StartupError("--port and --grpc-port must differ")
    with ExitStack() as held:
        port = _reserve(held, args.host, args.port, "--port")
        grpc_port = _reserve(held, args.host, flags.grpc_port(args), "--grpc-port")
        model = str(checkpoint.fetch(args.model, weights=args.load_format != "dummy"))
        name = args.served_model_name or args.model
        gateway_flags = [f"--model={model}", f"--served-model-name={name}", f"--host={args.host}"]
        gateway_flags += [f"--port={port}", f"--grpc-port={grpc_port}"]
        gateway_flags += [f"--load-format={args.load_format}"]
        gateway_flags += [f"--grammar-backend={args.grammar_backend}"]
        gateway_flags += [f"--chat-template={args.chat_template}"] if args.chat_template else []
        children = [Child("gateway", gateway_flags, {port, grpc_port}, ("--wait-for-workers",))]
        for role, config in _workers(args, model, held):
            children.append(Child(role, flags.worker_flags(config), {config.port}))
            gateway_flags.append(f"--{role}-workers={network.address(config.host, config.port)}")
        greeting = _greeting(args, name, network.reachable(args.host), port, grpc_port)
        supervise(children, on_ready=lambda: print(greeting, flush=True))


def _workers(
    args: argparse.Namespace, model: str, held: ExitStack
) -> Iterator[tuple[str, WorkerConfig]]:
    """Each worker's role and settings, with its port and its share of the machine."""
    roles, core_total = ["prefill"] * args.prefill + ["decode"] * args.decode, core_count()
    table = f"/proc/{os.getpid()}/fd/{held.enter_context(cores.new_table(core_total)).fileno()}"
    common = replace(flags.worker_config(args), model=model, host=_WORKER_HOST)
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


def _greeting(args: argparse.Namespace, model: str, host: str, port: int, grpc_port: int) -> str:
    url = f"http://{network.address(host, port)}"
    prompt: dict[str, object]
    route, prompt = (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    )
    if args.load_format == "dummy":
        route, prompt = "completions", {"prompt": [1, 2, 3]}  # There may be no tokenizer.
    body = shlex.quote(json.dumps({"model": model, **prompt, "max_tokens": 64}))
    grpc_address = network.address(host, grpc_port)
    return (
        f"\nsplitserve is ready: HTTP on {url}, gRPC on {grpc_address}. Try:\n\n"
        f"curl {url}/v1/{route} -H 'Content-Type: application/json' -d {body}\n"
    )
