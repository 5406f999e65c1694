"""The entry point. A command imports what it needs, so that `--help` and `chat` start at once."""

import argparse
import logging
import os
import sys

from splitserve.cli import flags, supervision
from splitserve.errors import SplitserveError, StartupError


def main() -> None:
    supervision.die_with_supervisor()
    try:
        args = flags.build_parser().parse_args()
        _set_up_logging(args.command)
        _run(args)
    except* (StartupError, SplitserveError) as errors:
        supervision.report_failure(str(errors.exceptions[0]))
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
    else:
        from splitserve.cli.roles import run_role

        run_role(args)


def _set_up_logging(command: str) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    layout = f"%(asctime)s {command} %(levelname)s %(message)s"
    logging.basicConfig(format=layout, datefmt="%H:%M:%S", stream=sys.stderr)
    logging.getLogger("splitserve").setLevel(logging.INFO)
