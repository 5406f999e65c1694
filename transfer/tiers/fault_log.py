"""Logs the faults of a tier, which may recur for every page, at a bounded rate."""

import logging
import math
import time

from splitserve.errors import first_line

logger = logging.getLogger(__name__)
_WARNING_SECONDS = 30.0  # between two warnings of the same problem


class FaultLog:
    """Warns of the problems of one `subject`, such as a page store. Any thread may use it."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._warned_at: dict[str, float] = {}  # by problem

    def warn(self, problem: str, cause: BaseException | str) -> None:
        """Log a problem, unless it was logged a short while ago.

        An exception other than `OSError` may be a bug, so it comes with its traceback.
        """
        now = time.monotonic()
        if now - self._warned_at.get(problem, -math.inf) <= _WARNING_SECONDS:
            return
        self._warned_at[problem] = now
        detail = cause if isinstance(cause, str) else first_line(cause)
        unexpected = None if isinstance(cause, str | OSError) else cause
        logger.warning("%s %s: %s", self._subject, problem, detail, exc_info=unexpected)
