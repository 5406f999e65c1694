"""The command line's flags. Where SGLang has a flag for the same thing, its spelling works."""

import argparse
from pathlib import Path
from typing import NoReturn

from splitserve.cli.flags import bench as bench_flags
from splitserve.cli.flags import timeouts as fleet_flags
from splitserve.cli.flags import parallel as scale_flags
from splitserve.cli.flags import speculation as speed_flags
from splitserve.cli.flags.values import COUNT, PORT, address, number
from splitserve.config import WorkerConfig
from splitserve.errors import StartupError
from splitserve.version import VERSION

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_WORKER_PORTS = {"prefill": 30010, "decode": 30020}
_TYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message} (see {self.prog} --help)")


def parse() -> argparse.Namespace:
    parser = build_parser()
    args, unknown = parser.parse_known_args()
    args.serve_flags = unknown
    if args.serve_flags and args.command != "batch":
        parser.error(f"unrecognized arguments: {' '.join(args.serve_flags)}")
    return args


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="splitserve", description="An LLM server that splits prefill from decode."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a flag is added.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    serve = command("serve", "run a gateway and its workers on this machine")
    _add_gateway_flags(serve)
    serve.add_argument(
        "--prefill",
        type=number(int, 0),
        default=1,
        metavar="N",
        help="prefill workers; 0 is colocated (default: 1)",
    )
    serve.add_argument(
        "--decode", type=COUNT, default=1, metavar="N", help="decode workers (default: 1)"
    )
    _add_worker_flags(serve)
    scale_flags.add_for_serve(serve)

    gateway = command("gateway", "run a gateway in front of workers that run elsewhere")
    _add_gateway_flags(gateway)
    for role in _WORKER_PORTS:
        gateway.add_argument(
            f"--{role}-workers",
            nargs="+",
            action="extend",
            default=[],
            type=address,
            required=role == "decode",
            metavar="HOST:PORT",
            help="a name stands for all its addresses, as they change",
        )
    gateway.add_argument(
        "--wait-for-workers",
        action="store_true",
        help="open the ports only once every worker is ready",
    )

    for role, port in _WORKER_PORTS.items():
        worker = command(role, f"run one {role} worker")
        _add_model_flag(worker)
        _add_address_flags(worker, port)
        fleet_flags.add_for_every_role(worker)
        _add_worker_flags(worker)

    chat = command("chat", "talk to a running server in the terminal")
    _add_front_door_flags(chat)
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    chat.add_argument("--temperature", type=float)
    chat.add_argument("--max-tokens", type=COUNT, metavar="N")
    fleet_flags.add_for_client(chat)

    top = command("top", "watch a running server's workers")
    _add_address_flags(top, 30000)
    top.add_argument("--interval", type=number(float, 0.1, 3600), default=1.0, metavar="SECONDS")
    top.add_argument("--admin-api-key", metavar="KEY", help="default: SPLITSERVE_ADMIN_API_KEY")
    fleet_flags.add_for_client(top)

    batch = command("batch", "run a file in OpenAI's batch format; other flags go to serve")
    batch.add_argument("input", type=Path)
    batch.add_argument("output", type=Path, help="if it exists, the batch resumes")
    batch.add_argument("--model", "--model-path", help="default: that of the first request")
    batch.add_argument("--url", help="use this running server instead of starting one")
    batch.add_argument("--concurrency", type=COUNT, default=256, metavar="N", help="default: 256")
    fleet_flags.add_for_client(batch)

    bench_flags.add_flags(command("bench", "measure OpenAI-compatible servers side by side"))
    return parser


def _add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        "--model-path",
        default=DEFAULT_MODEL,
        metavar="NAME_OR_FOLDER",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--load-format",
        choices=("auto", "dummy"),
        default="auto",
        help="dummy makes random weights, and needs only config.json",
    )


def _add_address_flags(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=PORT, default=port, help="default: %(default)s")


def _add_front_door_flags(parser: argparse.ArgumentParser) -> None:
    _add_address_flags(parser, 30000)
    parser.add_argument("--grpc-port", type=PORT, metavar="PORT", help="default: --port plus 1")


def _add_gateway_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flag(parser)
    _add_front_door_flags(parser)
    parser.add_argument("--served-model-name", metavar="NAME", help="default: --model")
    parser.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja template to use instead of the model's"
    )
    parser.add_argument(
        "--grammar-backend",
        choices=("auto", "xgrammar", "llguidance"),
        default="auto",
        help="auto takes xgrammar, and llguidance for what xgrammar would not enforce",
    )
    fleet_flags.add_for_gateway(parser)
    fleet_flags.add_for_every_role(parser)


def _add_worker_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("each worker").add_argument
    add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    add("--base-gpu-id", type=number(int, 0), metavar="N", help="the first GPU to use")
    add(
        "--attention-backend",
        choices=("flashinfer", "triton"),
        help="default: FlashInfer on a GPU, where it can be used",
    )
    add(
        "--deterministic",
        "--enable-deterministic-inference",
        action="store_true",
        help="on a GPU, give up some speed so that no batch or cache hit changes a bit",
    )
    add("--disable-cuda-graph", action="store_true")
    counts = {
        "context-length": "the most tokens of a prompt and its completion (default: the model's)",
        "max-total-tokens": "the size of the KV pool (default: 65536, or the context if longer)",
        "max-running-requests": f"default: {WorkerConfig.max_running_requests}",
        "page-size": f"tokens in a KV page (default: {WorkerConfig.page_size})",
        "threads": "default: its share of the cores, and others' while they are idle",
    }
    for name, summary in counts.items():
        add(f"--{name}", type=COUNT, metavar="N", help=summary)
    add(
        "--chunked-prefill-size",
        type=lambda text: -1 if text == "-1" else COUNT(text),
        metavar="N",
        help=f"prompt tokens in a step, or -1 (default: {WorkerConfig.chunked_prefill_size})",
    )
    fractions = {
        "mem-fraction-static": "fill this part of the worker's memory with weights and the pool",
        "memory-share": "the worker's part of the machine's memory (default: an equal share)",
    }
    for name, summary in fractions.items():
        add(f"--{name}", type=number(float, 0.0001, 1), metavar="FRACTION", help=summary)
    types = {
        "dtype": "of the weights; auto keeps the checkpoint's",
        "kv-cache-dtype": "auto is float16 on a CPU, and --dtype on a GPU",
    }
    choices = "auto", "bfloat16", "float16", "float32"
    for name, summary in types.items():
        add(
            f"--{name}",
            type=lambda text: _TYPE_ALIASES.get(text, text),
            choices=choices if name == "dtype" else (*choices, "fp8_e4m3"),
            help=summary,
        )
    add(
        "--schedule-policy",
        choices=("lpm", "fcfs"),
        help="longest prefix first (prefill's default), or arrival order (decode's)",
    )
    add(
        "--enable-radix-cache",
        dest="radix_cache",
        action="store_true",
        default=None,
        help="the default",
    )
    add(
        "--disable-radix-cache",
        dest="radix_cache",
        action="store_false",
        default=None,
        help="reuse no prefix",
    )
    add("--shared-cores", help=argparse.SUPPRESS)
    add("--poison-freed-pages", action="store_true", help="fill freed pages with NaN, to test")
    speed_flags.add_for_worker(parser)
    scale_flags.add_for_worker(parser)
    fleet_flags.add_for_worker(parser)
