"""Shares a fixed number of bytes among a gateway's requests."""

from splitserve.errors import InvalidRequestError, OverloadedError

_MAX_HELD_PER_FREE = 4


class MemoryBudget:
    """The bytes that all requests hold together.

    A request may hold at most four times as much as it leaves free. So one request can have 80% of
    the budget, and large ones of any one size leave room for a smaller one.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0

    def take(self, num_bytes: int, *, held_bytes: int, what: str) -> None:
        """Give more bytes to a request that has `held_bytes` already, or raise.

        `what` says what they are for. The error is a 400 if no retry could succeed, or else a 429.
        """
        total_bytes = held_bytes + num_bytes
        if leaves_room(total_bytes, free=self.limit_bytes - self.used_bytes - num_bytes):
            self.used_bytes += num_bytes
            return
        size = f"with {what}, the request would take {total_bytes / 1e6:.1f} MB"
        if leaves_room(total_bytes, free=self.limit_bytes - total_bytes):
            raise OverloadedError(f"the server is overloaded: {size} of memory, which is not free")
        raise InvalidRequestError(f"{size}, which is more than --request-memory allows")

    def give_back(self, num_bytes: int) -> None:
        """Return bytes that `take` has given."""
        self.used_bytes -= num_bytes


def leaves_room(amount: float, *, free: float) -> bool:
    """Return whether a request may have this much of something, if `free` is then left."""
    return amount <= _MAX_HELD_PER_FREE * free
