"""The entry point of the `splitserve` command."""

import argparse
import signal

from splitserve.cli import flags, logging_setup
from splitserve.errors import SplitserveError, StartupError
from splitserve.system import child_process

_INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT  # As a shell reports it.


def main() -> None:
    """Run the command in `sys.argv`. An expected error prints one line, and exits with code 1."""
    child_process.die_with_supervisor()
    # A script's background job starts with SIGINT ignored, and Python would leave it so. `kill
    # -INT` could then not stop a command, nor could a command stop the children that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        args = flags.parse()
        logging_setup.set_up(args)
        _run(args)
    except* (StartupError, SplitserveError) as errors:
        first_error: BaseException = errors
        while isinstance(first_error, BaseExceptionGroup):
            first_error = first_error.exceptions[0]
        logging_setup.report_failure(str(first_error))
        raise SystemExit(1) from None
    except* KeyboardInterrupt:
        raise SystemExit(_INTERRUPTED_EXIT_CODE) from None


def _run(args: argparse.Namespace) -> None:
    """Run the chosen command. Only it is imported, so that `--help` and `chat` start quickly."""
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
