"""Parses the flags, runs the chosen command, and turns its errors into an exit code."""

import argparse
import importlib
import logging
import os
from typing import NoReturn

from splitserve.cli import flags, interrupts, logging_setup
from splitserve.errors import SplitserveError, StartupError
from splitserve.system import child_process

logger = logging.getLogger(__name__)

# Each of these is a function in a module of its name.
_TOOL_COMMANDS = "chat", "top", "bench", "plan", "batch", "doctor", "inspect"


def run() -> None:
    """Run the command in `sys.argv`."""
    child_process.die_with_supervisor()
    try:
        args = flags.parse()
        logging_setup.set_up(args)
        if args.ignored_flags:
            logger.warning("these flags have no effect here: %s", ", ".join(args.ignored_flags))
        _set_download_folder(args)
        _run_command(args)
    except* (StartupError, SplitserveError) as errors:
        _fail(str(_first_error(errors)))
    except* OSError as errors:
        error = _first_error(errors)
        if not isinstance(error, OSError) or not error.filename:
            raise error from None
        _fail(f"cannot use {error.filename}: {error.strerror}")
    except* KeyboardInterrupt:
        interrupts.exit_at_once()  # A second Ctrl-C may come while Python exits.
        raise SystemExit(interrupts.EXIT_CODE) from None


def _set_download_folder(args: argparse.Namespace) -> None:
    """Apply --download-dir, before the hub's client is imported. Child processes inherit it."""
    if folder := getattr(args, "download_dir", None):
        os.environ["HF_HUB_CACHE"] = os.path.abspath(os.path.expanduser(folder))


def _run_command(args: argparse.Namespace) -> None:
    """Run the chosen command. Only it is imported, so that `--help` and `chat` start quickly."""
    if args.command in _TOOL_COMMANDS:
        module = importlib.import_module(f"splitserve.cli.{args.command}")
        interrupts.raise_keyboard_interrupt()
        getattr(module, args.command)(args)
    elif args.command == "serve":
        from splitserve.cli.serve import serve

        serve(args)
    else:
        from splitserve.cli.roles import run_role

        run_role(args)


def _first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _fail(message: str) -> NoReturn:
    logging_setup.report_failure(message)
    raise SystemExit(1) from None
