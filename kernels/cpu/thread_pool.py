"""Threads that share the tasks of a job, stage by stage, without the GIL.

A thread claims a stage's tasks one at a time, and moves on once all of them are finished. No
thread waits for another to arrive, so a helper may come late or leave early.
"""

import contextlib
import ctypes
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from splitserve.kernels.cpu.jit import Array, kernel
from splitserve.kernels.cpu.simd import at, emit_call, pointer
from splitserve.system.cores import Cores

# A board has one row for each stage, a cache line long.
TASKS, _CLAIMED, _FINISHED = 0, 1, 2
_BOARD_WIDTH = 8
_NO_TASK = 1 << 62
_SPINS_BEFORE_YIELD = 4000
_current_core = ctypes.PyDLL(None).sched_getcpu

Seat: TypeAlias = tuple[int, int]
"""A thread keeps working while the word at this address has this value. Address 0: to the end."""
Job: TypeAlias = Callable[[int, Seat], None]


def new_board(stages: int) -> Array:
    """A board serves one job, so a helper that comes after the end finds nothing to claim."""
    return np.zeros((stages, _BOARD_WIDTH), np.int64)


class ThreadPool:
    def __init__(self, cores: Cores) -> None:
        self.size, self._cores = len(cores.users), cores
        self._jobs: queue.SimpleQueue[tuple[Job, int] | None] = queue.SimpleQueue()
        self._helpers = [
            threading.Thread(
                target=_help, args=(self._jobs, cores, member), name="kernels", daemon=True
            )
            for member in range(1, self.size)
        ]
        self._allowed = os.sched_getaffinity(0)
        self._own_core: int | None = None
        for helper in self._helpers:
            helper.start()
            weakref.finalize(self, self._jobs.put, None)

    def run(self, job: Job, most: int) -> None:
        """Call `job(member, seat)` on up to `most` threads. Returns when the caller's call does."""
        self._keep_helpers_off_own_core()
        with self._cores.take() as cores:
            for core in cores[1:most]:
                self._jobs.put((job, core))
            job(0, (0, 0))

    def _keep_helpers_off_own_core(self) -> None:
        # In a virtual machine, Linux often wakes a thread on its waker's core while others idle.
        core = _current_core()
        if core != self._own_core and (others := self._allowed - {core}):
            self._own_core = core
            for helper in self._helpers:
                with contextlib.suppress(OSError):  # The process may since have lost those cores.
                    os.sched_setaffinity(helper.native_id or 0, others)


def _help(jobs: "queue.SimpleQueue[tuple[Job, int] | None]", cores: Cores, member: int) -> None:
    # A late helper can outlive its team, so it holds the table that its seat points into.
    table = np.frombuffer(cores.users, np.int64)
    while order := jobs.get():
        job, core = order
        job(member, (table.ctypes.data + core * table.itemsize, cores.user))
        del job, order  # They may refer to the team, which ends its helpers when it is collected.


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
def _seated(seat: Seat) -> bool:
    return seat[0] == 0 or _read(pointer(seat[0], np.int64)) == seat[1]


@kernel
def claim(board: Array, stage: int, seat: Seat) -> int:
    """The next task, or a number beyond the stage's tasks."""
    return _add(_counter(board, stage, _CLAIMED), 1) if _seated(seat) else _NO_TASK


@kernel
def finish(board: Array, stage: int, tasks_done: int, seat: Seat) -> bool:
    """Report this thread's work and wait for the others'. False if the thread must leave."""
    finished = _counter(board, stage, _FINISHED)
    _add(finished, tasks_done)
    spins = 0
    while _read(finished) < board[stage, TASKS]:
        if not _seated(seat):
            return False
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _yield_core()
    return True
