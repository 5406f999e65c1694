"""The result of one of `splitserve doctor`'s checks."""

from typing import NamedTuple


class Finding(NamedTuple):
    """What a check found, and what to do about it if that is a problem."""

    text: str
    fix: str | None = None


def gib(num_bytes: float) -> str:
    """Write a size for the report."""
    return f"{num_bytes / 2**30:.3g} GiB"
