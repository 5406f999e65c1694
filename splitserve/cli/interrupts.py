"""Decides what Ctrl-C does. `main` imports this before anything slow.

A script's background job starts with SIGINT ignored, and Python would leave it so. These functions
replace that too, so that `kill -INT` stops a command, and a command can stop its children.
"""

import os
import signal

EXIT_CODE = 128 + signal.SIGINT  # as a shell reports it


def exit_at_once() -> None:
    """Make SIGINT end the process quietly, with no cleaning up. Its children die with it.

    This suits imports, downloads and loading. Their libraries may print an exception, swallow it or
    turn it into another, and the default action would not end a container's first process.
    """
    signal.signal(signal.SIGINT, lambda *_: os._exit(EXIT_CODE))


def raise_keyboard_interrupt() -> None:
    """Make SIGINT raise KeyboardInterrupt, for a command that has something to clean up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
