"""The commands of `splitserve`: what each is for, and which subjects' flags it takes."""

import argparse
import re
import sys
from typing import NamedTuple, NoReturn

from splitserve.cli.flags import (
    bench,
    clients,
    device,
    images,
    launch_line,
    lora,
    memory,
    model,
    observability,
    parallel,
    plan,
    quantization,
    roles,
    security,
    server,
    speculation,
    tiers,
    timeouts,
    workers,
)
from splitserve.cli.flags.help_text import HelpFormatter
from splitserve.cli.flags.server_command import DECODE, GATEWAY, PREFILL, SERVE, ServerCommand
from splitserve.errors import StartupError
from splitserve.version import VERSION


class _CommandHelp(NamedTuple):
    """What `--help` says of one command."""

    summary: str  # its line in `splitserve --help`
    description: str  # paragraphs, of which the indented ones are examples
    arguments: str = ""  # what its usage line shows besides the options


_COMMANDS = {
    "serve": _CommandHelp(
        summary="Run a whole server on this machine: a gateway and its workers.",
        description="Run a whole server on this machine. A gateway takes requests over an"
        " OpenAI-compatible HTTP API and over gRPC. Prefill workers compute the prompts, and hand"
        " their KV cache to decode workers, which generate the replies. Each of these is a process,"
        " and is restarted if it dies.\n\n"
        "No flag is required, and the most common ones come first. The common flags of vLLM and"
        " SGLang work too. Examples:\n\n"
        "  splitserve serve Qwen/Qwen3-0.6B\n"
        "  splitserve serve --model ./my-model --prefill 0 --port 8000\n"
        "  splitserve serve --prefill 2 --decode 2 --quantization int8",
        arguments="[MODEL]",
    ),
    "gateway": _CommandHelp(
        summary="Run a gateway in front of workers that run elsewhere.",
        description="Run a gateway, which takes requests over an OpenAI-compatible HTTP API and"
        " over gRPC, and routes them to workers. Start the workers with `splitserve prefill` and"
        " `splitserve decode`, before or after it. It reads the model's config and tokenizer, and"
        " no weights. Example:\n\n"
        "  splitserve gateway --workers 127.0.0.1:30010 127.0.0.1:30020",
        arguments="[MODEL] --workers HOST:PORT [HOST:PORT ...]",
    ),
    "prefill": _CommandHelp(
        summary="Run one prefill worker, which computes prompts.",
        description="Run one prefill worker, which computes the KV cache of prompts for decode"
        " workers to fetch. List its address in --workers of `splitserve gateway`. Workers"
        " cooperate only if their model, data types, quantization and page size are the same.",
        arguments="[MODEL]",
    ),
    "decode": _CommandHelp(
        summary="Run one decode worker, which generates replies.",
        description="Run one decode worker, which generates replies. It fetches each prompt's KV"
        " cache from a prefill worker, or computes it if there is none. List its address in"
        " --workers of `splitserve gateway`. Workers cooperate only if their model, data"
        " types, quantization and page size are the same.",
        arguments="[MODEL]",
    ),
    "doctor": _CommandHelp(
        summary="Check this machine before the first start.",
        description="Check this machine's devices, driver and limits, and try the attention back"
        " end and a transfer between two processes. Each problem comes with its fix, and makes the"
        " exit status 1. On a GPU this compiles FlashInfer's kernels, so that no worker has to.\n\n"
        "Give it the flags that you will give `splitserve serve`. Example:\n\n"
        "  splitserve doctor --model Qwen/Qwen3-8B --kv-cache-dtype fp8_e4m3",
        arguments="[MODEL]",
    ),
    "inspect": _CommandHelp(
        summary="Say whether a model can be served, and what it needs.",
        description="Say whether a model can be served, or else what is missing, which makes the"
        " exit status 1. It shows the model's chat format, its memory, its KV bytes a token, and"
        " the parallel sizes that fit. It downloads and reads no weights. Example:\n\n"
        "  splitserve inspect openai/gpt-oss-20b",
        arguments="MODEL",
    ),
    "chat": _CommandHelp(
        summary="Talk to a running server in the terminal.",
        description="Talk to a running server in the terminal. Enter sends what you have typed or"
        " pasted, /help lists the keys and commands, and Ctrl-D leaves. Your messages are kept for"
        " the Up key in splitserve/chat_history, in $XDG_CACHE_HOME or ~/.cache.",
    ),
    "top": _CommandHelp(
        summary="Watch a running server's latency, and the load on its workers.",
        description="Watch the load on a running server's workers, until Ctrl-C. Without a"
        " terminal, it prints one table and ends. The columns are:\n\n"
        "  run, wait   requests that are running, and that are waiting\n"
        "  busy        the share of the last five seconds that went to steps\n"
        "  lag         the seconds of prompts that it has yet to compute\n"
        "  pool        the share of the KV cache that requests are using\n"
        "  hit         the share of all prompt tokens that came from its own cache\n"
        "  in/s        prompt tokens a second, whether cached, fetched or computed\n"
        "  out/s       generated tokens a second\n"
        "  MB/s        KV cache fetched from other workers, from 100 columns on\n"
        "  preempt     requests paused for lack of KV cache, from 100 columns on",
    ),
    "batch": _CommandHelp(
        summary="Answer a file of requests in OpenAI's batch format.",
        description="Answer a file of requests in OpenAI's batch format. To resume after an"
        " interruption, run the same command again. Each line of the input is a request to"
        " /v1/chat/completions or /v1/completions, such as:\n\n"
        '  {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi"}}\n\n'
        "Without --url, it starts a private server with one decode worker. You may add"
        " flags of `splitserve serve` for that server, except --config and those for addresses,"
        " keys and TLS.",
        arguments="input output",
    ),
    "bench": _CommandHelp(
        summary="Measure OpenAI-compatible servers side by side.",
        description="Send the same requests to one or more OpenAI-compatible servers, and print"
        " their throughput and latency side by side. Example:\n\n"
        "  splitserve bench other=http://127.0.0.1:8081 ours=http://127.0.0.1:30000",
        arguments="[[NAME=]URL ...]",
    ),
    "plan": _CommandHelp(
        summary="Work out how many workers of each role some traffic needs.",
        description="Work out how many prefill and decode workers some traffic needs to meet its"
        " latency targets, and whether to split at all. It simulates fleets with the real router"
        " and scheduler, at the rates that a running server has measured. Examples:\n\n"
        "  splitserve plan --input-length 2000 --output-length 200 --rate 1\n"
        "  splitserve plan --trace requests.jsonl --first-token-ms 5000",
    ),
}
# The commands that take a launch line.
_SERVER_COMMANDS = {
    "serve": SERVE,
    "gateway": GATEWAY,
    "prefill": PREFILL,
    "decode": DECODE,
    "doctor": SERVE,
}


