"""Decides what a command writes to standard error: its log, its libraries' output, its failure."""

import argparse
import io
import logging
import os
import sys
from types import TracebackType
from typing import TextIO

from splitserve.config import RoleConfig
from splitserve.observability import logs
from splitserve.system import child_process

logger = logging.getLogger(__name__)


def set_up(args: argparse.Namespace) -> None:
    """Start the log in the format and at the level that the flags ask for."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # The client commands have neither flag.
    log_format = getattr(args, "log_format", None) or RoleConfig.log_format
    log_level = getattr(args, "log_level", None) or RoleConfig.log_level
    logs.set_up(args.command, log_format, log_level)
    if log_format == "json":
        hide_download_bars()
        sys.stderr = _JsonStderr(sys.stderr, logging.root.handlers[0])
        sys.excepthook = _log_uncaught_exception


def hide_download_bars() -> None:
    """Turn off the Hugging Face hub's progress bars in the processes that this one starts.

    They are off in this process too, unless it has already imported `huggingface_hub`.
    """
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def report_failure(message: str) -> None:
    """Say why this process is about to exit, to its supervisor or else on standard error."""
    if isinstance(sys.stderr, _JsonStderr):
        sys.stderr.level = logging.ERROR
    child_process.report_failure(message)


class _JsonStderr(io.TextIOBase):
    """A stand-in for `sys.stderr` that writes each line of plain text as a JSON log line.

    Libraries such as `huggingface_hub`, transformers and torch write there with log handlers of
    their own, which they install whenever they are imported.
    """

    def __init__(self, stderr: TextIO, json_handler: logging.Handler) -> None:
        self.level = logging.WARNING
        self._stderr = stderr
        self._json_handler = json_handler
        self._unfinished_line = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in filter(str.strip, lines):
            record = logging.makeLogRecord(
                {"msg": line, "levelno": self.level, "levelname": logging.getLevelName(self.level)}
            )
            # A handler reports its own errors to `sys.stderr`, so emitting here could recurse.
            self._stderr.write(self._json_handler.format(record) + "\n")
        return len(text)

    def fileno(self) -> int:
        return self._stderr.fileno()


def _log_uncaught_exception(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Log a crash as one record, with the whole traceback in it."""
    logger.critical("uncaught exception", exc_info=(error_type, error, traceback))
