"""Charges memory and CPU time to the request that the current task or thread works for."""

import asyncio
import concurrent.futures
import contextvars
import logging
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

from splitserve.errors import OverloadedError, SplitserveError
from splitserve.gateway.budget.lanes import Lane
from splitserve.gateway.budget.memory import MemoryBudget, leaves_room
from splitserve.gateway.budget.process_memory import ProcessMemory
from splitserve.system.host import core_count

logger = logging.getLogger(__name__)

_BYTES_PER_REQUEST = 32 << 10  # for its connection, its tasks and its other small objects
# If a request that is this small finds no room, one that is many times its size is ended.
_SMALL_BYTES = 1 << 20
_MIN_SIZE_RATIO_TO_END = 8
_EXPECTED_SECONDS_PER_BYTE = 1e-6  # to parse, render and tokenize a request
CHEAP_SECONDS = 0.05  # A request that costs more than this runs in the slow lane.
_FREE_CPU_SHARE = 0.05  # of a request's lifetime, so that a long stream does not become costly
# The slow lane's backlog is shared as memory is. A request counts for no more than a few seconds,
# since a costlier one is overtaken.
_BACKLOG_SECONDS_PER_TURN = 16
_BACKLOG_SECONDS_PER_TOKEN = 4 * _EXPECTED_SECONDS_PER_BYTE
_MAX_BACKLOG_SECONDS_PER_REQUEST = 2
_MAX_SLOW_TURNS = 4  # More threads would only take the GIL from the event loop.
# A job that waits at a checkpoint keeps its thread. The lanes limit how many threads run.
_MAX_THREADS = 4096

_account: contextvars.ContextVar["Account"] = contextvars.ContextVar("account")


