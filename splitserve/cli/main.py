"""The entry point of the `splitserve` command.

Nothing slow is imported at the top, since Ctrl-C would print a traceback until `main` runs.
"""

from splitserve.cli import interrupts


def main() -> None:
    """Run the command in `sys.argv`. An expected error prints one line, and exits with code 1."""
    interrupts.exit_at_once()
    from splitserve.cli.commands import run

    run()
