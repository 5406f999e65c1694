"""Runs a request's long work in threads, which take turns by what each request has cost."""

import asyncio
import concurrent.futures
import contextvars
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from splitserve.gateway.budget.account import CHEAP_SECONDS, Account, current_account
from splitserve.gateway.budget.lanes import Lane, Turn

T = TypeVar("T")

# A job is due this many times its cost after it starts. So cheap jobs go first, and none starves.
_DELAY_PER_SECOND_OF_COST = 20
_TURN_SECONDS = 0.005
# In parsing a large request, one call into C can hold the GIL for long. The job then rests, and
# keeps its turn. Otherwise the event loop would get only one step between such calls.
_LONG_STRETCH_SECONDS = 0.04
_REST_PER_SECOND = 3
_MAX_REST_SECONDS = 0.6

_job: contextvars.ContextVar["_Job"] = contextvars.ContextVar("job")


async def run_in_thread(function: Callable[[], T], *, may_hold_gil: bool = False) -> T:
    """Call a function in a thread, once the current request has a turn.

    If this is cancelled, the function ends at its next `checkpoint`. With `may_hold_gil`, it rests
    after any long stretch between two checkpoints, so that the event loop can catch up.
    """
    account = current_account()
    num_jobs = account.budget.num_jobs
    num_jobs[account] += 1
    try:
        return await _Job(account, may_hold_gil=may_hold_gil).run(function)
    finally:
        num_jobs[account] -= 1
        if not num_jobs[account]:
            del num_jobs[account]


def checkpoint() -> None:
    """Let cheaper requests' work go first, and raise `CancelledError` if this work is unwanted.

    This costs under a microsecond, and does nothing outside `run_in_thread`.
    """
    if job := _job.get(None):
        job.checkpoint()


class _Job:
    """One call of `run_in_thread`. It computes only while it has a turn in one of the lanes."""

    def __init__(self, account: Account, *, may_hold_gil: bool) -> None:
        self._may_hold_gil = may_hold_gil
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
        lane = budget.slow_lane if cost_seconds > CHEAP_SECONDS else budget.fast_lane
        return lane, self._started_at + _DELAY_PER_SECOND_OF_COST * cost_seconds

    def _end_stretch(self) -> None:
        """Charge the CPU time since the last checkpoint, and rest if that was long."""
        thread_time = time.thread_time()
        seconds = thread_time - self._charged_thread_time
        self._account.cpu_seconds += seconds
        self._cpu_seconds += seconds
        self._charged_thread_time = thread_time
        if seconds > _LONG_STRETCH_SECONDS and self._may_hold_gil:
            time.sleep(min(_REST_PER_SECOND * seconds, _MAX_REST_SECONDS))