class _Parser(argparse.ArgumentParser):
    """A parser that raises its errors, so that they are reported like any failure to start."""

    def error(self, message: str) -> NoReturn:
        # A misplaced or misspelt flag is quoted with its value, and a URL may hold a password.
        message = re.sub(r"(?is)://.*(@|password=).*", "://...", message)
        raise StartupError(f"{message} (see {self.prog} --help)")


def parse() -> argparse.Namespace:
    """Parse this process's arguments.

    `ignored_flags` has the flags of other servers that have no effect here. For `batch`, the flags
    of `serve` are kept in `serve_flags`, for the server that it starts.
    """
    parser = build_parser()
    commands = _command_parsers(parser)
    words = sys.argv[1:]
    ignored: list[str] = []
    if words and words[0] in _SERVER_COMMANDS:
        command = commands[words[0]]
        try:
            words[1:], ignored = launch_line.rewrite(words[1:], launch_line.KnownFlags(command))
        except StartupError as error:
            command.error(str(error))
    args, unknown = parser.parse_known_args(words)
    _check_leftovers(unknown, args.command, commands)
    if args.command == "gateway" and not (args.workers or args.decode_workers):
        commands["gateway"].error("--workers or --decode-workers is required")
    args.ignored_flags = ignored
    args.serve_flags = unknown
    return args


def _command_parsers(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    (action,) = (item for item in parser._actions if isinstance(item, argparse._SubParsersAction))
    return dict(action.choices)


def _check_leftovers(
    words: list[str], name: str, commands: dict[str, argparse.ArgumentParser]
) -> None:
    """Refuse the words that a command's parser left over, unless `batch` has them for `serve`."""
    command = commands[name]
    spellings = list(command._option_string_actions)
    unknown = [word.partition("=")[0] for word in words if launch_line.is_flag(word)]
    if name == "batch":
        serve_flags = launch_line.KnownFlags(commands["serve"])
        spellings += serve_flags.spellings()
        unknown = [spelling for spelling in unknown if not serve_flags.resolve(spelling)]
    if unknown:
        command.error(launch_line.describe_unknown(unknown[0], spellings))
    if words and name != "batch":
        command.error(f"unrecognized arguments: {' '.join(words)}")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `splitserve` and all its commands."""
    parser = _Parser(
        prog="splitserve",
        description="An LLM server that splits prefill (computing a prompt) from decode"
        " (generating its reply).",
        epilog="Start with `splitserve serve`. Each command has its own --help.",
        formatter_class=HelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=VERSION, help="show the version and exit"
    )
    subparsers = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )
    commands = {
        name: subparsers.add_parser(
            name,
            help=text.summary,
            description=text.description,
            usage=f"%(prog)s {text.arguments}".rstrip() + " [options]",
            formatter_class=HelpFormatter,
            allow_abbrev=False,  # An abbreviation that works would break when a flag is added.
        )
        for name, text in _COMMANDS.items()
    }
    for name, command in _SERVER_COMMANDS.items():
        _add_server_flags(commands[name], command)
    _add_inspect_flags(commands["inspect"])
    clients.add_chat_flags(commands["chat"])
    clients.add_top_flags(commands["top"])
    clients.add_batch_flags(commands["batch"])
    bench.add_flags(commands["bench"])
    plan.add_flags(commands["plan"])
    return parser


def _add_inspect_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="Give a Hugging Face name or a folder. It is required.",
    )
    model.add_source_flags(parser)
    quantization.add_weights_flag(parser)
    memory.add_kv_cache_dtype_flag(parser)


def _add_server_flags(parser: argparse.ArgumentParser, command: ServerCommand) -> None:
    """Add a server command's groups of flags, in the order of `--help`: the common ones first."""
    model.add_flags(parser, command)
    server.add_flags(parser, command)
    if command is SERVE:
        workers.add_count_flags(parser)
    elif command is GATEWAY:
        workers.add_address_flags(parser)
    roles.add_flags(parser, command)
    if command.runs_workers:
        memory.add_flags(parser, command)
        device.add_flags(parser, command)
        quantization.add_flags(parser)
        speculation.add_flags(parser)
        parallel.add_flags(parser, command)
        lora.add_flags(parser)
        tiers.add_flags(parser)
    images.add_flags(parser, command)
    timeouts.add_flags(parser, command)
    security.add_flags(parser, command)
    observability.add_flags(parser)
