"""Progress bars, which are drawn on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console


def bar(*, transient: bool = False) -> progress.Progress:
    """Return a progress display. A `transient` one is erased at its end.

    Without a terminal, a transient display prints nothing, and any other prints once, at its end.
    """
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        disable=transient and not sys.stderr.isatty(),
        transient=transient,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=2,  # Drawing takes time from the requests that it counts.
    )


@contextmanager
def counting(
    what: str, total: int, done: int = 0, *, shown: bool = True
) -> Iterator[Callable[[], None]]:
    """Show a progress bar, and yield a function that advances it by one, from any thread.

    `what` is the bar's label, and the count goes from `done` to `total`.
    """
    if not shown:
        yield lambda: None
        return
    with bar() as display:
        task = display.add_task(what, total=total, completed=done)
        yield partial(display.advance, task)
