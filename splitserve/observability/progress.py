"""The progress bar, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console


def bar(*, transient: bool = False) -> progress.Progress:
    """Without a terminal, one that is not `transient` is printed once, at its end."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        disable=transient and not sys.stderr.isatty(),
        transient=transient,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=2,  # Drawing takes time from the streams.
    )


@contextmanager
def counting(
    what: str, total: int, done: int = 0, *, shown: bool = True
) -> Iterator[Callable[[], None]]:
    """Gives what to call, from any thread, as each item ends."""
    if not shown:
        yield lambda: None
        return
    with bar() as display:
        yield partial(display.advance, display.add_task(what, total=total, completed=done))
