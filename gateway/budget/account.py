"""Charges memory and CPU time to the request that the current task or thread works for."""

import asyncio
import concurrent.futures
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from splitserve.errors import OverloadedError
from splitserve.gateway.budget.lanes import Lane, Turn
from splitserve.gateway.budget.memory import MemoryBudget, leaves_room
from splitserve.gateway.budget.process_memory import ProcessMemory
from splitserve.system.host import core_count

T = TypeVar("T")

_BYTES_PER_REQUEST = 32 << 10  # for its connection, its tasks and its other small objects
_EXPECTED_SECONDS_PER_BYTE = 1e-6  # to parse, render and tokenize a request
_CHEAP_SECONDS = 0.05  # A request that costs more than this runs in the slow lane.
_FREE_CPU_SHARE = 0.05  # of a request's lifetime, so that a long stream does not become costly
# A job is due this many times its cost after it starts. So cheap jobs go first, and none starves.
_DELAY_PER_SECOND_OF_COST = 20
_TURN_SECONDS = 0.005
# A long call into C, such as parsing megabytes, holds the GIL. The job then rests, and keeps its
# turn. Otherwise the event loop would get only one step between such calls.
_LONG_STRETCH_SECONDS = 0.025
_MAX_REST_SECONDS = 0.1
# The slow lane's backlog is shared as memory is. A job counts for no more than a few seconds,
# since a longer one is overtaken.
_BACKLOG_SECONDS_PER_TURN = 16
_BACKLOG_SECONDS_PER_TOKEN = 4 * _EXPECTED_SECONDS_PER_BYTE
_MAX_BACKLOG_SECONDS_PER_JOB = 2
_MAX_SLOW_TURNS = 4  # More threads would only take the GIL from the event loop.
# A job that waits at a checkpoint keeps its thread. The lanes limit how many threads run.
_MAX_THREADS = 4096

_account: contextvars.ContextVar["Account"] = contextvars.ContextVar("account")
_job: contextvars.ContextVar["_Job"] = contextvars.ContextVar("job")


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
        self.backlog: dict[object, float] = {}  # the seconds that each unfinished job counts for
        self._max_backlog_seconds = max(
            _BACKLOG_SECONDS_PER_TURN * num_slow_turns, _BACKLOG_SECONDS_PER_TOKEN * queued_tokens
        )
        self.next_slice = asyncio.Lock()  # Tasks that have used up a `TimeSlice` queue here.

    def check_backlog(self, cost_seconds: float) -> None:
        """Raise if the slow lane has too much work waiting to take a request of this cost."""
        if cost_seconds <= _CHEAP_SECONDS:
            return
        seconds = min(cost_seconds, _MAX_BACKLOG_SECONDS_PER_JOB)
        backlog_seconds = sum(self.backlog.values())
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
            if not self._is_closed:
                self.budget.memory.take(num_bytes, held_bytes=self.held_bytes, what=what)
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


async def run_in_thread(function: Callable[[], T]) -> T:
    """Call a function in a thread, once the current request has a turn.

    If this is cancelled, the function ends at its next `checkpoint`.
    """
    account = current_account()
    job = _Job(account)
    account.budget.backlog[job] = min(job.cost_seconds, _MAX_BACKLOG_SECONDS_PER_JOB)
    try:
        return await job.run(function)
    finally:
        del account.budget.backlog[job]


def checkpoint() -> None:
    """Let cheaper requests' work go first, and raise `CancelledError` if this work is unwanted.

    This costs under a microsecond, and does nothing outside `run_in_thread`.
    """
    if job := _job.get(None):
        job.checkpoint()


class _Job:
    """One call of `run_in_thread`. It computes only while it has a turn in one of the lanes."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._started_at = time.monotonic()
        self._is_cancelled = False
        self._turn_ends_at = 0.0
        self._charged_thread_time = 0.0
        self._cpu_seconds = 0.0
        self._lane, due_at = self._place()
        self._turn: Turn = self._lane.request(due_at)

    @property
    def cost_seconds(self) -> float:
        """Return the CPU time that decides the job's lane, and its place there."""
        return max(self._cpu_seconds, self._account.cost_seconds(at=self._started_at))

    async def run(self, function: Callable[[], T]) -> T:
        try:
            if not self._turn.done():
                await asyncio.wrap_future(self._turn)
        except asyncio.CancelledError:
            self._lane.end(self._turn)
            raise
        context = contextvars.copy_context()
        result = self._account.budget.threads.submit(context.run, self._call, function)
        result.add_done_callback(lambda _: self._lane.end(self._turn))
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            self._is_cancelled = True
            self._turn.cancel()  # This wakes the thread, if it is waiting at a checkpoint.
            raise

    def checkpoint(self) -> None:
        if time.monotonic() < self._turn_ends_at:
            return
        self._end_stretch()
        lane, due_at = self._place()
        if lane is self._lane:
            self._turn = lane.swap(due_at)
        else:
            self._lane.end(self._turn)
            self._lane = lane
            self._turn = lane.request(due_at)
        if not self._is_cancelled:
            with suppress(concurrent.futures.CancelledError):
                self._turn.result()
        if self._is_cancelled:
            raise asyncio.CancelledError
        self._turn_ends_at = time.monotonic() + _TURN_SECONDS

    def _call(self, function: Callable[[], T]) -> T:
        _job.set(self)
        self._charged_thread_time = time.thread_time()
        self._turn_ends_at = time.monotonic() + _TURN_SECONDS
        try:
            return function()
        finally:
            self._end_stretch()

    def _place(self) -> tuple[Lane, float]:
        """Return the lane that its cost puts this job in, and when it is due there."""
        budget = self._account.budget
        cost_seconds = self.cost_seconds
        lane = budget.slow_lane if cost_seconds > _CHEAP_SECONDS else budget.fast_lane
        return lane, self._started_at + _DELAY_PER_SECOND_OF_COST * cost_seconds

    def _end_stretch(self) -> None:
        """Charge the CPU time since the last checkpoint, and rest if that was long."""
        thread_time = time.thread_time()
        seconds = thread_time - self._charged_thread_time
        self._account.cpu_seconds += seconds
        self._cpu_seconds += seconds
        self._charged_thread_time = thread_time
        if seconds > _LONG_STRETCH_SECONDS:
            time.sleep(min(seconds, _MAX_REST_SECONDS))
