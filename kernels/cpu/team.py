"""Threads that share the tasks of a job, stage by stage, without the GIL.

A thread claims a stage's tasks one at a time, and moves on once all of them are finished. No
thread waits for another to arrive, so a helper that wakes late, or never, costs only its share.
"""

import contextlib
import ctypes
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from splitserve.kernels.cpu.jit import Array, kernel
from splitserve.kernels.cpu.simd import at, emit_call, pointer

# A board has one row for each stage, a cache line long.
TASKS, _CLAIMED, _FINISHED = 0, 1, 2
_BOARD_WIDTH = 8
_SPINS_BEFORE_YIELD = 4000
_current_core = ctypes.PyDLL(None).sched_getcpu


def new_board(stages: int) -> Array:
    """A board serves one job, so a helper that comes after the end finds nothing to claim."""
    return np.zeros((stages, _BOARD_WIDTH), np.int64)


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._jobs: queue.SimpleQueue[Callable[[int], None] | None] = queue.SimpleQueue()
        self._helpers = [
            threading.Thread(target=_help, args=(self._jobs, member), name="kernels", daemon=True)
            for member in range(1, size)
        ]
        self._cores = os.sched_getaffinity(0)
        self._own_core: int | None = None
        for helper in self._helpers:
            helper.start()
            weakref.finalize(self, self._jobs.put, None)

    def run(self, job: Callable[[int], None], most: int) -> None:
        """Call `job(member)` on up to `most` threads. Returns when the caller's own call does."""
        self._keep_helpers_off_own_core()
        for _ in range(1, min(self.size, most)):
            self._jobs.put(job)
        job(0)

    def _keep_helpers_off_own_core(self) -> None:
        # In a virtual machine, Linux often wakes a thread on its waker's core while others idle.
        core = _current_core()
        if core != self._own_core and (others := self._cores - {core}):
            self._own_core = core
            for helper in self._helpers:
                with contextlib.suppress(OSError):  # The process may since have lost those cores.
                    os.sched_setaffinity(helper.native_id or 0, others)


def _help(jobs: "queue.SimpleQueue[Callable[[int], None] | None]", member: int) -> None:
    while job := jobs.get():
        job(member)
        del job  # It may refer to the team, which ends its helpers when it is collected.


@intrinsic
def _add(typing: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda _, builder, __, args: builder.atomic_rmw(
        "add", *args, "acq_rel"
    )


@intrinsic
def _read(typing: Any, counter: Any) -> Any:
    return types.int64(counter), lambda _, builder, __, args: builder.load_atomic(
        args[0], "acquire", 8
    )


@intrinsic
def _yield_core(typing: Any) -> Any:
    return types.int32(), lambda _, builder, *__: emit_call(builder, "sched_yield", ir.IntType(32))


@kernel
def _counter(board: Array, stage: int, column: int) -> Any:
    return at(pointer(board.ctypes.data, board), stage * _BOARD_WIDTH + column)


@kernel
def claim(board: Array, stage: int) -> int:
    """The next task. The stage has none left once this reaches its number of tasks."""
    return _add(_counter(board, stage, _CLAIMED), 1)


@kernel
def finish(board: Array, stage: int, tasks_done: int) -> None:
    """Report this thread's work, and wait for the tasks that other threads are still on."""
    finished = _counter(board, stage, _FINISHED)
    _add(finished, tasks_done)
    spins = 0
    while _read(finished) < board[stage, TASKS]:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _yield_core()
