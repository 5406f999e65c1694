"""The entry point. A command imports what it needs, so that `--help` and `chat` start at once."""

import argparse
import os

from splitserve.cli import flags
from splitserve.errors import SplitserveError, StartupError
from splitserve.observability import logs
from splitserve.system import child_process


def main() -> None:
    child_process.die_with_supervisor()
    try:
        args = flags.parse()
        _set_up_logging(args)
        _run(args)
    except* (StartupError, SplitserveError) as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        child_process.report_failure(str(first))
        raise SystemExit(1) from None
    except* KeyboardInterrupt:
        raise SystemExit(130) from None


def _run(args: argparse.Namespace) -> None:
    if args.command == "serve":
        from splitserve.cli.serve import serve

        serve(args)
    elif args.command == "chat":
        from splitserve.cli.chat import chat

        chat(args)
    elif args.command == "top":
        from splitserve.cli.top import top

        top(args)
    elif args.command == "bench":
        from splitserve.cli.bench import bench

        bench(args)
    elif args.command == "batch":
        from splitserve.cli.batch import batch

        batch(args)
    else:
        from splitserve.cli.roles import run_role

        run_role(args)


def _set_up_logging(args: argparse.Namespace) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    layout, level = getattr(args, "log_format", None), getattr(args, "log_level", None)
    logs.set_up(args.command, layout or "text", level or "info")
