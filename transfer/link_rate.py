"""How fast pages have lately come from one peer. Gateways avoid a link that is slow."""

import time

_MIN_TIMED_SECONDS = 0.05  # A quicker read shows the latency of the calls, and not the link.
_WEIGHT = 0.5  # of a new timing
# A link that gateways avoid is never timed again, so its rate is forgotten, and it gets a new try.
_MEMORY_SECONDS = 60.0


class LinkRate:
    """A running estimate, from the test at pairing and then from the reads."""

    def __init__(self) -> None:
        self._bytes_per_second = 0.0
        self._timed_at = 0.0

    def bytes_per_second(self) -> float:
        """Return the estimate, or 0 if there is no recent one."""
        is_recent = time.monotonic() - self._timed_at < _MEMORY_SECONDS
        return self._bytes_per_second if is_recent else 0.0

    def reset(self, bytes_per_second: float) -> None:
        """Replace the estimate."""
        self._bytes_per_second = bytes_per_second
        self._timed_at = time.monotonic()

    def record(self, num_bytes: int, seconds: float) -> None:
        """Take a read into account. A quick one can only raise an estimate."""
        rate = num_bytes / seconds
        estimate = self.bytes_per_second()
        if seconds >= _MIN_TIMED_SECONDS or 0 < estimate < rate:
            self.reset(_WEIGHT * rate + (1 - _WEIGHT) * (estimate or rate))