class Budget:
    """The memory and the threads that all of a gateway's requests share."""

    def __init__(self, memory_bytes: int, queued_tokens: int = 0) -> None:
        """Make a budget whose backlog has room to tokenize at least `queued_tokens`."""
        self.memory = MemoryBudget(memory_bytes)
        self.process_memory = ProcessMemory(self.memory)
        # This guards `memory`. It is reentrant, because a destructor may give memory back.
        self.lock = threading.RLock()
        num_slow_turns = min(_MAX_SLOW_TURNS, max(1, core_count() // 2))
        self.slow_lane = Lane(num_slow_turns)
        self.fast_lane = Lane(num_slow_turns + 1)
        self.threads = concurrent.futures.ThreadPoolExecutor(_MAX_THREADS, "request")
        self.num_jobs: Counter[Account] = Counter()  # that are running or waiting for a turn
        self._enders: dict[Account, Callable[[], object]] = {}  # for each request being served
        self._max_backlog_seconds = max(
            _BACKLOG_SECONDS_PER_TURN * num_slow_turns, _BACKLOG_SECONDS_PER_TOKEN * queued_tokens
        )
        self.next_slice = asyncio.Lock()  # Tasks that have used up a `TimeSlice` queue here.

    def check_backlog(self, cost_seconds: float) -> None:
        """Raise if the slow lane has too much work waiting to take a request of this cost."""
        if cost_seconds <= CHEAP_SECONDS:
            return
        seconds = min(cost_seconds, _MAX_BACKLOG_SECONDS_PER_REQUEST)
        now = time.monotonic()
        backlog_seconds = sum(
            min(account.cost_seconds(at=now), _MAX_BACKLOG_SECONDS_PER_REQUEST)
            for account in self.num_jobs
        )
        if not leaves_room(seconds, free=self._max_backlog_seconds - backlog_seconds - seconds):
            raise OverloadedError(
                "the server is overloaded: too many large requests are waiting for its CPU"
            )

    @contextmanager
    def open_account(self) -> Iterator["Account"]:
        """Make a new account the current one for the block, and then return all that it holds."""
        account = Account(self)
        token = _account.set(account)
        try:
            account.charge(_BYTES_PER_REQUEST, "its connection")
            yield account
        finally:
            _account.reset(token)
            account.close()

    @asynccontextmanager
    async def serve_request(self) -> AsyncIterator[None]:
        """Open an account for the block, and cancel it if its memory is needed for small requests.

        It then raises `OverloadedError`.
        """
        cancellation = asyncio.timeout(None)

        def cancel() -> None:
            with suppress(RuntimeError):  # The block has ended meanwhile.
                cancellation.reschedule(0)

        with self.open_account() as account:
            self._enders[account] = partial(asyncio.get_running_loop().call_soon_threadsafe, cancel)
            try:
                async with cancellation:
                    yield
            except TimeoutError:
                if not cancellation.expired():
                    raise
                message = "the server is overloaded: memory ran out, and this request held the most"
                raise OverloadedError(message) from None
            finally:
                self._enders.pop(account, None)

    def take(self, num_bytes: int, *, held_bytes: int, what: str) -> None:
        """Take memory as `MemoryBudget.take` does, but end a far larger request for a small one.

        Without that, a few requests of ever smaller sizes could use up all the memory.
        """
        try:
            self.memory.take(num_bytes, held_bytes=held_bytes, what=what)
        except OverloadedError:
            total_bytes = held_bytes + num_bytes
            if total_bytes > _SMALL_BYTES or not self._end_largest(total_bytes):
                raise
            self.memory.take(num_bytes, held_bytes=held_bytes, what=what)

    def _end_largest(self, for_bytes: int) -> bool:
        """End the largest request if it is far larger than this, and return whether it was."""
        largest = max(list(self._enders), key=lambda account: account.held_bytes, default=None)
        if not largest or largest.held_bytes < _MIN_SIZE_RATIO_TO_END * for_bytes:
            return False
        largest.close()
        if end := self._enders.pop(largest, None):
            end()
        return True


class Account:
    """The memory that one request holds, and the CPU time that its threads have used."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.held_bytes = 0
        self.cpu_seconds = 0.0
        self._expected_seconds = 0.0
        self._started_at = time.monotonic()
        self._is_closed = False

    def cost_seconds(self, at: float) -> float:
        """Return the request's CPU time, less what its lifetime up to `at` entitles it to."""
        free_seconds = _FREE_CPU_SHARE * (at - self._started_at)
        return max(0, max(self._expected_seconds, self.cpu_seconds) - free_seconds)

    def expect_work_on(self, num_bytes: int) -> None:
        """Estimate the CPU time of a request that has just arrived. Raise if it cannot have it."""
        self._expected_seconds = num_bytes * _EXPECTED_SECONDS_PER_BYTE
        self._started_at = time.monotonic()
        self.budget.check_backlog(self._expected_seconds)

    def charge(self, num_bytes: int, what: str) -> None:
        """Hold more memory, or raise an error that says `what` it was for."""
        with self.budget.lock:
            if self._is_closed:
                return
            try:
                self.budget.take(num_bytes, held_bytes=self.held_bytes, what=what)
            except SplitserveError as error:
                logger.info("refused memory", extra={"facts": {"cause": str(error)}})
                raise
            self.held_bytes += num_bytes

    def refund(self, num_bytes: int) -> None:
        """Return memory before the request ends."""
        with self.budget.lock:
            if not self._is_closed:
                self.budget.memory.give_back(num_bytes)
                self.held_bytes -= num_bytes

    def close(self) -> None:
        """Return all the memory. Work that has not yet noticed its cancellation is not charged."""
        with self.budget.lock:
            self.budget.memory.give_back(self.held_bytes)
            self.held_bytes = 0
            self._is_closed = True


def current_account() -> Account:
    """Return the account of the request that this task or thread works for."""
    return _account.get()


def charge(num_bytes: int, what: str) -> None:
    """Hold memory until the current request ends, or raise a `SplitserveError` if there is none.

    `what` completes "with ..., the request would take", as in "its tokens".
    """
    if account := _account.get(None):
        account.charge(num_bytes, what)


@contextmanager
def holding(num_bytes: int, what: str) -> Iterator[None]:
    """Charge memory as `charge` does, but only while the block runs."""
    charge(num_bytes, what)
    try:
        yield
    finally:
        if account := _account.get(None):
            account.refund(num_bytes)
